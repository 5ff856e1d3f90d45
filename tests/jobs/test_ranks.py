import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from streamrun.rundir import checkpoints
from tests.jobs.stopping import write_experiment
from tests.processes import PATIENCE, Command, record, remains, until, weights
from tests.support import ROOT, read_csv, table_text

LOOPBACK = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
NO_DROPOUT = "pipeline.hidden.dropout=0"
TWO_TASKS = """\
seed: 1
data:
  first: {train: table.csv, validation: 20%}
  second: {train: table.csv, validation: 20%}
pipeline:
  features: {type: tabular, inputs: {numeric: [a, b]}}
  shared: {type: mlp, inputs: features, size: 4}
  kinds: {type: labels, inputs: kind, only: first}
  logits: {type: mlp, inputs: shared, size: kinds, only: first}
  kind_loss: {type: cross_entropy, inputs: [logits, kinds], loss_weight: learned}
  amounts: {type: numbers, inputs: amount, only: second}
  normed: {type: torch.nn.BatchNorm1d, inputs: shared, only: second}
  estimate: {type: mlp, inputs: normed, size: amounts}
  amount_loss: {type: mse, inputs: [estimate, amounts]}
training: {epochs: 2, batch_size: {first: 8, second: 8}, device: cpu, optimizer: {type: sgd, lr: 0.1}}
"""


@pytest.fixture
def config(project):
    return write_experiment(project)


def on_ranks(size, *arguments, status=0, trap=":0", before=None):
    command = Command("train", *arguments, "--devices", size, environment={"TRAP": trap}, before=before)
    return command.ends(status)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_alike(run, other):
    """Up to rounding."""
    learnt = ({key: value for key, value in weights(each).items() if key != "trap.steps"} for each in (run, other))
    torch.testing.assert_close(*learnt, atol=1e-4, rtol=1e-4)
    for name in ("metrics.csv", "steps.csv", *(f"exports/{file.name}" for file in other.glob("exports/*"))):
        for ours, theirs in zip(read_csv(run / name), read_csv(other / name), strict=True):
            for key in ours.keys() - {"seconds"}:
                assert ours[key] == theirs[key] or float(ours[key]) == pytest.approx(float(theirs[key]), 1e-4, 1e-4)


@pytest.mark.parametrize(
    ("size", "rows", "overrides"),
    [(2, 5, []), (3, 5, ["training.batch_size=4", "training.accumulate=2"]), (2, 1, []), (2, 11, [])],
)
def test_the_number_of_ranks_does_not_change_the_experiment(project, config, size, rows, overrides):
    project.write("few.csv", table_text(rows, seed=1))
    project.write("table.csv", table_text(17))  # the last batch has one row
    overrides = [*overrides, NO_DROPOUT, "data.table.validation=few.csv", "data.table.test=few.csv"]
    overrides += ["training.scoring_batch_size=2", "training.epochs=2"]
    run, alone = project.path / "run", project.train(config, *overrides)
    assert on_ranks(size, config, *overrides, "--run-dir", run).count("Finished") == 1
    assert_alike(run, alone)
    assert remains(run)["files"] == remains(alone)["files"] and record(run)["ranks"] == size
    assert [int(row["rows"]) for row in read_csv(run / "metrics.csv")] == [17, rows, 17, rows, rows]
    assert [int(row["row"]) for row in read_csv(run / "exports/predictions.test.csv")] == list(range(rows))


def save_each_ranks_weights():
    from streamrun.jobs.checkpointing import Checkpointing

    def write_weights(self, trainer):
        Path(f"rank{trainer.ranks.rank}").write_bytes(checkpoints.pack(trainer.model.state_dict(), {}))

    Checkpointing.on_train_end = write_weights


def test_each_rank_gets_one_task_alone(project, config):
    config, run = project.write("two.yaml", TWO_TASKS), project.path / "run"
    on_ranks(2, config, "--run-dir", run, before=save_each_ranks_weights)
    first, second = (checkpoints.unpack((project.path / f"rank{rank}").read_bytes())[0] for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert_alike(run, project.train(config))  # the batch norm too, which only rank 1 ran


OWN_PARTS = """
import torch

class Hooked(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * 2)
        return y

class Sparse(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 2))

    def forward(self, x):
        return x + torch.nn.functional.embedding((x[:, 0] > 0).long(), self.table, sparse=True)
"""


def test_gradient_hooks_and_sparse_gradients_with_two_losses_and_accumulation(project, config):
    project.write("parts.py", OWN_PARTS)
    config, run = project.write("two.yaml", TWO_TASKS), project.path / "run"
    overrides = ["pipeline.looked_up={type: parts.Sparse, inputs: features}", "pipeline.shared.inputs=looked_up"]
    overrides += ["pipeline.normed={type: parts.Hooked, in_features: 4, out_features: 4, inputs: shared, only: second}"]
    overrides += ["training.accumulate=2", "training.clip_norm=0.5", "training.batch_size={first: 11, second: 5}"]
    on_ranks(2, config, *overrides, "--run-dir", run)
    assert_alike(run, project.train(config, *overrides))


def test_a_signal_to_one_rank_stops_all_and_they_go_on_exactly(project, config):
    overrides = ["pipeline.normed={type: torch.nn.BatchNorm1d, inputs: trap}", "pipeline.logits.inputs=normed"]
    run, unbroken = project.path / "run", project.path / "unbroken"
    output = on_ranks(2, config, *overrides, "--run-dir", run, status=143, trap="SIGTERM:6:1")
    assert output.endswith("after step 6. To go on:\nstreamrun train --resume run --devices 2\n")
    on_ranks(2, "--resume", run)
    on_ranks(2, config, *overrides, "--run-dir", unbroken)
    assert remains(run) == remains(unbroken)


def test_a_run_goes_on_with_another_number_of_ranks(project, config):
    run = project.path / "run"
    on_ranks(1, config, NO_DROPOUT, "--run-dir", run, status=143, trap="SIGTERM:2")
    on_ranks(3, "--resume", run, status=143, trap="SIGTERM:7:0")
    on_ranks(2, "--resume", run)
    assert_alike(run, project.train(config, NO_DROPOUT))


@pytest.mark.parametrize(
    ("trap", "reason"),
    [
        ("SIGKILL:7:1", "After step 6: Another rank died, or cannot be reached."),
        ("raise:7:1", "After step 6: Rank 1: Step 7: an error in 'trap', on rows "),
        ("nan:7:1", "Step 7: 'trap' gave NaN or infinity on row "),
    ],
)
def test_what_befalls_another_rank_is_the_runs_reason(project, config, trap, reason):
    run = project.path / "run"
    assert "Traceback" not in on_ranks(2, config, "--run-dir", run, status=1, trap=trap)
    assert record(run)["status"] == "failed" and record(run)["reason"].startswith(reason)
    assert int(weights(run)["trap.steps"]) == 4


def test_a_silent_rank_counts_as_dead_after_the_timeout(project, config):
    run = project.path / "run"
    on_ranks(2, config, "training.rank_timeout=2", "--run-dir", run, status=1, trap="hang:1:1")
    assert "did not answer in time (training.rank_timeout)" in record(run)["reason"]
    with pytest.raises(ProcessLookupError):
        os.kill(int((project.path / "hanging").read_text()), 0)


def test_mistakes_are_told_once_and_leave_no_directory(project, config):
    run = project.path / "run"
    assert on_ranks(2, config, "training.epohcs=1", "--run-dir", run, status=2).count("epohcs") == 2
    triplet = "pipeline.pairs={type: triplet, inputs: [hidden, target]}"
    assert "pipeline.pairs: compares the rows of a batch" in on_ranks(2, config, triplet, "--run-dir", run, status=2)
    assert not run.exists()


def test_ranks_whose_data_differs_are_refused(project, config):
    meeting = LOOPBACK | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    project.write("stale.csv", table_text(seed=1))
    ranks = [
        Command("train", config, f"data.table.train={file}", environment=meeting | {"RANK": str(rank)})
        for rank, file in enumerate(["table.csv", "stale.csv"])
    ]
    assert all("this rank and rank 0 differ in their data" in rank.ends(2) for rank in ranks)


def test_one_of_two_torchrun_commands_is_killed_and_started_again(project, config):
    run, unbroken, launchers, port = project.path / "run", project.path / "unbroken", [], free_port()

    def torchrun(node, trap=":0"):
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={node}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--max-restarts=1"]
        command += ["-m", "streamrun", "train", config, "--run-dir", run]
        environment = os.environ | LOOPBACK | {"TRAP": trap, "PYTHONPATH": str(ROOT)}
        launchers.append(subprocess.Popen(command, env=environment))
        return launchers[-1]

    hanging = project.path / "hanging"
    try:
        first, second = torchrun(0), torchrun(1, "hang:7")
        until(lambda: hanging.exists() and hanging.read_text(), pause=0.1)
        second.kill()
        os.kill(int(hanging.read_text()), signal.SIGKILL)
        assert (torchrun(1).wait(PATIENCE), first.wait(PATIENCE)) == (0, 0)
    finally:
        for launcher in launchers:
            launcher.terminate()
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(40)
    assert "Going on after step 4." in (run / "run.log").read_text()
    on_ranks(2, config, "--run-dir", unbroken)
    assert remains(run) == remains(unbroken)
