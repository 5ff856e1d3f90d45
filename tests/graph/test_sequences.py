import pytest

from tests.support import read_csv

PARTS = """
import numpy as np

from streamrun.graph import Column, Ragged, Steps


class Letters:
    def encode(self, column: Column):
        words = column.text().to_pylist()
        return Ragged(np.array([ord(letter) - 97 for word in words for letter in word], int), [*map(len, words)])

    def describe(self, spec):
        return spec.but(vocabulary=tuple("abc"))


def total(x: Steps):
    return (x.values * x.mask[..., None]).sum(1)


def careless(x):
    return x.mean(1)
"""

CONFIG = """
seed: 1
data: {d: {train: words.csv, test: words.csv}}
pipeline:
  letters: {type: parts.Letters, inputs: word}
  tags: {type: parts.Letters, inputs: tags}
  embedded: {type: torch.nn.Embedding, inputs: letters, embedding_dim: 4}
  states: {type: torch.nn.GRU, inputs: embedded, hidden_size: 5}
  logits: {type: mlp, inputs: embedded, size: tags}
  summed: {type: parts.total, inputs: embedded}
  loss: {type: cross_entropy, inputs: [logits, tags]}
  accuracy: {type: accuracy, inputs: [logits, tags]}
  guess: {type: decode, inputs: logits}
  out: {type: export, inputs: [word, guess]}
training: {epochs: 30, batch_size: 2, optimizer: {lr: 0.1}}
"""


@pytest.fixture
def config(project):
    project.write("parts.py", PARTS)
    project.write("words.csv", "word,tags\na,b\nabcab,bcabc\ncc,aa\n")
    return project.write("config.yaml", CONFIG)


def test_lengths_travel_with_a_stream_and_padding_reaches_no_result(project, config):
    run = project.train(config)
    assert [row["guess"] for row in read_csv(run / "exports/out.test.csv")] == [
        '["b"]',
        '["b", "c", "a", "b", "c"]',
        '["a", "a"]',
    ]
    alone, together = (project.streams(run, "summed,states", f"training.scoring_batch_size={size}") for size in (1, 3))
    assert [len(row["states"]) for row in together] == [1, 5, 2]
    assert all(a["summed"] == pytest.approx(b["summed"], abs=1e-5) for a, b in zip(alone, together, strict=True))


def test_a_component_that_would_read_padding_is_refused(project, config):
    assert "lets padding reach its result" in project.refused("validate", config, "pipeline.summed.type=parts.careless")


def test_sequences_of_different_lengths_are_refused_with_their_line(project, config):
    project.write("words.csv", "word,tags\na,b\nabcab,bcabc\ncc,aa\nab,a\n")
    assert "words.csv:5  pipeline.loss: needs sequences of one length" in project.refused("validate", config)
