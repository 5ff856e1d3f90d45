"""A step that a CPU replays gives the bits of one that it runs."""

import pytest
import torch

from streamrun.engine.fast import tape
from streamrun.engine.fast.eligibility import NotReplayable
from streamrun.engine.fast.tape import TapeRecorder
from streamrun.rundir import checkpoints
from tests.engine.test_capture import RECIPES
from tests.support import read_csv, table_text

MORE_RECIPES = {
    "wide dropout": ["pipeline.logits={hidden: [512, 512], dropout: 0.3, activation: gelu, norm: layer}"],
    "another optimizer": ["training.optimizer.type=rmsprop", "training.clip_value=0.01"],
    "moving momentum": ["training.schedule={type: OneCycleLR, max_lr: 0.1}"],
    "bf16": ["training.precision=bf16"],
}


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], tape.Tape.replay
    monkeypatch.setattr(tape.Tape, "replay", lambda self: counted.append(self) or replay(self))
    return counted


@pytest.mark.parametrize("recipe", [name for name in RECIPES | MORE_RECIPES if name != "sequences"])
def test_training_ends_with_the_same_bits(project, replays, recipe):
    config, overrides = (
        project.classifier(),
        ["training.log_every=1", "training.epochs=6", *(RECIPES | MORE_RECIPES)[recipe]],
    )
    eager = project.train(config, *overrides, "training.capture=false")
    assert not replays
    replayed = project.train(config, *overrides)
    assert len(replays) > 2 and "not replayed" not in (replayed / "run.log").read_text()
    weights = (checkpoints.read(run / "checkpoints/last.safetensors")[0] for run in (eager, replayed))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    for log, column in ("steps.csv", "loss"), ("metrics.csv", "loss"), ("metrics.csv", "accuracy"):
        theirs, ours = ([row[column] for row in read_csv(run / log)] for run in (eager, replayed))
        assert ours == theirs


def test_a_replay_that_overflows_is_traced_to_its_row(project, replays):
    config = project.classifier()
    project.write("table.csv", table_text() + "3e38,1,red,yes,1\n" + table_text(11).partition("\n")[2])
    overrides = ["pipeline.features.standardize=false", "training.shuffle=false", "training.optimizer.lr=1"]
    message = project.run("train", config, *overrides, "data.table={validation: null, test: null}", status=1).stderr
    assert replays and "Step 7: 'logits' gave NaN or infinity on row 100 " in message


def test_a_replay_that_fails_is_run_again_for_its_traceback(project, replays):
    config = project.classifier()
    project.write("parts.py", "def looked_up(x):\n    return x + x.index_select(1, (x[:1, 0] > 100) * 99)")
    project.write("table.csv", table_text(96) + "1000,1,red,yes,1\n" + table_text(15).partition("\n")[2])
    overrides = ["pipeline.features.standardize=false", "training.shuffle=false", "pipeline.logits.inputs=extra"]
    overrides += [
        "pipeline.extra={type: parts.looked_up, inputs: features}",
        "data.table={validation: null, test: null}",
    ]
    message = project.run("train", config, *overrides, status=1).stderr
    assert replays and "Step 7: an error in 'extra'" in message and "in looked_up" in message


def reshaped_in_place(x):
    doubled = x * 2
    before = doubled + torch.arange(3)
    return before, doubled.t_() + torch.arange(2)


def accumulated(x):
    return (torch.zeros(3).add_(x[0]).add_(x[1]),)


def drawn(x):
    return x + torch.rand(2, 3), torch.empty(3).normal_(), x[x.argmax(0)], *x.sort().values.unbind()


@pytest.mark.parametrize("function", [reshaped_in_place, accumulated, drawn])
def test_a_replay_follows_its_inputs(function):
    x = torch.zeros(2, 3)
    replay, found = TapeRecorder().record(lambda: function(x))
    for seed in range(3):
        x.normal_()
        torch.manual_seed(seed)
        replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(found, function(x), atol=0, rtol=0)


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: torch.from_numpy(x.numpy() + 1)]
)
def test_what_passes_through_python_is_not_recorded(function):
    with pytest.raises(NotReplayable, match="through Python"):
        TapeRecorder().record(lambda: function(torch.ones(3)))
