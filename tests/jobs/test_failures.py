import re

import pytest

from streamrun.jobs.build import prepare
from streamrun.loader.batch_sampler import BatchSampler
from tests.jobs.stopping import CONFIG, write_experiment
from tests.processes import Command, limit_files, record, remains, weights
from tests.support import read_csv


@pytest.fixture
def config(project):
    return write_experiment(project)


def fail(project, config, trap, *overrides):
    """The failed run and its reason. Its last checkpoint is good, and it ends as the unbroken run once resumed."""
    run = project.path / "failed"
    output = Command("train", config, *overrides, "--run-dir", run, environment={"TRAP": trap}).ends(1)
    status, reason = record(run)["status"], record(run)["reason"]
    assert status == "failed" and reason in output and reason in (run / "run.log").read_text()
    assert output.endswith("streamrun train --resume failed\n") and "Traceback" not in output
    if trap != "encoder:0":
        assert int(weights(run)["trap.steps"]) == 4
        assert all(weight.isfinite().all() for weight in weights(run).values())
    project.run("train", "--resume", run)
    assert remains(run) == remains(project.train(config, *overrides))
    return reason


def test_a_nan_names_step_component_and_row(project, config):
    setup = prepare(config)
    rows = setup.rows("train")
    third_of_step_7 = BatchSampler(rows, setup.experiment.training, 1).epoch(1)[2].positions[2]
    row = rows["table"].numbers[third_of_step_7]
    assert fail(project, config, "nan:7").startswith(f"Step 7: 'trap' gave NaN or infinity on row {row} of 'table'")


def test_a_gradient_that_is_not_finite(project, config):
    assert fail(project, config, "gradient:7").startswith(
        "Step 7: the gradient of 'hidden' is NaN or infinite, on rows"
    )


def test_an_exception_in_a_component_shows_the_users_frames_alone(project, config):
    reason = fail(project, config, "raise:7")
    assert reason.startswith("Step 7: an error in 'trap', on rows ") and reason.endswith("the trap has sprung")
    assert re.findall(r'File ".*/(.*)"', reason) == ["traps.py"]


def test_running_out_of_memory(project, config):
    assert re.match(
        r"Step 7: out of memory in 'trap', on rows .*training.batch_size", fail(project, config, "memory:7")
    )


def test_an_exception_in_the_optimizer(project, config):
    reason = fail(project, config, "raise:-7", "training.optimizer.type=traps.Stumbling")
    assert reason.startswith("Step 7: an error in the optimizer, on rows ") and "traps.py" in reason


def test_weights_that_overflow_are_never_saved(project, config):
    reason = fail(
        project, config, "overflow:-7", "training.optimizer.type=traps.Stumbling", "training.checkpoint_every=7"
    )
    assert reason.startswith("Step 7: the optimizer made the weights of 'hidden' NaN or infinite.")


def test_an_exception_in_an_encoder(project, config):
    added = "  steps: {type: traps.Unsteady, inputs: a}\n  pooled: {type: pool, inputs: steps}\n  features:"
    project.write("config.yaml", CONFIG.replace("  features:", added).replace("inputs: features", "inputs: pooled"))
    reason = fail(project, config, "encoder:0")
    assert reason.startswith("Step 1: an error in 'steps', on rows ") and "traps.py" in reason


def test_a_lower_rate_continues_a_run_that_diverged(project, config):
    run = project.train(config, "training.optimizer={type: sgd, lr: 0.1}", "training.schedule=null")
    project.run("train", "--resume", run, "training.epochs=6", "training.optimizer.lr=1e30", status=1)
    assert "NaN or infinit" in record(run)["reason"]
    project.run("train", "--resume", run, "training.optimizer.lr=0.01")
    rates = [(int(row["step"]), float(row["lr"])) for row in read_csv(run / "steps.csv")]
    assert rates[-4:] == [(16, 0.1), (18, 0.01), (21, 0.01), (24, 0.01)]


def test_a_fixed_module_is_picked_up_and_its_copy_serves_scoring(project, config):
    module, run = project.path / "traps.py", project.path / "run"
    fixed = module.read_text()
    module.write_text(fixed.replace("match sprung(int(self.steps)):", 'match "raise" * (int(self.steps) == 7):'))
    project.run("train", config, "--run-dir", run, status=1)
    project.run("train", "--resume", run, status=1)
    module.write_text(fixed)
    assert "traps.py has changed" in project.run("train", "--resume", run).stderr
    assert (run / "traps.py").read_text() == fixed
    module.write_text("raise SystemError")
    assert project.scores(run)["loss"] == record(run)["scores"]["test"]["loss"]
    module.unlink()
    project.run("train", "--resume", run, "training.epochs=5")


def test_no_room_for_a_checkpoint_leaves_the_old_one_whole(project, config):
    run = project.train(config, "training.schedule=null")
    last = run / "checkpoints" / "last.safetensors"
    before = last.read_bytes()
    arguments = ["train", "--resume", run, "training.epochs=6"]
    Command(*arguments, before=limit_files, given=[len(before) // 2]).ends(1)
    assert record(run)["reason"] == "Saving step 20: cannot write run1/checkpoints/last.safetensors: File too large."
    assert last.read_bytes() == before and not list(run.rglob("*.partial"))
    project.run("train", "--resume", run)
    assert int(weights(run)["trap.steps"]) == 24


def test_no_room_for_an_export_leaves_the_old_one_whole(project):
    config = write_experiment(project, rows=5000)
    run = project.train(config, "training.epochs=1", "training.batch_size=999", "data.table.test=60%")
    export = run / "exports" / "predictions.test.csv"
    before = export.read_bytes()
    Command("train", "--resume", run, "training.epochs=2", before=limit_files, given=[len(before) // 2]).ends(1)
    assert "cannot write run1/exports/predictions.test.csv" in record(run)["reason"]
    assert export.read_bytes() == before and not list(run.rglob("*.partial"))
    project.run("train", "--resume", run)
    assert export.read_bytes() != before
    assert [row["split"] for row in read_csv(run / "metrics.csv")].count("test") == 1


def test_a_folder_that_cannot_be_written_is_named(project, config, monkeypatch):
    run = project.path / "run"
    monkeypatch.setenv("TRAP", "SIGTERM:2")
    project.run("train", config, "--run-dir", run, status=143)
    project.write("run/exports", "a file in the folder's place")
    assert "cannot write run/exports/predictions.test.csv" in project.run("train", "--resume", run, status=1).stderr
