import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from streamrun.errors import Failure
from streamrun.rundir import checkpoints
from streamrun.tools.sweep import workers
from streamrun.tools.sweep.search import Search
from streamrun.tools.sweep.space import read_space, split_values
from streamrun.tools.sweep.workers import Needs, Slot, choose_slots
from tests.support import CLASSIFIER, read_csv

LR = "training.optimizer.lr"

PARTS = """
import os, signal, time
from pathlib import Path
from torch import nn
from streamrun import Column, Features

class Trouble(nn.Module):
    def __init__(self, *, kind: str = "none"):
        super().__init__()
        self.kind, self.calls = kind, 0

    def forward(self, x: Features) -> Features:
        self.calls += self.training
        if self.calls == 6 and not Path("calm").exists():
            if self.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.kind == "raise":
                raise ValueError("=trouble")
            if self.kind == "edit":
                Path("config.yaml").write_text("broken")
            if self.kind == "append":
                Path("table.csv").write_text(Path("table.csv").read_text() + "0,0,red,no,1\\n")
            if self.kind == "wait":
                Path("waiting").touch()
                time.sleep(1)
        return x

class Counted:
    def fit(self, column: Column):
        self.note("fit", column)
        return 1

    def encode(self, column: Column):
        self.note("encode", column)
        return column.numbers().reshape(-1, 1)

    def note(self, what, column):
        with open("calls", "a") as calls:
            print(what, len(column), file=calls)
"""


def sweep(project, *words, status=0):
    result = project.run("sweep", "config.yaml", *words, "--run-dir", "sweep", status=status)
    return result, sorted(read_csv("sweep/summary.csv"), key=lambda row: row["trial"])


def troubled(project):
    project.classifier()
    project.write("parts.py", PARTS)
    part = "  trouble: {type: parts.Trouble, inputs: features}\n  logits: {type: mlp, inputs: trouble"
    project.write("config.yaml", CLASSIFIER.replace("  logits: {type: mlp, inputs: features", part))


def assert_equal_to_training_alone(project, trial):
    alone = project.train(trial / "config.yaml")
    ours, theirs = (checkpoints.read(run / "checkpoints/last.safetensors")[0] for run in (trial, alone))
    assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
    assert len({(run / "exports/predictions.test.csv").read_bytes() for run in (trial, alone)}) == 1


def test_a_grid_gives_ordinary_runs_ranked_on_validation(project):
    project.classifier()
    result, rows = sweep(project, f"{LR}=1e-4,1e-1", "pipeline.logits.hidden=[4],[4,4]", "pipeline.logits.dropout=0.2")
    assert [(row[LR], row["pipeline.logits.hidden"]) for row in rows] == [
        (lr, hidden) for lr in ("1e-4", "1e-1") for hidden in ("[4]", "[4,4]")
    ]
    for row in rows[1::2]:
        trial = project.path / "sweep" / row["trial"]
        assert float(row["validation.loss"]) == project.scores(trial, "validation")["loss"]
        assert_equal_to_training_alone(project, trial)
    by_loss = sorted(rows, key=lambda row: float(row["validation.loss"]))
    assert [row["rank"] for row in by_loss] == ["1", "2", "3", "4"]
    assert f"by loss: sweep/{by_loss[0]['trial']}" in result.stdout


def test_the_test_split_has_no_say_in_the_ranking(project):
    """Its labels are the wrong way round, so it prefers the model that has learnt least."""
    project.classifier()
    text = (project.path / "table.csv").read_text()
    project.write("flipped.csv", text.replace(",yes,", ",x,").replace(",no,", ",yes,").replace(",x,", ",no,"))
    _, (slow, fast) = sweep(project, f"{LR}=1e-6,1e-1", "data.table.test=flipped.csv", "--rank", "accuracy")
    assert float(slow["test.accuracy"]) > float(fast["test.accuracy"])
    assert (slow["rank"], fast["rank"]) == ("2", "1")


def test_trials_whose_losses_differ_are_ranked_by_a_metric(project):
    project.classifier()
    assert "by accuracy" in sweep(project, "pipeline.loss.smoothing=0,0.5")[0].stdout
    words = "pipeline.loss.smoothing=0,0.5", "pipeline.accuracy=null"
    assert "--rank" in project.refused("sweep", "config.yaml", *words)


def test_several_losses_are_ranked_by_their_weighted_sum(project):
    project.classifier()
    second = "pipeline.other={type: cross_entropy, inputs: [logits, target], loss_weight: 2}"
    assert [row["rank"] for row in sweep(project, f"{LR}=1e-6,1e-1", second)[1]] == ["2", "1"]


def test_seeds_give_mean_and_spread(project):
    project.classifier()
    result, rows = sweep(project, "--seeds", 3)
    assert [row["seed"] for row in rows] == ["1", "2", "3"]
    losses = [float(row["validation.loss"]) for row in rows]
    assert f"{statistics.mean(losses):#.4g} ± {statistics.stdev(losses):.2g}" in result.stdout


def test_a_drawn_seed_is_shared_by_all_trials(project):
    project.classifier()
    project.write("config.yaml", CLASSIFIER.replace("seed: 1\n", ""))
    sweep(project, f"{LR}=1e-3,1e-2")
    assert len({yaml.safe_load(file.read_text())["seed"] for file in project.path.glob("sweep/*/config.yaml")}) == 1


def test_folds_hold_out_each_row_once_and_fit_their_own_encoders(project):
    project.classifier()
    sweep(project, "--folds", 3)
    trials = sorted(project.path.glob("sweep/00?"))
    held_out = [row["row"] for trial in trials for row in project.streams(trial, "a", "--split", "validation")]
    assert sorted(held_out + [row["row"] for row in project.streams(trials[0], "a")]) == list(range(100))
    assert len({(trial / "checkpoints/encoders.json").read_bytes() for trial in trials}) == 3
    assert_equal_to_training_alone(project, trials[2])


def test_data_is_fitted_and_encoded_once(project):
    troubled(project)
    sweep(project, f"{LR}=1e-3,1e-2,1e-1", "pipeline.features={type: parts.Counted, inputs: a}")
    calls = (project.path / "calls").read_text().splitlines()
    assert [calls.count(call) for call in ("fit 60", "encode 60", "encode 20")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["training.batch_size=8,x"], "not 'x'. (with training.batch_size=x)"),
        (["pipeline.logits.hiden=[4],[8]"], "Did you mean 'hidden'?"),
        (["data.table.train=table.csv,gone.csv"], "gone.csv"),
        ([f"{LR}=1e-3,0.001"], "are the same experiment"),
        ([f"{LR}=1e-3,", "1e-2"], "has an empty value"),
        ([f"{LR}=1e-4..1e-1"], "--search"),
        ([f"{LR}=1e-3"], "nothing to sweep"),
        (["seed=1,2", "--seeds", "2"], "not both"),
        (["seed=1..200", "training.epochs=1..200"], "40,000 trials"),
        (["--seeds", "2", "--rank", "acuracy"], "Did you mean 'accuracy'?"),
        (["--seeds", "2", "--trials", "2"], "go together"),
        (["pipeline.logits.dropout=0.5..2.0", "--search", "tpe", "--trials", "4"], "dropout=2.0"),
        ([f"{LR}=0.1,1", "data.table.validation=null", "--search", "tpe", "--trials", "2"], "ranked on validation"),
    ],
)
def test_mistakes_come_before_the_first_trial(project, words, message):
    assert message in project.refused("sweep", project.classifier(), *words)
    assert not (project.path / "runs").exists()


def test_failed_and_crashed_trials_are_recorded_and_tried_again_on_resume(project):
    troubled(project)
    result, rows = sweep(project, "pipeline.trouble.kind=raise,kill,none", status=1)
    assert [(row["status"], row["rank"]) for row in rows] == [("failed", ""), ("failed", ""), ("finished", "1")]
    assert "=trouble" in rows[0]["reason"] and "Killed" in rows[1]["reason"] and "2 of 3 trials failed" in result.stderr
    untouched = (project.path / "sweep/003/run.json").stat().st_mtime_ns
    project.write("calm", "")
    project.run("sweep", "--resume", "sweep")
    assert len({row["test.loss"] for row in read_csv("sweep/summary.csv")}) == 1
    assert (project.path / "sweep/003/run.json").stat().st_mtime_ns == untouched


def test_an_interrupted_sweep_resumes_to_the_same_bits(project):
    """Also that a trial with two threads survives the fork."""
    troubled(project)
    words = [
        "sweep",
        "config.yaml",
        "pipeline.trouble.kind=none,wait,later",
        "training.threads=2",
        "--run-dir",
        "sweep",
    ]
    process = subprocess.Popen([sys.executable, "-m", "streamrun", *words, "-j1"], stderr=subprocess.PIPE, text=True)
    while not os.path.exists("waiting") and process.poll() is None:
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert "streamrun sweep --resume sweep" in process.communicate()[1] and process.returncode == 143
    assert [row["status"] for row in read_csv("sweep/summary.csv")] == ["finished", "interrupted", "waiting"]
    project.write("calm", "")
    resumed = subprocess.run([sys.executable, "-m", "streamrun", *words], capture_output=True, text=True, check=True)
    assert "1 of them finished already" in resumed.stderr
    assert len({file.read_bytes() for file in project.path.glob("sweep/00[123]/exports/*.csv")}) == 1


def test_files_that_change_during_a_sweep_give_no_other_experiment(project):
    troubled(project)
    _, rows = sweep(project, "pipeline.trouble.kind=edit,append,none", "--jobs", 1, status=1)
    assert rows[0]["test.loss"] == rows[1]["test.loss"] != "" and "table.csv has changed" in rows[2]["reason"]


def test_a_sweep_goes_on_where_only_streamruns_own_choices_differ(project, monkeypatch):
    config = project.classifier()
    sweep(project, "--seeds", 2)
    shutil.rmtree("sweep/002")
    monkeypatch.setattr("streamrun.jobs.build.choose_scoring_batch_size", lambda graph, training: 7)
    project.write(config.name, config.read_text().replace("epochs: 2", "epochs: 3"))
    assert "has changed" in project.refused("sweep", "--resume", "sweep")
    project.classifier()
    assert "1 of them finished already" in project.run("sweep", "--resume", "sweep").stderr


def test_a_sweep_is_continued_only_as_it_began(project):
    project.classifier()
    sweep(project, "--seeds", 2)
    assert "another sweep" in project.refused("sweep", "config.yaml", "--seeds", 3, "--run-dir", "sweep")
    project.run("train", "--resume", "sweep/002", "training.epochs=3")
    assert "sweep/002 has since been trained with other settings" in project.refused("sweep", "--resume", "sweep")
    project.classifier(rows=101)
    assert "has changed" in project.refused("sweep", "--resume", "sweep")


def test_a_search_can_be_given_more_trials(project):
    project.classifier()
    _, before = sweep(project, f"{LR}=1e-4..1e-1:log", "training.epochs=1..3", "--search", "tpe", "--trials", 3)
    project.run("sweep", "--resume", "sweep", "--trials", 4)
    rows = {row["trial"]: row for row in read_csv("sweep/summary.csv")}
    assert len(rows) == 4 and all(rows[row["trial"]][LR] == row[LR] for row in before)
    saved = yaml.safe_load((project.path / "sweep/004/config.yaml").read_text())["training"]
    assert saved["optimizer"]["lr"] == float(rows["004"][LR]) and saved["epochs"] in (1, 2, 3)


def test_a_random_search_tries_no_point_twice(project):
    project.classifier()
    _, rows = sweep(project, f"{LR}=0.1,0.01", "--search", "random", "--trials", 5)
    assert sorted(row[LR] for row in rows) == ["0.01", "0.1"]
    assert json.loads((project.path / "sweep/sweep.json").read_text())["request"]["search"] == "random"


def test_tpe_moves_towards_low_costs_and_away_from_failures():
    def later_costs(method):
        search, points, costs = Search(read_space(["x=0.0..1.0"], True), method, 40, seed=1), [], []
        for _ in range(40):
            points.append(search.propose(points, costs))
            costs.append(abs(x - 0.2) if (x := float(points[-1]["x"])) < 0.7 else float("inf"))
        return statistics.median(costs[10:])

    assert later_costs("tpe") < 0.7 * later_costs("random")


def test_where_processes_are_not_forked_trials_are_the_same(project, monkeypatch):
    monkeypatch.setattr(workers, "FORKS", False)
    project.classifier()
    sweep(project, "--seeds", 1)
    assert_equal_to_training_alone(project, project.path / "sweep/001")


@given(
    st.lists(
        st.recursive(st.integers() | st.text(""",[]{}"'\\ a"""), st.lists, max_leaves=4).map(json.dumps),
        min_size=1,
        unique=True,
    )
)
def test_values_are_split_only_at_the_commas_between_them(values):
    assert split_values(",".join(values)) == values


@pytest.mark.parametrize(
    ("needs", "trials", "jobs", "gpus", "slots"),
    [
        (Needs(1, "auto", 1e6), 20, None, [], [Slot(1, None)] * 8),
        (Needs(1, "auto", 1e6), 2, None, [], [Slot(4, None)] * 2),
        (Needs(4, "cpu", 1e6), 20, None, ["0"], [Slot(4, None)] * 2),
        (Needs(1, "auto", 1e6), 20, None, ["0"], [Slot(2, "0")] * 4),
        (Needs(1, "cuda", 1e10), 20, None, ["3", "5"], [Slot(4, "3"), Slot(4, "5")]),
        (Needs(1, "cuda", 1e10), 20, 4, ["3", "5"], [Slot(2, "3"), Slot(2, "5")] * 2),
        (Needs(1, "cuda:1", 1e10), 20, None, ["0", "1"], [Slot(8, None)]),
    ],
)
def test_slots_on_eight_cores(needs, trials, jobs, gpus, slots):
    assert choose_slots([needs], trials, jobs, 8, gpus) == slots


def test_a_trial_gets_its_slots_threads_and_gpu_and_the_sweep_keeps_its_own(project):
    def work():
        raise Failure(f"{os.environ['CUDA_VISIBLE_DEVICES']} {torch.get_num_threads()}")

    before = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.get_num_threads()
    with workers.Workers([Slot(3, "5"), Slot(2, "7")]) as pool:
        pool.start("a", work)
        pool.start("b", work)
        assert {pool.next_ended(), pool.next_ended()} == {("a", "5 3"), ("b", "7 2")}
    assert (os.environ.get("CUDA_VISIBLE_DEVICES"), torch.get_num_threads()) == before
