import math

import pytest
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error

from tests.support import read_csv, table_text

FIXED = """
data: {d: {train: rows.csv, test: rows.csv}}
pipeline:
  scores: {type: tabular, inputs: {numeric: [p, q]}, standardize: false}
  target: {type: labels, inputs: kind}
  loss: {type: cross_entropy, inputs: [scores, target]}
  accuracy: {type: accuracy, inputs: [scores, target]}
  trained: {type: mlp, inputs: scores, size: target}
  other_loss: {type: cross_entropy, inputs: [trained, target]}
  out: {type: export, inputs: [kind]}
training: {epochs: 1}
"""


@pytest.mark.parametrize("size", [1, 2, 5])
def test_scores_do_not_depend_on_the_batch_size(project, size):
    project.write("rows.csv", "p,q,kind\n1,0,a\n0,2,b\n3,0,a\n0,1,b\n2,0,b\n")
    run = project.train(
        project.write("c.yaml", FIXED), f"training.batch_size={size}", f"training.scoring_batch_size={size}"
    )
    expected = log_loss(list("ababb"), [1 / (1 + math.exp(margin)) for margin in (1, -2, 3, -1, 2)])
    for row in read_csv(run / "metrics.csv"):
        assert (float(row["accuracy"]), float(row["loss"])) == (0.8, pytest.approx(expected))


def test_a_row_without_a_label_is_left_out_of_scores_and_not_of_the_export(project):
    project.write("rows.csv", "p,q,kind\n" + "1,0,a\n0,1,b\n" * 4 + "1,0,\n1,0,b\n")
    result = project.run("train", project.write("c.yaml", FIXED), "--run-dir", "run")
    assert "accuracy 0.8889 (9 of 10 rows)" in result.stdout
    assert [int(row["row"]) for row in read_csv("run/exports/out.test.csv")] == list(range(10))


def test_a_label_outside_training_is_an_early_error_or_counts_wrong(project):
    project.write("rows.csv", "p,q,kind\n1,0,b\n0,1,c\n")
    project.write("new.csv", "p,q,kind\n1,0,b\n\n1,0,a\n")
    config = project.write("c.yaml", FIXED.replace("test: rows.csv", "test: new.csv"))
    assert "new.csv:4  column 'kind' holds the label 'a'" in project.refused("train", config)
    assert not (project.path / "runs").exists()
    run = project.train(config, "pipeline.target.unknown=wrong")
    assert project.scores(run)["accuracy"] == 0.5
    assert [row["target"] for row in project.streams(run, "target")] == [0, -1]


def test_nothing_fitted_depends_on_rows_outside_training(project):
    config = project.classifier()
    project.write("odd.csv", "a,b,colour,kind,amount\n1000,1,violet,yes,1\n")
    project.write("usual.csv", table_text(5, seed=3))
    odd, usual = (project.train(config, f"data.table.test={name}.csv") for name in ("odd", "usual"))
    assert (odd / "checkpoints/encoders.json").read_bytes() == (usual / "checkpoints/encoders.json").read_bytes()
    assert project.streams(odd, "features")[0]["features"][2:] == [0, 0, 0]


def test_a_missing_test_file_is_named_before_the_first_step(project):
    message = project.refused("train", project.classifier(), "data.table.test=sub/gone.csv")
    assert f"data.table.test: there is no file {project.path / 'sub/gone.csv'}" in message


def test_scores_equal_scikit_learns_on_the_export_and_are_in_the_targets_units(project):
    regression = [
        "pipeline.y={type: numbers, inputs: amount}",
        "pipeline.e={type: mlp, inputs: features, size: y}",
        "pipeline.mse={type: mse, inputs: [e, y]}",
        "pipeline.rmse={type: rmse, inputs: [e, y]}",
    ]
    run = project.train(project.classifier(), *regression)
    rows, scores = project.streams(run, "kind,prediction,amount,e"), project.scores(run)
    assert scores["accuracy"] == accuracy_score([row["kind"] for row in rows], [row["prediction"] for row in rows])
    rmse = root_mean_squared_error([float(row["amount"]) for row in rows], [row["e"][0] for row in rows])
    assert (scores["rmse"], scores["mse"]) == pytest.approx((rmse, rmse**2), rel=1e-5)


def test_a_breakdown_by_a_column_equals_scoring_each_group(project):
    run = project.train(project.classifier(), "pipeline.accuracy.by=colour")
    rows, scores = project.streams(run, "colour,kind,prediction"), project.scores(run)
    for colour in ("red", "green", "blue"):
        right = [row["kind"] == row["prediction"] for row in rows if row["colour"] == colour]
        assert scores[f"accuracy/{colour}"] == sum(right) / len(right)
    assert float(read_csv(run / "metrics.csv")[-1]["accuracy/red"]) == scores["accuracy/red"]


def test_a_run_is_not_scored_on_rows_that_it_may_have_trained_on(project):
    run = project.train(project.classifier())
    assert "not those that this run was trained on" in project.refused("test", run, "data.table.test=50%")
    assert "no effect" in project.refused("test", run, "training.epochs=3")
    project.write("table.csv", table_text(101))
    assert "not those that this run was trained on" in project.refused("test", run)
