import gzip
import json
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer

from streamrun.components.encoders import tokens
from streamrun.components.word_noise import WordNoise
from streamrun.data import tokenising
from streamrun.formats.arrow import as_sequences
from streamrun.graph import Padded, Spec
from tests.support import read_csv

CONFIG = """
seed: 1
data: {d: {train: train.jsonl, test: test.jsonl}}
pipeline:
  words: {type: tokens, inputs: text}
  read: {type: decode, inputs: words}
"""
CLASSIFIER = (
    "pipeline.embedded={type: embedding, inputs: words, size: 2, vectors: vectors.txt, freeze: true}",
    "pipeline.pooled={type: pool, inputs: embedded}",
    "pipeline.kind={type: labels, inputs: kind}",
    "pipeline.logits={type: mlp, inputs: pooled, size: kind}",
    "pipeline.loss={type: cross_entropy, inputs: [logits, kind]}",
    "training.epochs=1",
)


def write(project, train, test=None):
    for name, texts in {"train": train, "test": test or train}.items():
        rows = ({"text": text, "kind": "ab"[row % 2]} for row, text in enumerate(texts))
        project.write(f"{name}.jsonl", "\n".join(map(json.dumps, rows)).encode())
    return project.write("config.yaml", CONFIG)


def stream(project, name, *overrides):
    return [row[name] for row in project.streams("config.yaml", name, *overrides, "--split", "test")]


def read(project, options="", *overrides):
    return stream(project, "read", f"pipeline.words={{{options}}}", *overrides)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("L'été\u202f! हिन्दी\n2", "", ["L", "'", "été", "!", "हिन्दी", "2"]),
        ("ÉTÉ e\u0301te\u0301", "lowercase: true", ["été", "été"]),
        ("Été हिन्दी 한글", "strip_accents: true", ["Ete", "हिन्दी", "한글"]),
        ("no, “no”!", "punctuation: attached", ["no,", "“no”!"]),
        ("no,“no”!", "punctuation: dropped", ["no", "no"]),
        ("The cat", "lowercase: true, stop_words: [THE]", ["cat"]),
        ("a b c", "ngrams: [1, 2]", ["a", "a b", "b", "b c", "c"]),
        ("é 😀", "unit: characters, ngrams: 2", ["é ", " 😀"]),
        ("a b c", "start: true, end: true, max_length: 4", ["<s>", "a", "b", "</s>"]),
        ("a b b c c c", "min_count: 2", ["<unk>", "b", "b", "c", "c", "c"]),
        ("a b b", "max_vocabulary: 1", ["<unk>", "b", "b"]),
        ("a </s>", "punctuation: attached, end: true", ["a", "<unk>", "</s>"]),
        (["New York", ",", " "], "", ["New York", ",", " "]),
        (["ab", "c"], "unit: characters", ["a", "b", "c"]),
        (["a", "talking"], "spell: 3", [["a", "<blank>", "<blank>"], ["t", "n", "g"]]),
    ],
)
def test_text_is_split_as_asked(project, text, options, expected):
    write(project, [text])
    assert read(project, options) == [expected]


def test_a_word_from_outside_training_is_unknown_and_an_empty_text_has_no_tokens(project):
    write(project, ["the cat"], ["the dog dog", "", None, " "])
    assert read(project) == [["the", "<unk>", "<unk>"], [], [], []]
    assert read(project, "start: true, end: true")[1:] == [["<s>", "</s>"]] * 3
    assert read(project, "unit: characters, ngrams: 2")[1:] == [[]] * 3


@pytest.mark.parametrize("cell", [str.split, str])
def test_a_long_column_is_split_in_portions(project, monkeypatch, cell):
    monkeypatch.setattr(tokens, "_PORTION_BYTES", 30)
    texts = [" ".join("abcde"[: row % 6]) for row in range(20)]
    write(project, [*map(cell, texts)])
    assert read(project) == [text.split() for text in texts]


def test_like_shares_a_vocabulary_that_is_fitted_on_both_columns(project):
    write(project, ["x a"])
    other = "pipeline.other={like: words, inputs: kind}"
    assert (stream(project, "words", other), stream(project, "other", other)) == ([[2, 1]], [[1]])


@given(st.lists(st.text("aB é\u0301.'\n\u202f😀字", max_size=12)), st.integers(0, 3))
def test_whole_columns_split_as_python_splits_each_row(texts, skipped):
    def rows(pieces):
        return as_sequences(*pieces).to_pylist()

    column = tokenising.normalised(pa.array(texts, pa.string()), False, False).slice(min(skipped, len(texts)))
    texts = [unicodedata.normalize("NFC", text) for text in texts[skipped:]]
    assert rows(tokenising.words(column)) == [text.split() for text in texts]
    assert rows(tokenising.ngrams(tokenising.characters(column), [1, 3], "")) == [
        [text[start : start + n] for start in range(len(text)) for n in (1, 3) if start + n <= len(text)]
        for text in texts
    ]


@pytest.mark.parametrize("options", ["start: true, end: true", "unit: characters", "unit: bytes, end: true"])
def test_tokens_join_to_the_text_that_they_came_from(project, options):
    texts = ["Y a-t-il (déjà) 3.5 km, jusqu'à l\u2019eau?", "", "😀"]
    write(project, texts)
    assert read(project, options, "pipeline.read.join=true") == texts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("unit: characters, stop_words: [a]", "'stop_words' has no effect"),
        ("unit: bytes, min_count: 2", "'min_count' has no effect"),
        ("min_count: 9", "no token occurs 9 times"),
        ("vocabulary: absent.txt", "absent.txt cannot be read"),
        ("vocabulary: train.jsonl", "should have a token on each line"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(project, options, message):
    assert message in project.refused("validate", write(project, ["a b"]), f"pipeline.words={{{options}}}")


@pytest.mark.parametrize(
    "content",
    [
        "cat\ndog\n7\n",
        "\ufeffCat \r\n\r\n<unk>\r\ndog\r\n7",
        "cat\t12\ndog\t3\n7\t1",
        "3 2\ncat 1 2\ndog .5 -1e-3\n7 0 0",
    ],
)
def test_a_vocabulary_comes_from_a_file(project, content):
    write(project, ["cat cow"], ["dog cow cat 7"])
    project.write("words.txt", content.encode())
    assert stream(project, "words", "pipeline.words={vocabulary: words.txt, lowercase: true}") == [[2, 0, 1, 3]]


@pytest.mark.parametrize("weighting", ["counts", "binary", "tfidf"])
@pytest.mark.parametrize("unit", ["words", "characters"])
def test_a_bag_of_words_equals_scikit_learns(project, weighting, unit):
    train, test = ["the cat sat", "the the dog", "a cat", ""], ["the cat the owl", "zzz", ""]
    write(project, train, test)
    options = {"ngram_range": (1, 2), "analyzer": unit[:4]} | ({"token_pattern": r"\w+"} if unit == "words" else {})
    peer = (
        TfidfVectorizer(**options) if weighting == "tfidf" else CountVectorizer(binary=weighting == "binary", **options)
    )
    expected = peer.fit(train).transform(test).toarray()
    bag = f"pipeline.bag={{type: bag_of_words, inputs: text, ngrams: [1, 2], unit: {unit}, weighting: {weighting}}}"
    project.run("export-streams", "config.yaml", bag, "--streams", "bag", "--split", "test", "--output", "bag.csv")
    found = [[float(row[f"bag.{name}"]) for name in peer.get_feature_names_out()] for row in read_csv("bag.csv")]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_one_hot_marks_each_id(project):
    write(project, ["a b"], ["b c"])
    assert stream(project, "hot", "pipeline.hot={type: one_hot, inputs: words}") == [[[0, 0, 1], [1, 0, 0]]]


def test_vectors_come_from_a_file_that_a_trained_run_no_longer_needs(project):
    config = write(project, ["The the cat", "cow"])
    project.write("vectors.txt.gz", gzip.compress(b"5 2\nthe 1 2 \nCAT 3 4\nthe end 0 0\nThe 5 6\nowl 7 8\n"))
    run = project.train(config, *CLASSIFIER, "pipeline.embedded.vectors=vectors.txt.gz")
    (project.path / "vectors.txt.gz").unlink()
    first, second = (row["embedded"] for row in project.streams(run, "embedded"))
    assert first == [[5, 6], [1, 2], [3, 4]]
    assert np.abs(second).max() < 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"owl 1 2 3\n", "vectors.txt:1  'owl' has 3 numbers, and the embedding's size is 2"),
        (b"owl 1 2\ncat 1\n", "vectors.txt:2  'cat' has 1 number"),
        (b"owl 1 2\ncat 1 nan\n", "vectors.txt:2  the vector of 'cat' holds 'nan'"),
        (b"owl 1 2\n\xe9 1 2\n", "vectors.txt:2  this is not UTF-8"),
        (b"owl 1 2\n", "has a vector for no token"),
    ],
)
def test_a_bad_file_of_vectors_is_named_with_its_line(project, content, message):
    project.write("vectors.txt", content)
    assert message in project.refused("validate", write(project, ["cat", "cow"]), *CLASSIFIER)


def test_word_noise_drops_and_swaps_real_words_in_training_only():
    torch.manual_seed(0)
    spec = Spec("int", (None,), ("<unk>", "</s>", "a", "b", "c"))
    ids = Padded(torch.tensor([[2, 3, 4, 1, 2]] * 500 + [[2, 3, 4, 3, 2]]), torch.tensor([4] * 500 + [1]))
    swapped = WordNoise(spec, swap=1.0)(ids).values
    assert {*map(tuple, swapped[:-1, :4].tolist())} == {(3, 2, 4, 1), (2, 4, 3, 1)} and swapped[-1, 0] == 2
    noise = WordNoise(spec, dropout=0.3, among=["b", "c"])
    assert (noise(ids).values[:, :4] == 0).float().mean(0).tolist() == pytest.approx([0, 0.3, 0.3, 0], abs=0.06)
    assert torch.equal(noise.eval()(ids).values, ids.values)


def test_new_texts_need_no_label_column_where_training_had_no_header(project):
    project.write("train.tsv", "a\tcat, owl\nb\tcow\n")
    project.write("vectors.txt", "cat 1 2\n")
    table = "data.d={train: train.tsv, test: null, columns: [kind, text]}"
    run = project.train(project.write("config.yaml", CONFIG), table, *CLASSIFIER)
    project.write("new.tsv", "cow, cat\n")
    assert "need a header" in project.refused("export-streams", run, "--streams", "read", "--data", "new.tsv")
    project.write("new.tsv", "text\ncow, cat\nowl\n")
    assert [row["read"] for row in project.streams(run, "read", "--data", "new.tsv")] == [["cow", ",", "cat"], ["owl"]]
