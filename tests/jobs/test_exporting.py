import numpy as np
import pyarrow.parquet
import pytest

from tests.support import read_csv


def test_with_no_argument_the_latest_runs_exporters_run_again(project):
    config = project.classifier()
    project.run("train", config, "name=older")
    project.run("train", config, "name=newer")
    (file,) = project.path.glob("runs/newer/*/exports/predictions.test.csv")
    before = file.read_bytes()
    file.unlink()
    assert project.run("export-streams").stdout.strip() == str(file.relative_to(project.path))
    assert file.read_bytes() == before and before.startswith(b"row,kind,prediction,logits.no,logits.yes\n")


def test_the_splits_exports_partition_the_source_rows(project):
    run = project.train(project.classifier(), "pipeline.predictions.splits=[train, validation, test]")
    rows = [row for file in (run / "exports").iterdir() for row in read_csv(file)]
    source = read_csv("table.csv")
    assert sorted(int(row["row"]) for row in rows) == list(range(100))
    assert all(row["kind"] == source[int(row["row"])]["kind"] for row in rows)


def test_new_rows_without_labels_get_predictions_without_the_training_data(project):
    run = project.train(project.classifier())
    (project.path / "table.csv").unlink()
    project.write("test.csv", "colour,b,a\nred,3,3\nblue,-3,-3\n")
    project.run("export-streams", run, "--data", "test.csv")
    assert [row["prediction"] for row in read_csv(run / "exports/predictions.data-test.csv")] == ["yes", "no"]
    assert len(read_csv(run / "exports/predictions.test.csv")) == 20
    assert "no column 'kind'" in project.refused("export-streams", run, "--data", "test.csv", "--streams", "loss")
    project.write("short.csv", "colour,b\nred,3\n")
    assert "no column 'a'" in project.refused("export-streams", run, "--data", "short.csv")


def test_a_test_split_without_labels_is_exported_and_not_scored(project):
    config = project.classifier()
    project.write("new.csv", "a,b,colour\n3,3,red\n")
    assert "not scored" in project.run("train", config, "data.table.test=new.csv", "--run-dir", "run").stdout
    assert read_csv("run/exports/predictions.test.csv")[0]["prediction"] == "yes"


def test_every_format_holds_the_same_bits(project):
    run = project.train(project.classifier())
    for name in ("a.parquet", "a.npz", "a.tsv"):
        project.run("export-streams", run, "--output", name)
    logits = np.load("a.npz")["logits"]
    as_text = [[row["logits.no"], row["logits.yes"]] for row in read_csv("a.tsv", delimiter="\t")]
    as_json = [row["logits"] for row in project.streams(run, "logits")]
    for other in (as_text, as_json, pyarrow.parquet.read_table("a.parquet")["logits"].to_pylist()):
        assert np.array(other, np.float32).tobytes() == logits.tobytes()


def test_a_loss_is_exported_row_by_row(project):
    run = project.train(project.classifier())
    assert np.mean([row["loss"] for row in project.streams(run, "loss")]) == pytest.approx(project.scores(run)["loss"])


def test_exporter_options(project):
    entry = "pipeline.predictions={separator: ';', header: false, sep_line: true, filename: 'out-{split}.txt'}"
    lines = (project.train(project.classifier(), entry) / "exports/out-test.txt").read_text().splitlines()
    assert lines[0] == "sep=;" and len(lines) == 21 and lines[1].count(";") == 4


def test_view_shows_rows_in_the_log(project):
    run = project.train(project.classifier(), "pipeline.look={type: view, inputs: [kind, prediction], rows: 2}")
    assert (run / "run.log").read_text().count("look (test): row = ") == 2


def test_an_export_never_replaces_data_or_another_export(project):
    config = project.classifier()
    assert "is a data file" in project.refused("export-streams", config, "--streams", "a", "--output", "table.csv")
    clash = "pipeline.predictions={filename: a.csv, splits: [train, test]}"
    assert "would overwrite a.csv" in project.refused("train", config, clash)


def test_a_config_serves_only_streams_that_need_no_trained_weights(project):
    config = project.classifier()
    assert project.run("export-streams", config, "--streams", "target").stdout.count("\n") == 21
    assert "trained weights of 'logits'" in project.refused("export-streams", config, "--streams", "prediction")
