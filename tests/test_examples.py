"""The example experiments reach their scores on the real files."""

import pytest


@pytest.mark.parametrize(
    ("name", "rows", "at_least"),
    [
        ("adult", 16_281, {"accuracy": 0.85}),
        ("mnist_mlp", 10_000, {"accuracy": 0.97}),
        ("mnist_convnet", 10_000, {"accuracy": 0.98}),
    ],
)
def test_a_classifier_reaches_its_score(project, shared, name, rows, at_least):
    scores = project.scores(project.train(shared / f"examples/{name}.yaml"))
    assert scores["rows"] == rows
    assert all(scores[metric] >= bound for metric, bound in at_least.items()), scores


def test_wine_is_scored_in_its_own_units(project, shared):
    assert 0.6 < project.scores(project.train(shared / "examples/wine.yaml"))["rmse"] <= 0.77
