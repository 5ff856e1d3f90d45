import copy
import json

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from streamrun.engine.distributed import Distributed
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import prepare
from streamrun.rundir import checkpoints
from tests.support import read_csv, table_text

schedulers = torch.optim.lr_scheduler


@pytest.fixture(autouse=True, params=["fast", "plain"])
def engine(request, monkeypatch):
    """Every test here also runs with `engine/fast` switched off."""
    monkeypatch.setenv("STREAMRUN_FAST", "1" if request.param == "fast" else "0")


def plain_loop(config, overrides, make_optimizer, make_schedule=None, clip=None):
    """The losses and final weights of plain PyTorch, from the same first weights and batches."""
    setup = prepare(config, overrides)
    assembly = assemble(setup, Distributed())
    features, targets = (assembly.splits["train"].stored[name].values for name in ("features", "target"))
    model = torch.nn.Sequential(*copy.deepcopy(setup.graph.nodes["logits"].instance.layers))
    optimizer = make_optimizer(model.parameters())
    schedule = make_schedule and make_schedule(optimizer)
    losses = []
    for epoch in range(setup.experiment.training.epochs):
        for rows in torch.from_numpy(assembly.trainer.sampler.epoch(epoch).positions).split(16):
            optimizer.zero_grad()
            losses.append(cross_entropy(model(features[rows]), targets[rows]))
            losses[-1].backward()
            if clip:
                clip(model.parameters())
            optimizer.step()
            if schedule:
                schedule.step()
    return [loss.item() for loss in losses], model.state_dict()


def adam(weights):
    return torch.optim.Adam(weights, lr=1e-2)


def last_weights(run):
    return checkpoints.read(run / "checkpoints/last.safetensors")[0]


RECIPES = {
    "adam": ([], adam),
    "adamw": (
        ["optimizer={type: AdamW, weight_decay: 0.3, amsgrad: true}"],
        lambda w: torch.optim.AdamW(w, 1e-2, weight_decay=0.3, amsgrad=True),
    ),
    "l2": (["optimizer.weight_decay=0.1"], lambda w: torch.optim.Adam(w, 1e-2, weight_decay=0.1)),
    "sgd": (["optimizer={type: sgd, momentum: 0.9}"], lambda w: torch.optim.SGD(w, 1e-2, momentum=0.9)),
    "rmsprop": (["optimizer.type=rmsprop"], lambda w: torch.optim.RMSprop(w, 1e-2)),
    "cosine": (["schedule=cosine"], adam, lambda o: schedulers.CosineAnnealingLR(o, 12)),
    "by epoch": (["schedule={type: StepLR, step_size: 1, gamma: 0.5}"], adam, lambda o: schedulers.StepLR(o, 4, 0.5)),
    "one cycle": (["schedule={type: OneCycleLR, max_lr: 0.1}"], adam, lambda o: schedulers.OneCycleLR(o, 0.1, 12)),
    "warm-up": (
        ["warmup=4", "schedule=linear"],
        adam,
        lambda o: schedulers.LambdaLR(o, lambda s: (s + 1) / 4 if s < 4 else 1 - (s - 4) / 8),
    ),
    "clip norm": (["clip_norm=0.05"], adam, None, lambda w: torch.nn.utils.clip_grad_norm_(w, 0.05)),
    "clip value": (["clip_value=0.01"], adam, None, lambda w: torch.nn.utils.clip_grad_value_(w, 0.01)),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_training_follows_a_plain_pytorch_loop(project, recipe):
    settings, *plain = RECIPES[recipe]
    overrides = [f"training.{setting}" for setting in (*settings, "log_every=1", "epochs=3")]
    run = project.train(config := project.classifier(), *overrides)
    losses, weights = plain_loop(config, overrides, *plain)
    assert [float(row["loss"]) for row in read_csv(run / "steps.csv")] == pytest.approx(losses, abs=2e-5)
    for name, weight in weights.items():
        torch.testing.assert_close(last_weights(run)[f"logits.layers.{name}"], weight, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "name", ["adadelta", "adafactor", "adagrad", "adamax", "asgd", "lbfgs", "nadam", "radam", "rprop", "sparse_adam"]
)
def test_every_other_torch_optimizer_lowers_the_loss(project, name):
    run = project.train(project.classifier(), f"training.optimizer.type={name}", "training.batch_size=60")
    first, second = (float(row["loss"]) for row in read_csv(run / "metrics.csv") if row["split"] == "train")
    assert second < first


def test_the_same_seed_gives_the_same_bits_and_another_does_not(project):
    config = project.classifier()
    runs = [project.train(config, "pipeline.logits.dropout=0.3", f"seed={seed}") for seed in (5, 5, 6)]
    first, again, other = ((run / "checkpoints/best.safetensors").read_bytes() for run in runs)
    assert first == again != other


def test_accumulated_batches_with_uneven_counts_give_the_gradient_of_one_batch(project):
    config = project.classifier()
    project.write(
        "table.csv", "a,b,colour,kind,amount\n1,2,r,yes,1\n3,1,g,no,\n0,5,r,no,\n2,2,g,yes,7\n4,0,r,,3\n1,1,g,,9\n"
    )
    second = [
        "y={type: numbers, inputs: amount}",
        "e={type: mlp, inputs: logits, size: y}",
        "l={type: mse, inputs: [e, y], loss_weight: 0.5}",
    ]
    common = [
        "data.table.validation=null",
        "data.table.test=null",
        "training.optimizer={type: sgd, lr: 1}",
        "training.epochs=1",
    ]
    common += ["training.shuffle=false", *(f"pipeline.{entry}" for entry in second)]
    whole = last_weights(project.train(config, *common, "training.batch_size=6"))
    parts = last_weights(project.train(config, *common, "training.batch_size=3", "training.accumulate=2"))
    torch.testing.assert_close(parts, whole, atol=1e-6, rtol=0)


def passes(run, split):
    return [
        (int(row["epoch"]), int(row["step"]), int(row["rows"]))
        for row in read_csv(run / "metrics.csv")
        if row["split"] == split
    ]


def test_a_limit_in_steps_and_validation_every_few(project):
    run = project.train(project.classifier(), "training.epochs=null", "training.steps=7", "training.validate_every=3")
    assert passes(run, "train") == [(1, 4, 60), (2, 7, 48)]
    assert passes(run, "validation") == [(1, 3, 20), (2, 6, 20), (2, 7, 20)]


def test_drop_last(project):
    assert passes(project.train(project.classifier(), "training.drop_last=true"), "train") == [(1, 3, 48), (2, 6, 48)]


@pytest.mark.parametrize(("metric", "pick"), [("loss", np.argmin), ("accuracy", np.argmax)])
def test_early_stopping_and_the_best_weights_follow_any_score(project, metric, pick):
    overrides = [
        "training.epochs=200",
        "training.optimizer.lr=0.3",
        f"training.best={metric}",
        "training.early_stopping=3",
    ]
    run = project.train(project.classifier(), *overrides)
    values = [float(row[metric]) for row in read_csv(run / "metrics.csv") if row["split"] == "validation"]
    assert len(values) == pick(values) + 4
    assert project.scores(run, "validation")[metric] == values[pick(values)]
    assert f"{metric} did not improve in 3 validations" in json.loads((run / "run.json").read_text())["reason"]


def test_a_run_stops_at_its_target(project):
    run = project.train(project.classifier(), "training.epochs=200", "training.stop_at={accuracy: 0.9}")
    *before, last = (float(row["accuracy"]) for row in read_csv(run / "metrics.csv") if row["split"] == "validation")
    assert max(before) < 0.9 <= last


def test_the_rate_falls_on_a_plateau(project):
    schedule = "training.schedule={type: ReduceLROnPlateau, patience: 0, factor: 0.5}"
    run = project.train(
        project.classifier(), schedule, "training.best=accuracy", "training.epochs=8", "training.log_every=4"
    )
    reference = schedulers.ReduceLROnPlateau(adam([torch.zeros(1)]), "max", patience=0, factor=0.5)
    expected = []
    for row in read_csv(run / "metrics.csv"):
        if row["split"] == "validation":
            expected.append(reference.optimizer.param_groups[0]["lr"])
            reference.step(float(row["accuracy"]))
    assert [float(row["lr"]) for row in read_csv(run / "steps.csv")] == expected and expected[-1] < 1e-2


def test_bf16_trains_close_to_float32(project):
    config = project.classifier()
    exact, rounded = (
        project.scores(project.train(config, f"training.precision={p}"))["loss"] for p in ("float32", "bf16")
    )
    assert exact != rounded and rounded == pytest.approx(exact, abs=0.02)


def test_batch_norm_trains_with_a_last_batch_of_one_row(project):
    config = project.classifier()
    run = project.train(
        config, "pipeline.logits.norm=batch", "training.batch_size=59", "training.scoring_batch_size=19"
    )
    assert passes(run, "train")[0] == (1, 2, 60)
    assert len(read_csv(run / "exports/predictions.test.csv")) == project.scores(run)["rows"] == 20


def test_dropout_is_off_in_scoring_and_in_a_frozen_component_while_training(project):
    config = project.classifier()
    project.write("other.csv", table_text(seed=1))
    frozen = "pipeline.base={type: mlp, inputs: features, hidden: [16], size: 4, dropout: 0.5, freeze: true}"
    still = ["data.table.validation=table.csv", "data.table.test=other.csv", "training.optimizer.lr=0"]
    run = project.train(config, frozen, "pipeline.logits.inputs=base", *still)
    losses = [float(row["loss"]) for row in read_csv(run / "metrics.csv") if row["split"] != "test"]
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-6)
    run = project.train(config, "pipeline.logits.dropout=0.5")
    assert project.scores(run) == project.scores(run)
