"""The model is an `nn.Module` and the step is torch's own, so torch's tools and users' idioms work on them."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import streamrun
from streamrun.engine.callbacks import Callback
from streamrun.jobs.train import train
from streamrun.rundir import checkpoints
from tests.support import ROOT

PARTS = """
import torch
from torch import nn


class MaxNorm(nn.Linear):
    def __init__(self):
        super().__init__(64, 10, bias=False)

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=100.0)
        return super().forward(x)


class OwnMethods(nn.Linear):
    def __init__(self, in_features: int):
        super().__init__(in_features, 4)

    def initialise(self, gain):
        raise AssertionError("not a hook")

    def describe(self):
        raise AssertionError("not a hook")


class Initialised(nn.Linear):
    def __init__(self, in_features: int):
        super().__init__(in_features, 4)

    def initialise(self):
        self.bias.fill_(7)


def metric(logits, target):
    return (logits.argmax(1) == target).float().mean()


def agrees(prediction, target):
    return (prediction == target).float().mean()
"""
DIGITS = """
seed: 1
data: {digits: {train: "builtin:digits", validation: 10%, test: 20%}}
pipeline:
  pixels: {type: image, inputs: image, max_value: 16}
  flat: {type: flatten, inputs: pixels}
  target: {type: labels, inputs: digit}
  logits: {type: parts.MaxNorm, inputs: flat}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
training: {epochs: 5, batch_size: 32, device: cpu, optimizer: {type: adam, lr: 1e-2}}
"""


@pytest.fixture
def config(project):
    project.write("parts.py", PARTS)
    return project.classifier()


def inserted(component):
    return [f"pipeline.extra={{{component}, inputs: features}}", "pipeline.logits.inputs=extra"]


def test_a_module_that_replaces_its_weights_storage_trains(project, config):
    run = streamrun.train(project.write("digits.yaml", DIGITS))
    assert run.metrics["test"]["accuracy"] > 0.9


def test_a_method_is_a_hook_only_if_it_takes_the_hooks_arguments(config):
    assert streamrun.train(config, inserted("type: parts.OwnMethods")).status == "finished"
    run = streamrun.train(config, inserted("type: parts.Initialised, freeze: true"))
    assert run.model["extra"].bias.tolist() == [7] * 4


def test_the_model_has_the_checkpoints_keys_and_computes_the_exported_streams(config):
    run = streamrun.train(config)
    weights, _ = checkpoints.read(run.path / "checkpoints/best.safetensors")
    assert isinstance(run.model, nn.Module) and not run.model.training
    torch.testing.assert_close(run.model.state_dict(), weights, atol=0, rtol=0)
    table = run.streams(names=["features", "logits"], split="test")
    features = run.streams(names="features", split="test")["features"].to_pylist()
    streams = run.model({"features": torch.tensor(features)})
    assert streams.keys() == {"features", "logits", "prediction"}
    torch.testing.assert_close(streams["logits"], torch.tensor(table["logits"].to_pylist()))
    with pytest.raises(KeyError, match="Did you mean 'logits'"):
        run.model["logit"]


def test_the_model_names_what_is_wrong_with_a_call(config):
    model, x = streamrun.train(config).model, torch.ones(2, 5)
    for arguments, error, message in [
        ([{"feature": x}], KeyError, "Did you mean 'features'"),
        ([{"features": x}, ["logit"]], KeyError, "Did you mean 'logits'"),
        ([{"features": x}, ["loss"]], KeyError, "need 'target'"),
        ([{"features": x}, "logits"], TypeError, "a list of names"),
        ([x], TypeError, "a dict of streams"),
    ]:
        with pytest.raises(error, match=message):
            model(*arguments)
    with pytest.raises(KeyError, match="Did you mean 'logits'"):
        model["logit"] = nn.Identity()


def test_hooks_and_replaced_modules_reach_a_runs_streams(config):
    run = streamrun.train(config)
    before = np.array(run.streams(names="logits")["logits"].to_pylist())
    hook = run.model["logits"].layers[-1].register_forward_hook(lambda module, inputs, output: output + 1)
    np.testing.assert_allclose(run.streams(names="logits")["logits"].to_pylist(), before + 1, atol=1e-6)
    hook.remove()
    run.model["logits"] = nn.Sequential(run.model["logits"], nn.Tanh())
    np.testing.assert_allclose(run.streams(names="logits")["logits"].to_pylist(), np.tanh(before), atol=1e-6)


def test_a_copy_of_the_model_runs_its_own_weights(config):
    model = streamrun.train(config, ["pipeline.logits.norm=batch"]).model
    twin, inputs = copy.deepcopy(model), {"features": torch.ones(3, 5)}
    before = model(inputs, ["logits"])["logits"]
    for weight in twin.parameters():
        nn.init.zeros_(weight)
    assert not twin(inputs, ["logits"])["logits"].any() and model(inputs, ["logits"])["logits"].equal(before)


@pytest.mark.parametrize("name", ["train", "half", "training", "forward"])
def test_a_component_may_be_named_like_an_attribute_of_a_module(config, name):
    overrides = [f"pipeline.{name}={{type: mlp, inputs: features, size: 3}}", f"pipeline.logits.inputs={name}"]
    run = streamrun.train(config, overrides)
    assert f"{name}.layers.0.weight" in run.model.state_dict() and len(run.streams(names=name)) == 20


def test_torch_export_takes_the_digits_model_for_any_number_of_rows(project):
    model = streamrun.train(ROOT / "configs/digits.yaml", {"training.epochs": 1, "training.device": "cpu"}).model
    shapes = {"inputs": {"pixels": {0: torch.export.Dim("rows")}}}
    exported = torch.export.export(model, ({"pixels": torch.rand(4, 1, 8, 8)},), dynamic_shapes=shapes).module()
    for rows in (2, 300):
        inputs = {"pixels": torch.rand(rows, 1, 8, 8)}
        torch.testing.assert_close(exported(inputs)["logits"], model(inputs)["logits"], atol=1e-4, rtol=1e-4)


class CountsHooks(Callback):
    def on_train_start(self, trainer):
        self.calls = dict.fromkeys(["forward", "backward", "accumulated", "optimizer"], 0)
        layer = trainer.model["logits"].layers[-1]
        layer.register_forward_hook(lambda *_: self.count("forward", layer.training))
        layer.register_full_backward_hook(lambda *_: self.count("backward"))
        layer.weight.register_post_accumulate_grad_hook(lambda _: self.count("accumulated"))
        trainer.optimizers[0].register_step_post_hook(lambda *_: self.count("optimizer", layer.weight.grad.any()))

    def count(self, name, if_true=True):
        self.calls[name] += bool(if_true)


def test_torchs_hooks_fire_on_every_step(project, config):
    train(config, ["training.epochs=5"], project.path / "run", callbacks=[counter := CountsHooks()])
    assert counter.calls == dict.fromkeys(counter.calls, 20)


class Average(Callback):
    def on_train_start(self, trainer):
        self.average = AveragedModel(trainer.model, multi_avg_fn=get_ema_multi_avg_fn(0.9))

    def on_step_end(self, trainer):
        self.average.update_parameters(trainer.model)


def test_an_average_of_the_weights_is_a_short_callback(project, config):
    overrides = ["training.checkpoint_every=1", "training.keep=all"]
    train(config, overrides, project.path / "run", callbacks=[callback := Average()])
    first, *later = (checkpoints.read(project.path / f"run/checkpoints/step-{n}.safetensors")[0] for n in range(1, 9))
    expected = first
    for weights in later:
        expected = {name: 0.9 * expected[name] + 0.1 * weights[name] for name in weights}
    torch.testing.assert_close(callback.average.module.state_dict(), expected)
    features = torch.ones(1, 5)
    hidden = (features @ expected["logits.layers.0.weight"].T + expected["logits.layers.0.bias"]).relu()
    logits = hidden @ expected["logits.layers.2.weight"].T + expected["logits.layers.2.bias"]
    torch.testing.assert_close(callback.average({"features": features})["logits"], logits)


class Stops(Callback):
    def on_step_end(self, trainer):
        if trainer.step == 3:
            trainer.stop("enough")


def test_a_stop_between_validations_keeps_the_weights_of_that_step(project, config):
    outcome = train(config, (), project.path / "run", callbacks=[Stops()])
    assert (outcome.reason, outcome.best["step"]) == ("enough", 3)
    assert outcome.scores["test"] == streamrun.train(config, ["training.steps=3"]).metrics["test"]


class NotesEvents(Callback):
    only_watches = True

    def __init__(self):
        self.events = []

    def handlers(self):
        names = [name for name in vars(Callback) if name.startswith("on_") and name != "on_message"]
        return {name: lambda *_, name=name: self.events.append(name.removeprefix("on_")) for name in names}


def test_events_come_in_their_documented_order(project, config):
    overrides = ["training.epochs=1", "training.batch_size=30"]
    train(config, overrides, project.path / "run", callbacks=[notes := NotesEvents()])
    first_step = "step_start step_end save_point"
    last_step = "step_start step_end log metrics validation_start metrics validation_end save_point"
    assert notes.events == f"train_start epoch_start {first_step} {last_step} train_end metrics run_end".split()


def test_training_leaves_the_callers_random_numbers_alone(config):
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5)

    seed()
    expected = draws()
    seed()
    streamrun.train(config, ["pipeline.logits.dropout=0.5"]).streams(names="logits")
    assert draws() == expected


def test_a_run_predicts_without_the_code_of_its_optimizer_or_its_metric(project, config):
    project.write("training_only.py", "from torch.optim import Adam as Own\nfrom parts import metric, agrees\n")
    metric = "pipeline.accuracy={type: training_only.metric, inputs: [logits, target]}"
    on_ids = "pipeline.agreement={type: training_only.agrees, inputs: [prediction, target]}"
    run = project.train(config, "training.optimizer.type=training_only.Own", metric, on_ids)
    exported = run / "exports/predictions.test.csv"
    before = exported.read_bytes()
    exported.unlink()
    for folder in (project.path, run):
        (folder / "training_only.py").write_text("import a_library_that_is_missing")
    project.run("export-streams", run)
    assert exported.read_bytes() == before and len(project.streams(run, "logits")) == 20
    assert "a_library_that_is_missing" in project.refused("test", run)


def test_a_pruned_run_keeps_the_units_that_a_prediction_learns_from_its_loss(project, config):
    estimate = ["y={type: numbers, inputs: amount}", "e={type: mlp, inputs: features, size: 1}"]
    overrides = [f"pipeline.{entry}" for entry in (*estimate, "l={type: mse, inputs: [e, y]}")]
    run = project.train(config, *overrides, "pipeline.logits.size=2")
    assert all(200 < row["e"][0] < 1800 for row in project.streams(run, "e"))
    assert {row["prediction"] for row in project.streams(run, "prediction")} == {"yes", "no"}


def test_a_prediction_is_refused_without_the_loss_that_gives_it_its_units(project, config):
    project.write("own_loss.py", "def squared(estimate, target):\n    return (estimate - target).square().mean()")
    estimate = ["y={type: numbers, inputs: amount}", "e={type: mlp, inputs: features, size: 1}"]
    run = project.train(
        config, *(f"pipeline.{each}" for each in (*estimate, "l={type: own_loss.squared, inputs: [e, y]}"))
    )
    for folder in (project.path, run):
        (folder / "own_loss.py").write_text("import a_library_that_is_missing")
    assert "a_library_that_is_missing" in project.refused("export-streams", run, "--streams", "e")
    assert len(project.streams(run, "logits")) == 20


def test_an_override_of_a_component_that_an_export_does_not_need_is_still_refused(project, config):
    assert "has no effect" in project.refused("export-streams", project.train(config), "pipeline.loss.loss_weight=3")
