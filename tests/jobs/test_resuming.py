import functools
import json
import os
import pickle
import shutil
import signal

import numpy as np
import pytest
import torch

from streamrun.components.augmentation import Augment
from streamrun.errors import Mistake
from streamrun.jobs.build import prepare
from streamrun.jobs.train import train
from streamrun.loader.encoded_split import EncodedSplit
from streamrun.rundir.directory import RunDirectory
from tests import kills
from tests.jobs.stopping import CONFIG, write_experiment
from tests.processes import Command, die_before_rename, record, remains, until, weights
from tests.support import read_csv

AUGMENTED = """\
seed: 1
data: {pictures: {train: same.npz}}
pipeline:
  pixels: {type: image, inputs: image}
  moved: {type: augment, inputs: pixels, flip: 0.5, rotate: 30}
  flat: {type: flatten, inputs: moved}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: flat, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
training: {epochs: 2, device: cpu, capture: false}
"""


@pytest.fixture
def config(project):
    return write_experiment(project)


@pytest.fixture
def stopped(project, config, monkeypatch):
    """Makes a run that a real signal stops in this process."""

    def make(step, *overrides):
        run = project.path / f"stopped{len(list(project.path.glob('stopped*')))}"
        with monkeypatch.context() as patch:
            patch.setenv("TRAP", f"SIGTERM:{step}")
            project.run("train", config, *overrides, "--run-dir", run, status=143)
        return run

    return make


def test_stopped_at_any_step_a_run_ends_as_the_unbroken_one(project, config, stopped):
    overrides = ["training.epochs=3", "training.warmup=2", "training.keep=2"]
    expected = remains(project.train(config, *overrides))
    assert [row["split"] for row in expected["metrics"]] == ["train", "validation"] * 3 + ["test"]
    for step in range(1, 13):
        run = stopped(step, *overrides)
        assert f"Going on after step {step}." in project.run("train", "--resume", run).stderr
        assert remains(run) == expected


@pytest.mark.parametrize(
    "overrides",
    [
        ["training.optimizer={type: sgd, lr: 0.1, momentum: 0.9}", "training.schedule={type: OneCycleLR, max_lr: 1}"],
        [
            "training.optimizer={type: rmsprop}",
            "training.schedule={type: ReduceLROnPlateau, patience: 0, threshold: 0.5}",
        ],
        ["training.optimizer={type: lbfgs, max_iter: 1}", "training.warmup=9"],
        [
            "training.accumulate=3",
            "training.batch_size=5",
            "pipeline.loss.loss_weight=learned",
            "pipeline.hidden.lr=0.1",
        ],
        ["training.validate_every=2", "training.early_stopping={patience: 3, min_delta: 5}"],
        ["data.table.validation=null", "training.steps=14", "training.precision=bf16"],
    ],
)
def test_every_kind_of_state_is_carried_over(project, config, stopped, overrides):
    run = stopped(18 if "training.accumulate=3" in overrides else 6, *overrides)
    project.run("train", "--resume", run)
    assert remains(run) == remains(project.train(config, *overrides))


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_finishes_the_step_saves_and_prints_the_command(project, config, name):
    run = project.path / "my run"
    command = Command("train", config, "--run-dir", run, environment={"TRAP": "hang:6"})
    until((project.path / "hanging").exists)
    assert RunDirectory(run).status() == "running"
    assert "being trained by another process" in project.refused("train", "--resume", run)
    assert "being trained by another process" in project.refused("train", config, "--run-dir", run)
    command.send(getattr(signal, name))
    project.write("released", "")
    output = command.ends(128 + getattr(signal, name))
    assert output.endswith(f"Stopped by {name} after step 6. To go on:\nstreamrun train --resume 'my run'\n")
    assert (record(run)["status"], int(weights(run)["trap.steps"])) == ("interrupted", 6)


def test_a_second_sigint_leaves_at_once(project, config):
    run = project.path / "run"
    command = Command("train", config, "--run-dir", run, environment={"TRAP": "hang:6"})
    until((project.path / "hanging").exists)
    until(lambda: command.send(signal.SIGINT) or command.process.join(0.5) or not command.process.is_alive())
    assert "Traceback" not in command.ends(130)
    assert int(weights(run)["trap.steps"]) == 4
    project.run("train", "--resume", run)
    assert remains(run) == remains(project.train(config))


def test_killed_before_any_file_gets_its_name_a_run_ends_as_the_unbroken_one(project, config):
    """Covers the making of the directory, each save, `last` without its `best`, the export and the final record."""
    overrides = ["training.epochs=2", "training.keep=1"]
    expected, number = remains(project.train(config, *overrides)), 1
    while True:
        run = project.path / f"killed{number}"
        arguments = ["train", config, *overrides, "--run-dir", run]
        if Command(*arguments, before=die_before_rename, given=(number, run)).wait() == 0:
            break
        assert list(run.rglob("*.partial"))
        if (run / "run.json").exists():
            assert RunDirectory(run).status() == "killed"
        if number == 1:
            assert "Repeat the command that began it" in project.refused("train", "--resume", run)
        project.run(*(["train", "--resume", run] if number > 3 and number % 2 == 0 else arguments))
        assert remains(run) == expected
        number += 1
    assert number > 12


def test_runs_of_the_examples_killed_at_random_moments(project, shared):
    found = list(kills.kill_and_resume(3, 1, project.path))
    assert [(example, differences) for example, _, differences in found] == [(name, []) for name in kills.EXAMPLES]


def test_no_earlier_batch_is_read_again(project, config, stopped, monkeypatch):
    run = stopped(
        1000, "training.epochs=null", "training.steps=1003", "training.batch_size=1", "data.table.validation=null"
    )
    fed, feed = [], EncodedSplit.feed
    monkeypatch.setattr(EncodedSplit, "feed", lambda store, batch: fed.append(store.size) or feed(store, batch))
    project.run("train", "--resume", run)
    assert fed.count(80) == 3


def test_checkpoints_follow_the_steps_and_the_clock(project, config):
    for setting, step in (("training.checkpoint_every=5", 5), ("training.checkpoint_seconds=1e-9", 6)):
        run = project.path / f"run{step}"
        Command("train", config, setting, "--run-dir", run, environment={"TRAP": "raise:7"}).ends(1)
        assert int(weights(run)["trap.steps"]) == step


def test_the_same_command_takes_the_drawn_seed_and_chosen_threads_of_the_run(project, stopped, config):
    project.write("config.yaml", CONFIG.replace("seed: 1\n", ""))
    run = stopped(6, "training.threads=2")
    project.run("train", config, "--run-dir", run)
    assert record(run)["config"]["training"]["threads"] == 2
    assert remains(run) == remains(project.train(run / "config.yaml"))


def test_a_prepared_setup_starts_and_continues_a_run(project, config, stopped):
    run = stopped(6)
    with pytest.raises(Mistake, match="seed: is 2 here, and 1 in"):
        train(prepare(config, ["seed=2"]), run_dir=run)
    train(prepare(config), run_dir=run)
    assert remains(run) == remains(train(prepare(config)).directory.path)


def test_any_other_use_of_a_directory_is_refused(project, config, stopped):
    run = stopped(6)
    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    message = project.refused("train", config, "training.epochs=9", "--run-dir", run)
    assert "training.epochs: is 9 here, and 4 in stopped0" in message and "--resume stopped0" in message
    assert "pipeline.hidden.size" in project.refused("train", config, "pipeline.hidden.size=3", "--run-dir", run)
    assert before == {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    project.run("train", config, "--run-dir", run)
    assert "by a finished run" in project.refused("train", config, "--run-dir", run)
    (run / "run.json").unlink()
    assert "in use already" in project.refused("train", config, "--run-dir", run)
    assert "in use already" in project.refused("train", config, "--run-dir", project.path)


def test_a_finished_run_takes_more_epochs(project, config):
    run = project.train(config, "training.schedule=null", "training.log_every=4")
    assert "finished already" in project.run("train", "--resume", run).stdout
    for override in ("training.epochs=3", "training.epochs=4", "training.optimizer.lr=1"):
        assert "would take no further step" in project.refused("train", "--resume", run, override)
    project.run("train", "--resume", run, "training.epochs=6")
    longer = project.train(config, "training.schedule=null", "training.log_every=4", "training.epochs=6")
    assert remains(run) == remains(longer)
    assert prepare(run / "config.yaml").resolved() == prepare(longer / "config.yaml").resolved()


def test_a_run_that_stopped_early_goes_on_with_more_patience(project, config):
    run = project.train(config, "training.early_stopping={patience: 1, min_delta: 5}")
    assert "Change training.early_stopping" in project.refused("train", "--resume", run, "training.epochs=9")
    project.run("train", "--resume", run, "training.early_stopping.patience=2")
    assert remains(run) == remains(project.train(config, "training.early_stopping={patience: 2, min_delta: 5}"))


def test_overrides_that_cannot_be_continued_are_refused_by_name(project, stopped):
    run = stopped(6)
    for override in (
        "seed=2",
        "training.batch_size=8",
        "training.shuffle=false",
        "training.best.metric=accuracy",
        "training.optimizer.type=adamw",
        "pipeline.hidden.dropout=0",
        "pipeline.hidden.freeze=true",
        "pipeline.loss.loss_weight=2",
        "pipeline.accuracy=null",
        "data.table.validation.share=30%",
    ):
        assert f"{override.partition('=')[0]}: is " in project.refused("train", "--resume", run, override)
    project.write("stopped0/config.yaml", (run / "config.yaml").read_text().replace("seed: 1", "seed: 5"))
    assert "seed: is 5 here" in project.refused("train", "--resume", run)


def test_a_rate_of_its_own_leaves_each_weight_its_optimizer_state(project, config, stopped):
    run = stopped(6, "training.schedule=null")
    project.run("train", "--resume", run, "pipeline.hidden.lr=1e-2")
    assert remains(run) == remains(project.train(config, "training.schedule=null"))


def test_smaller_accumulated_batches_go_on_with_the_same_rows(project, config, stopped):
    run = stopped(6, "pipeline.hidden.dropout=0")
    project.run("train", "--resume", run, "training.batch_size=8", "training.accumulate=2")
    whole = project.train(config, "pipeline.hidden.dropout=0")
    torch.testing.assert_close(
        *({k: w for k, w in weights(each).items() if k != "trap.steps"} for each in (run, whole))
    )
    assert [row["rows"] for row in read_csv(run / "metrics.csv")] == [
        row["rows"] for row in read_csv(whole / "metrics.csv")
    ]


def test_changed_data_is_refused_and_moved_data_is_not(project, config, stopped):
    expected, run = remains(project.train(config)), stopped(6)
    rows = (project.path / "table.csv").read_text()
    project.write("table.csv", rows.replace("red", "blue", 1))
    message = project.refused("train", "--resume", run)
    assert "data.table" in message and "table.csv changed" in message
    project.write("elsewhere/rows.csv", rows)
    moved = shutil.move(run, project.path / "elsewhere" / "run")
    project.run("train", "--resume", moved, "data.table.train=elsewhere/rows.csv")
    assert remains(moved) == expected
    assert project.scores(moved)["loss"] == expected["scores"]["test"]["loss"]


@pytest.mark.parametrize("name", ["last.safetensors", "best.safetensors", "encoders.json"])
def test_a_flipped_byte_is_a_checksum_error_and_never_a_fresh_start(project, config, stopped, name):
    run = stopped(6)
    file = run / "checkpoints" / name
    content, logged = file.read_bytes(), (run / "metrics.csv").read_bytes()
    for place in (0, 60, len(content) // 2, len(content) - 1):
        file.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])
        assert f"{name} fails its checksum" in project.refused("train", "--resume", run)
    assert f"{name} fails its checksum" in project.refused("train", config, "--run-dir", run)
    file.unlink()
    assert f"cannot read stopped0/checkpoints/{name}" in project.refused("train", "--resume", run)
    assert (run / "metrics.csv").read_bytes() == logged


def test_a_pickle_is_refused_and_not_executed(project, stopped):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(project.path / "executed"),)

    run = stopped(6)
    for name in ("best", "last"):
        (run / "checkpoints" / f"{name}.safetensors").write_bytes(pickle.dumps(Marker()))
    assert "last.safetensors fails its checksum" in project.refused("train", "--resume", run)
    assert "best.safetensors fails its checksum" in project.refused("test", run)
    assert not (project.path / "executed").exists()


def test_a_newer_format_is_refused(project, config, stopped):
    run = stopped(6)
    (run / "run.json").write_text(json.dumps({"format": 2}))
    for arguments in (["train", "--resume", run], ["train", config, "--run-dir", run], ["test", run]):
        assert "has format 2, and this streamrun reads up to 1" in project.refused(*arguments)


def test_keep_holds_the_best_few_or_all(project, config):
    run = project.train(config, "training.keep=2", "training.validate_every=2", "training.optimizer.lr=0.5")
    losses = {row["step"]: float(row["loss"]) for row in read_csv(run / "metrics.csv") if row["split"] == "validation"}
    best_two = sorted(losses, key=losses.get)[:2]
    assert RunDirectory(run).checkpoints() == sorted(["best", "last", *(f"step-{step}" for step in best_two)])
    second = project.scores(run, "validation", "--checkpoint", f"step-{best_two[1]}")
    assert second["loss"] == losses[best_two[1]]
    assert "has no checkpoint 'step-1'" in project.refused("test", run, "--checkpoint", "step-1")

    run = project.train(config, "training.keep=all", "training.checkpoint_every=7")
    assert set(RunDirectory(run).checkpoints()) == {"best", "last", *(f"step-{n}" for n in (4, 7, 8, 12, 14, 16))}
    run = project.train(config, "training.keep=2", "data.table.validation=null")
    assert RunDirectory(run).checkpoints() == ["best", "last", "step-15", "step-20"]


def test_an_unfinished_run_is_scored_with_a_word_on_its_weights(project, stopped):
    run = stopped(6)
    result = project.run("validate", run, "--json")
    assert "not finished (interrupted). These weights are 'best', from step 4." in result.stderr
    assert json.loads(result.stdout)["loss"] == float(read_csv(run / "metrics.csv")[-1]["loss"])
    assert "These weights are 'last', from step 2." in project.run("test", stopped(2)).stderr


def test_the_latest_run_is_the_one_most_recently_trained(project, config):
    first, second = project.path / "runs" / "first", project.path / "runs" / "second"
    for run, year in ((first, "2001"), (second, "2002")):
        project.run("train", config, "--run-dir", run)
        (run / "run.json").write_text(json.dumps(record(run) | {"started": year, "ended": year}))
    (first / "run.json").touch()
    assert RunDirectory.latest().path == second
    project.run("train", "--resume", first, "training.epochs=5")
    assert RunDirectory.latest().path == first


def test_augmentation_is_the_same_on_any_number_of_threads_and_after_a_stop(project, monkeypatch):
    """There are no workers: threads are the only thing that shares the making of a batch."""
    np.savez("same.npz", image=np.tile(np.arange(64, dtype=np.uint8).reshape(8, 8), (6, 1, 1)), kind=np.arange(6) % 2)
    config = project.write("augmented.yaml", AUGMENTED)
    seen, forward = [], Augment.forward

    @functools.wraps(forward)
    def watched(self, *images):
        moved = forward(self, *images)
        seen.extend([moved] * (self.training and len(moved) == 6))
        return moved

    monkeypatch.setattr(Augment, "forward", watched)
    for threads in (1, 4):
        project.train(config, f"training.threads={threads}")
    project.run("train", "--resume", project.train(config, "training.epochs=1"), "training.epochs=2")
    assert len(seen) == 6 and all(torch.equal(batch, seen[index % 2]) for index, batch in enumerate(seen))
    assert len(torch.cat(seen[:2]).unique(dim=0)) == 12
