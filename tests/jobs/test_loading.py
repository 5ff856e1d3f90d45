import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.processes import record, remains, weights
from tests.support import CLASSIFIER, table_text

TEXT = """\
seed: 1
data:
  lines: {train: first.csv}
pipeline:
  words: {type: tokens, inputs: text, lowercase: true}
  embedded: {type: embedding, inputs: words, size: 4}
  pooled: {type: pool, inputs: embedded}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: pooled, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
training: {epochs: 2, device: cpu}
"""
RENAMED = """\
seed: 2
data:
  lines: {train: second.csv}
pipeline:
  ids: {type: tokens, inputs: sentence}
  vectors: {type: embedding, inputs: ids, size: 4, freeze: true, load: {run: run1, component: embedded}}
  mean: {type: pool, inputs: vectors}
  classes: {type: labels, inputs: kind}
  head: {type: mlp, inputs: mean, size: classes}
  loss: {type: cross_entropy, inputs: [head, classes]}
training: {epochs: 2, device: cpu}
"""


@pytest.fixture
def source_run(project):
    project.write("first.csv", "text,kind\nRed apple,fruit\nred red car,thing\ngreen apple,fruit\nblue sky,air\n")
    project.write("second.csv", "sentence,kind\nGREEN apple,thing\nsky sky sky zebra,fruit\n")
    project.write("renamed.yaml", RENAMED)
    return project.train(project.write("text.yaml", TEXT))


def own(run, component, checkpoint="last"):
    return {key.partition(".")[2]: w for key, w in weights(run, checkpoint).items() if key.startswith(f"{component}.")}


def test_loaded_weights_bring_their_vocabulary_and_its_settings(project, source_run):
    run = project.train("renamed.yaml")
    torch.testing.assert_close(own(run, "vectors"), own(source_run, "embedded"), atol=0, rtol=0)
    assert project.streams(run, "mean")[0]["mean"] == project.streams(source_run, "pooled")[2]["pooled"]
    assert record(run)["config"]["pipeline"]["ids"]["lowercase"] is True
    assert not any(key.startswith("vectors") for key in load_file(run / "checkpoints/best.safetensors"))
    assert len(own(run, "head").popitem()[1]) == 2  # its own classes


@pytest.mark.parametrize("size", ["classes", "3"])
def test_a_loaded_head_brings_its_classes(project, source_run, size):
    head = f"pipeline.head={{size: {size}, freeze: true, load: {{run: run1, component: logits}}}}"
    run = project.train("renamed.yaml", head, "pipeline.vectors.freeze=false", "training.optimizer.lr=1e-12")
    project.run("export-streams", run, "--streams", "head", "--output", "new.csv")
    assert (project.path / "new.csv").read_text().splitlines()[0].count("air") == 1
    assert project.streams(run, "head")[0]["head"] == pytest.approx(project.streams(source_run, "logits")[2]["logits"])


def test_an_encoder_loads_its_fitted_state_alone(project, source_run):
    run = project.train("renamed.yaml", "pipeline.vectors.load=null", "pipeline.ids.load={run: run1, component: words}")
    assert project.streams(run, "ids")[0]["ids"] == project.streams(source_run, "words")[2]["words"]
    assert own(run, "vectors").popitem()[1].shape == own(source_run, "embedded").popitem()[1].shape


def test_the_new_run_needs_the_other_no_longer(project, source_run):
    expected = remains(project.train("renamed.yaml", "training.optimizer={type: sgd, lr: 0.1}"))
    run = project.path / "failed"
    project.run("train", "renamed.yaml", "training.optimizer={type: sgd, lr: 1e39}", "--run-dir", run, status=1)
    shutil.rmtree(source_run)
    again = project.run("train", "renamed.yaml", "training.optimizer={type: sgd, lr: 1e39}", "--run-dir", run, status=1)
    assert "Going on after step 0." in again.stderr
    assert "Going on after step 0." in project.run("train", "--resume", run, "training.optimizer.lr=0.1").stderr
    assert remains(run) == expected
    assert len(project.streams(run, "head")) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("pipeline.vectors.load.run=nowhere", "is not a run directory"),
        ("pipeline.vectors.load.component=embeded", "Did you mean 'embedded'?"),
        ("pipeline.vectors.load.checkpoint=lsat", "has no checkpoint 'lsat'. Did you mean 'last'?"),
        ("pipeline.vectors.size=5", "that run's weights do not fit: size mismatch"),
        ("pipeline.ids.lowercase=false", "pipeline.ids.lowercase: must stay true"),
        ("pipeline.vectors.inputs=classes", "it reads 'words', of type tokens, and here nothing of that type"),
        ("pipeline.classes.load={run: run1, component: words}", "is of type tokens, and 'classes' of type labels"),
        ("pipeline.mean.load={run: run1, component: embedded}", "has no effect here"),
    ],
)
def test_a_load_that_cannot_be_right_is_refused(project, source_run, override, message):
    assert message in project.refused("validate", "renamed.yaml", override)


def test_two_loads_cannot_want_two_vocabularies(project, source_run):
    project.write("first.csv", "text,kind\nquite other,x\nwords,y\n")
    project.train("text.yaml")
    message = project.refused("validate", "renamed.yaml", "pipeline.ids.load={run: run2, component: words}")
    assert "needs 'ids' fitted as 'words' of run1 was, and 'ids' needs it fitted otherwise" in message


def test_scaling_comes_along_and_columns_cannot_swap(project):
    source_run = project.train(project.classifier())
    project.write("other.csv", table_text(50, seed=3))
    config = project.write("other.yaml", CLASSIFIER.replace("table.csv", "other.csv"))
    run = project.train(config, "pipeline.logits.load=run1")
    ours, theirs = (project.streams(each, "features", "--data", "table.csv") for each in (run, source_run))
    assert ours == theirs != project.streams(project.train(config), "features", "--data", "table.csv")
    swapped = project.refused(
        "validate", config, "pipeline.logits.load=run1", "pipeline.features.inputs.numeric=[b, a]"
    )
    assert "needs its columns as 'features' of run1 had them: numeric: [a, b]" in swapped


def test_frozen_weights_stand_still_and_a_component_has_its_own_rate(project, source_run):
    def moved(*overrides):
        loads = ["pipeline.embedded.load=run1", "pipeline.logits.load=run1"]
        run = project.train(
            "text.yaml", *loads, "training.epochs=1", "training.optimizer={type: sgd, lr: 0.1}", *overrides
        )
        return {key: weight - weights(source_run, "best")[key] for key, weight in weights(run).items()}

    plain, frozen, faster = moved(), moved("pipeline.embedded.freeze=true"), moved("pipeline.embedded.lr=0.3")
    for key, change in plain.items():
        is_embedding = key.startswith("embedded.")
        assert change.any()
        torch.testing.assert_close(frozen[key], change * (not is_embedding))
        torch.testing.assert_close(faster[key], change * (3 if is_embedding else 1))
