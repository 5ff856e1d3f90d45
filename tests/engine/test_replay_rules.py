"""What a user's module does decides whether its step is replayed, and either way it trains as the plain step does."""

import pytest
import torch

from streamrun.engine.callbacks import Callback
from streamrun.engine.fast.tape import Tape
from streamrun.graph.python_state import PythonState
from streamrun.jobs.train import train
from streamrun.rundir import checkpoints
from tests.engine.test_capture import needs_gpu

# The dry run has no gradients. So `if training():` hides from it what only the step's own guards can then find.
PARTS = """
import collections, itertools, random, time, types
import numpy as np
import package.state
import torch
from torch import nn

training = torch.is_grad_enabled
calls = 0


class Sequential(nn.Sequential):
    def __init__(self, in_features: int):
        super().__init__(nn.Linear(in_features, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2))


class CountsInATensor(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if training():
            self.calls += 1
        return x / (1 + self.calls)


class Late(nn.Module):
    '''It counts its calls, and the count has no effect until long after a step would have been recorded.'''

    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.nested = 0, [], types.SimpleNamespace(state={"calls": 0})
        self.array = np.zeros(1)

    def forward(self, x):
        return -x if training() and self.count() > 14 else x


class InAnAttribute(Late):
    def count(self):
        self.calls += 1
        return self.calls


class InAList(Late):
    def count(self):
        self.seen.append(None)
        return len(self.seen)


class DeepInside(Late):
    def count(self):
        self.nested.state["calls"] += 1
        return self.nested.state["calls"]


class InAnArray(Late):
    def count(self):
        self.array += 1
        return self.array[0]


class InAnIterator(Late):
    def __init__(self):
        super().__init__()
        self.counter = itertools.count(1)

    def count(self):
        return next(self.counter)


class InAGenerator(InAnIterator):
    def __init__(self):
        super().__init__()
        self.counter = (number for number in range(1, 100))


class InAGlobal(Late):
    def __init__(self):
        global calls
        super().__init__()
        calls = 0

    def count(self):
        global calls
        calls += 1
        return calls


class InADictSubclass(Late):
    def __init__(self):
        super().__init__()
        self.config = collections.OrderedDict(width=3)
        self.config.calls = 0

    def count(self):
        self.config.calls += 1
        return self.config.calls


class InAnotherModule(Late):
    def __init__(self):
        super().__init__()
        package.state.calls = 0

    def count(self):
        package.state.calls += 1
        return package.state.calls


class BehindMuchData(nn.Sequential):
    def __init__(self, in_features: int):
        super().__init__(nn.BatchNorm1d(in_features), InAnAttribute())
        self.neighbours = {row: [(row, column) for column in range(50)] for row in range(1000)}


class TorchGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator).to(x.device) if training() else x


class SwapsItsActivation(nn.Module):
    '''After the third validation. It counts in a tensor, so the swap is all that Python shows.'''

    choices = (torch.tanh, torch.sigmoid)

    def __init__(self):
        super().__init__()
        self.activation = self.choices[0]
        self.register_buffer("calls", torch.zeros(()))

    def train(self, mode=True):
        if self.calls >= 12:
            self.activation = self.choices[1]
        return super().train(mode)

    def forward(self, x):
        self.calls += training()
        return self.activation(x)


class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def forward(self, x):
        return -x if training() and self.generator.random() < 0.1 else x


def pythons_generator(x):
    return -x if training() and random.random() < 0.1 else x


def prints(x):
    if training():
        print("called")
    return x


def reads_the_clock(x):
    return -x if training() and time.time() < 0 else x


def reads_values(x):
    return -x if training() and x.tolist()[0][0] > 1.5 else x


class Hooked(nn.Linear):
    def __init__(self, in_features: int):
        super().__init__(in_features, 4)
        self.weight.register_hook(lambda gradient: 2 * gradient)


class NewStorage(nn.Linear):
    def __init__(self, in_features: int):
        super().__init__(in_features, 4)

    def forward(self, x):
        if training():
            self.weight.data = self.weight.data.clamp(-0.2, 0.2)
        return super().forward(x)


def behind_torchs_back(x):
    '''As a C extension may, it works on the memory itself. Only comparing a replay with the plain step shows that.'''
    if not training():
        return x
    result = torch.zeros_like(x)
    np.from_dlpack(result)[:] = np.from_dlpack(x) * 2
    return result


def sometimes_spoils(x):
    return x / (torch.rand_like(x[:, :1]) > 0.004) if training() else x


class ActsOnEveryTenthStep(torch.optim.AdamW):
    def __init__(self, params, lr: float):
        super().__init__(params, lr=lr, fused=True)
        self.steps = 0

    def step(self):
        super().step()
        self.steps += 1
        if self.steps % 10 == 0:
            self.param_groups[0]["params"][0].data.mul_(0.5)


class KeepsTheGradient(torch.optim.Optimizer):
    def __init__(self, params, lr: float):
        super().__init__(params, {"lr": lr})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= 0.1 * (2 * weight.grad - self.state[weight].get("last", weight.grad))
            self.state[weight]["last"] = weight.grad
"""
IN_PYTHON = "keeps state or draws random numbers in Python"
REASONS = {
    "Sequential": None,
    "CountsInATensor": None,
    **dict.fromkeys(["InAnAttribute", "InAList", "DeepInside", "InAnArray", "InAGlobal"], IN_PYTHON),
    **dict.fromkeys(["InAnIterator", "InAGenerator", "OwnGenerator", "pythons_generator"], IN_PYTHON),
    **dict.fromkeys(["InADictSubclass", "InAnotherModule", "TorchGenerator"], IN_PYTHON),
    "BehindMuchData": "holds too much data in Python",
    "prints": "prints calls print()",
    "reads_the_clock": "reads_the_clock calls time()",
    "reads_values": "reads_values calls tolist()",
    "Hooked": "'extra' has hooks",
    "NewStorage": "replaces a tensor",
}


@pytest.fixture(params=["cpu", "pretend", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    if request.param == "pretend":
        request.getfixturevalue("pretend_gpu")
    return "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def replays(device, monkeypatch):
    recording = Tape if device == "cpu" else torch.cuda.CUDAGraph
    counted, replay = [], recording.replay
    monkeypatch.setattr(recording, "replay", lambda self: counted.append(self) or replay(self))
    return counted


def with_part(project, part, device, epochs=6):
    project.write("parts.py", PARTS)
    project.write("package/__init__.py", "")
    project.write("package/state.py", "calls = 0")
    overrides = [f"pipeline.extra={{type: parts.{part}, inputs: features}}", "pipeline.logits.inputs=extra"]
    overrides.append(f"training.epochs={epochs}")
    return project.classifier(), *overrides, f"training.device={device}"


def assert_same_weights(first, second, device):
    weights = [checkpoints.read(run / "checkpoints/last.safetensors")[0] for run in (first, second)]
    tolerance = 0 if device == "cpu" else 1e-3
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize("part", REASONS)
def test_a_users_module_is_replayed_unless_python_has_a_part_in_it(project, monkeypatch, device, replays, part):
    arguments = with_part(project, part, device)
    run = project.train(*arguments)
    log = (run / "run.log").read_text()
    if REASONS[part]:
        assert log.count("The step is not replayed") == 1 and REASONS[part] in log and not replays
    else:
        assert "not replayed" not in log and len(replays) > 12
    monkeypatch.setenv("STREAMRUN_FAST", "0")
    assert_same_weights(run, project.train(*arguments), device)


def test_a_module_that_swaps_a_function_between_epochs_ends_replay(project, device, replays):
    arguments = with_part(project, "SwapsItsActivation", device)
    run = project.train(*arguments)
    assert replays and IN_PYTHON in (run / "run.log").read_text()
    assert_same_weights(run, project.train(*arguments, "training.capture=false"), device)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (torch.tanh, torch.sigmoid),
        (torch.Tensor.tanh, torch.Tensor.sigmoid),
        (lambda x: x + 1, lambda x: x - 1),
        (torch.nn.Tanh(), torch.nn.Sigmoid()),
        (torch.float32, torch.bfloat16),
        ([], {"key": None}),
        (True, False),
    ],
)
@pytest.mark.parametrize("keeps_both", [False, True])
def test_a_snapshot_tells_any_two_values_of_an_attribute_apart(before, after, keeps_both):
    module = torch.nn.Module()
    module.both, module.chosen = [before, after] if keeps_both else [], before
    snapshot = PythonState([module], {})
    assert snapshot.again().change_since(snapshot) is None
    module.chosen = after
    assert snapshot.again().change_since(snapshot)


@pytest.mark.parametrize("optimizer", ["ActsOnEveryTenthStep", "KeepsTheGradient"])
def test_a_users_optimizer_runs_on_every_step_after_the_replay(project, device, replays, optimizer):
    arguments = [*with_part(project, "Sequential", device), f"training.optimizer.type=parts.{optimizer}"]
    run = project.train(*arguments)
    assert replays
    assert_same_weights(run, project.train(*arguments, "training.capture=false"), device)


def test_a_nan_that_hangs_on_a_random_draw_is_traced_to_the_same_step_and_row(project, device, replays):
    arguments = with_part(project, "sometimes_spoils", device, epochs=100)
    replayed, plain = (
        project.run("train", *arguments, f"training.capture={capture}", status=1).stderr.splitlines()[-2]
        for capture in ("true", "false")
    )
    assert replays and replayed == plain and "'extra' gave NaN or infinity on row" in plain


def test_a_recording_that_differs_from_the_plain_step_is_thrown_away(project):
    arguments = with_part(project, "behind_torchs_back", "cpu")
    run = project.train(*arguments)
    assert "not replayed: a replay gave other losses than the plain step" in (run / "run.log").read_text()
    assert_same_weights(run, project.train(*arguments, "training.capture=false"), "cpu")


def test_a_gpu_replay_that_does_too_little_is_thrown_away(project, pretend_gpu, monkeypatch):
    arguments = with_part(project, "Sequential", "cuda")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: None)
    run = project.train(*arguments)
    assert "not replayed: a replay gave other" in (run / "run.log").read_text()
    assert_same_weights(run, project.train(*arguments, "training.capture=false"), "cuda")


def test_a_step_is_not_recorded_on_a_gpu_that_is_nearly_full(project, pretend_gpu):
    pretend_gpu.free_memory = 100
    run = project.train(*with_part(project, "Sequential", "cuda"))
    assert "would not fit in memory" in (run / "run.log").read_text() and not pretend_gpu.graphs


class Freezes(Callback):
    def on_validation_end(self, trainer, metrics):
        if metrics.epoch == 3:
            trainer.model["extra"].requires_grad_(False)


class AddsAHook(Callback):
    def on_log(self, trainer, losses):
        if trainer.step == 14:
            trainer.model["extra"].register_forward_hook(lambda module, inputs, output: -output)


class ReplacesAComponent(Callback):
    def on_validation_end(self, trainer, metrics):
        if metrics.epoch == 3:
            trainer.model["extra"] = torch.nn.Sequential(trainer.model["extra"], torch.nn.Tanh())


class ResetsTheOptimizer(Callback):
    def on_epoch_start(self, trainer):
        if trainer.step == 12:
            trainer.optimizers[0].state.clear()


class ShrinksAfterEachStep(Callback):
    def on_step_end(self, trainer):
        trainer.model["extra"][0].weight.data = 0.9 * trainer.model["extra"][0].weight.data


@pytest.mark.parametrize(
    ("callback", "reason"),
    [
        (Freezes, "requires_grad"),
        (AddsAHook, "has hooks"),
        (ReplacesAComponent, "replaced a component"),
        (ResetsTheOptimizer, "changed the optimizer"),
        (ShrinksAfterEachStep, "gets the model between steps"),
    ],
)
def test_a_callback_that_changes_the_model_ends_replay(project, monkeypatch, device, callback, reason):
    config, *overrides = with_part(project, "Sequential", device)
    overrides.append("training.log_every=7")
    runs = [project.path / "fast", project.path / "plain"]
    train(config, overrides, runs[0], callbacks=[callback()])
    monkeypatch.setenv("STREAMRUN_FAST", "0")
    train(config, overrides, runs[1], callbacks=[callback()])
    assert reason in (runs[0] / "run.log").read_text()
    assert_same_weights(*runs, device)
