"""Runs and a sweep that release 0.1.0 wrote, which every later release must open and resume.

0.1.0/write.py says what is stored. The tests use only the commands and `streamrun.load`.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import streamrun
from tests.processes import Command
from tests.support import read_csv

STORED = Path(__file__).with_name("0.1.0")
STOPPED_AFTER = {"table": 7, "text": 7, "two_tasks": 16, "own_module": 6, "two_ranks": 5}
# The components with weights, in the order of the wiring.
LAYERS = {
    "table": ["estimate"],
    "text": ["embedded", "states", "logits"],
    "two_tasks": ["backbone", "estimate", "logits"],
    "own_module": ["projected", "centred", "logits"],
    "two_ranks": ["logits"],
}
TRIALS = ["001", "002", "003"]
TOLERANCE = 1e-5

each_run = pytest.mark.parametrize("name", STOPPED_AFTER)


def unpack(project, name):
    """A copy of a stopped run or sweep, as if it had been written in the project's folder.

    The original of the user's module is left out, so the run's own copy must serve.
    """
    shutil.copytree(STORED / "experiments", project.path / "experiments", ignore=shutil.ignore_patterns("*.py"))
    run = shutil.copytree(STORED / "stopped" / name, project.path / "stopped" / name)
    for pattern in ("config.yaml", "run.json", "sweep.json"):
        for file in run.rglob(pattern):
            file.write_text(file.read_text().replace("PROJECT_FOLDER", str(project.path)))
    return run


def train(project, name, *arguments):
    """On as many ranks as the stored run had. Returns what the command said."""
    if name == "two_ranks":
        return Command("train", *arguments, "--devices", 2).ends()
    return project.run("train", *arguments).stderr


def close_to(expected):
    if isinstance(expected, str):
        return expected
    return pytest.approx(expected, rel=TOLERANCE, abs=TOLERANCE)


def number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


def read_values(file):
    rows = read_csv(file)
    return [{column: number_or_text(cell) for column, cell in row.items() if column != "seconds"} for row in rows]


def assert_same_table(file, recorded):
    expected = read_values(recorded)
    assert expected
    for row, expected_row in zip(read_values(file), expected, strict=True):
        assert row == {column: close_to(value) for column, value in expected_row.items()}


def assert_same_results(run, unbroken):
    exports = [file.relative_to(unbroken) for file in unbroken.glob("exports/*")]
    assert exports
    for file in ("steps.csv", "metrics.csv", *exports):
        assert_same_table(run / file, unbroken / file)
    last = load_file(run / "checkpoints/last.safetensors")
    weights = {name: tensor for name, tensor in last.items() if not name.startswith("#")}
    torch.testing.assert_close(weights, load_file(unbroken / "weights.safetensors"), rtol=TOLERANCE, atol=TOLERANCE)


def recorded_scores(name):
    return json.loads((STORED / "scored" / name / "test.json").read_text())


@each_run
def test_a_run_scores_and_exports_as_it_did(project, name):
    run = unpack(project, name)
    assert project.scores(run) == close_to(recorded_scores(name))
    project.run("export-streams", run, "--output", "predictions.csv")
    assert_same_table("predictions.csv", STORED / "scored" / name / "predictions.csv")


@each_run
def test_a_run_opens_in_python(project, name):
    run = streamrun.load(unpack(project, name))
    assert run.status == "interrupted"
    logged = read_csv(STORED / "stopped" / name / "metrics.csv")
    assert [(row["step"], row["split"]) for row in run.history] == [(int(row["step"]), row["split"]) for row in logged]
    exported = read_csv(STORED / "scored" / name / "predictions.csv")
    assert run.streams()["row"].to_pylist() == [int(row["row"]) for row in exported]


@each_run
def test_a_resumed_run_ends_as_the_unbroken_one_did(project, name):
    run = unpack(project, name)
    assert f"after step {STOPPED_AFTER[name]}." in train(project, name, "--resume", run)
    assert_same_results(run, STORED / "unbroken" / name)


@pytest.mark.parametrize("name", [name for name in STOPPED_AFTER if name != "two_ranks"])
def test_a_run_resumes_on_a_gpu(project, pretend_gpu, name):
    run = unpack(project, name)
    project.run("train", "--resume", run, "training.device=cuda")
    assert json.loads((run / "run.json").read_text())["device"].startswith("cuda")
    assert_same_results(run, STORED / "unbroken" / name)


def test_a_run_resumes_after_its_data_has_moved(project):
    run = unpack(project, "table")
    Path("experiments").rename("moved")
    project.run("train", "--resume", run, "data.flats.train=moved/flats.csv")
    assert_same_results(run, STORED / "unbroken" / "table")


@each_run
def test_a_runs_config_trains_as_it_did(project, name):
    config = unpack(project, name) / "config.yaml"
    train(project, name, config, "--run-dir", "afresh")
    assert_same_results(project.path / "afresh", STORED / "unbroken" / name)


@each_run
def test_a_run_lends_its_weights(project, name):
    run = unpack(project, name)
    overrides = ["training.epochs=1"]
    for layer in LAYERS[name]:
        overrides += [f"pipeline.{layer}.load={run}", f"pipeline.{layer}.freeze=true"]
    # Something must train, so a spare head does.
    loss = "mse" if name == "table" else "cross_entropy"
    features = "pooled" if name == "text" else "features"
    overrides += [
        f"pipeline.spare={{type: mlp, inputs: {features}, size: target}}",
        f"pipeline.spare_loss={{type: {loss}, inputs: [spare, target]}}",
    ]
    scores = project.scores(project.train(run / "config.yaml", *overrides))
    del scores["spare_loss"]
    assert scores == close_to(recorded_scores(name))


def test_the_sweeps_runs_are_listed(project):
    sweep = unpack(project, "sweep")
    finished, stopped = sorted(json.loads(project.run("runs", sweep, "--json").stdout), key=lambda row: row["run"])
    assert (finished["status"], stopped["status"]) == ("finished", "interrupted")
    recorded = json.loads((STORED / "stopped/sweep/001/run.json").read_text())["scores"]
    assert finished["validation.loss"] == close_to(recorded["validation"]["loss"])


def test_the_sweep_gets_a_report(project):
    project.run("report", unpack(project, "sweep"), "--output", "report.html")
    page = Path("report.html").read_text()
    for expected in ("001", "002", "interrupted", "<svg"):
        assert expected in page


def test_the_resumed_sweep_ends_as_the_unbroken_one_did(project):
    sweep, unbroken = unpack(project, "sweep"), STORED / "unbroken" / "sweep"
    Command("sweep", "--resume", sweep, "--jobs", 1).ends()
    assert (sweep / "001/run.log").read_text() == (STORED / "stopped/sweep/001/run.log").read_text()
    assert "Going on after step 6." in (sweep / "002/run.log").read_text()
    assert_same_table(sweep / "summary.csv", unbroken / "summary.csv")
    for trial in TRIALS:
        assert_same_results(sweep / trial, unbroken / trial)


def test_no_stored_file_names_a_place_on_a_machine():
    files = [file for file in STORED.glob("*/**/*") if file.is_file() and "__pycache__" not in file.parts]
    assert files
    for file in files:
        assert not re.findall(rb"""[\s"'\[]/[a-z]{3,}/[\w.-]+""", file.read_bytes()), file
