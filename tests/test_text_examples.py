"""The text experiments on the real files: the short ones reach their scores, and the long ones start to learn."""

import math

import pytest

from tests.support import ROOT


@pytest.mark.parametrize(("name", "rows", "at_least"), [("sms", 557, 0.98), ("tagging", 2077, 0.835)])
def test_an_example_reaches_its_accuracy(project, shared, name, rows, at_least):
    scores = project.scores(project.train(shared / f"examples/{name}.yaml"))
    assert scores["rows"] == rows and scores["accuracy"] >= at_least, scores


def test_languages_are_told_apart(project, shared):
    run = project.train(ROOT / "configs/language_identification.yaml", f"parameters.data_dir={shared}/data")
    assert project.scores(run)["accuracy"] >= 0.98


@pytest.mark.parametrize(
    ("name", "dataset", "classes"),
    [
        ("tagging_characters", "treebank", 17),
        ("shakespeare_lstm", "plays", 66),
        ("shakespeare_transformer", "plays", 66),
        ("translation", "pairs", 4000),
    ],
)
def test_a_few_steps_of_a_long_experiment_beat_guessing(project, shared, name, dataset, classes):
    short = "training={steps: 10, warmup: 0}", f"data.{dataset}.test=null"
    run = project.train(ROOT / f"configs/{name}.yaml", f"parameters.data_dir={shared}/data", *short)
    assert project.scores(run, "validation")["loss"] < 0.9 * math.log(classes)
