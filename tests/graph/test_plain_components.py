"""Components and wirings that plain PyTorch would run, and that could give a wrong number without a word."""

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from streamrun.engine.optim import make_optimizer
from streamrun.jobs.build import prepare
from tests.support import read_csv, table_text

PARTS = """
import numpy as np
import torch
from torch import nn


def double(x):
    x *= 2
    return x


def share_right(logits, target):
    return (logits.argmax(1) == target).float().mean()


def within_100(target, estimate):
    return ((estimate - target).abs() < 100).float().mean()


def first(x):
    return x[:, 0]


def always_drops(x):
    return nn.functional.dropout(x, 0.5)


def worst(logits, target):
    return logits.detach().max()


def samples(x):
    return x + torch.randn_like(x)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean()
        return x - self.mean


class Projection(nn.Module):
    def __init__(self, in_features, shape=(4,)):
        super().__init__()
        self.matrix = torch.tensor(np.random.randn(*(in_features,) + shape)).float()

    def forward(self, x):
        return x @ self.matrix
"""

REGRESSION = [
    "pipeline.target={type: numbers, inputs: amount}",
    "pipeline.loss.type=mse",
    "pipeline.accuracy=null",
    "pipeline.prediction=null",
    "pipeline.predictions=null",
]


@pytest.fixture
def config(project):
    project.write("parts.py", PARTS)
    return project.classifier()


def added(**entries):
    return [f"pipeline.{name}={{type: {entry}}}" for name, entry in entries.items()]


def columns(project, run, names):
    rows = project.streams(run, names)
    return [np.array([row[name] for row in rows]).squeeze() for name in names.split(",")]


def test_work_in_place_reaches_no_other_reader(project, config):
    plain = project.train(config)
    extra = added(twice="parts.double, inputs: features", cut="torch.nn.ReLU, inputs: logits, inplace: true")
    run = project.train(config, *extra)
    features, twice, logits, cut = columns(project, run, "features,twice,logits,cut")
    assert np.allclose(twice, 2 * features) and (cut == logits.clip(0)).all()
    assert (logits == columns(project, plain, "logits")[0]).all()


def test_a_number_without_a_gradient_is_a_metric_and_does_not_pick_the_best_weights(project, config):
    extra = added(own="parts.share_right, inputs: [logits, target]")
    assert prepare(config, extra).graph.nodes["own"].role == "metric"
    scores = project.scores(project.train(config, *extra))
    assert scores["own"] == pytest.approx(scores["accuracy"])


@pytest.mark.parametrize("size", ["target", 1])
def test_plain_losses_and_metrics_and_reshaped_estimates_are_in_the_targets_units(project, config, size):
    extra = added(
        near="parts.within_100, inputs: [target, logits]",
        flat="flatten, inputs: logits",
        both="concat, inputs: [features, logits]",
    )
    own = [*REGRESSION[:1], "pipeline.loss.type=torch.nn.MSELoss", *REGRESSION[2:], f"pipeline.logits.size={size}"]
    run = project.train(config, *own, *extra)
    amount, estimate, flat, both, features = columns(project, run, "amount,logits,flat,both,features")
    errors, scores = estimate - amount.astype(float), project.scores(run)
    assert scores["loss"] == pytest.approx((errors**2).mean(), rel=1e-4)
    assert scores["near"] == pytest.approx((abs(errors) < 100).mean()) and scores["near"] > 0
    assert (flat == estimate).all() and (both == np.column_stack([features, estimate])).all()


def test_a_plain_mean_refuses_missing_targets(project, config):
    project.write("table.csv", table_text() + "0.1,0.2,red,,1\n")
    assert "'target' lacks 1 of its values" in project.refused(
        "validate", config, "pipeline.loss.type=torch.nn.CrossEntropyLoss"
    )


def test_a_sigmoid_is_read_as_a_probability(project, config):
    extra = added(
        chance="torch.nn.Sigmoid, inputs: logits",
        from_chance="accuracy, inputs: [chance, target]",
        area="auroc, inputs: [chance, target]",
        again="decode, inputs: chance",
    )
    run = project.train(config, "pipeline.logits.size=1", "pipeline.loss.type=binary_cross_entropy", *extra)
    kind, chance, prediction, again = columns(project, run, "kind,chance,prediction,again")
    assert (prediction == np.where(chance > 0.5, "yes", "no")).all() and (again == prediction).all()
    scores = project.scores(run)
    assert set(prediction) == {"yes", "no"}
    assert scores["from_chance"] == scores["accuracy"] == (prediction == kind).mean()
    assert scores["area"] == pytest.approx(roc_auc_score(kind == "yes", chance))


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([*added(p="activation, inputs: logits, function: softmax"), "pipeline.loss.inputs=[p, target]"], "again"),
        (added(p="torch.nn.Sigmoid, inputs: logits", own="torch.nn.CrossEntropyLoss, inputs: [p, target]"), "again"),
        ([*REGRESSION, *added(p="torch.nn.ReLU, inputs: logits"), "pipeline.loss.inputs=[p, target]"], "never fall"),
        (added(own="parts.worst, inputs: [logits, target]"), "is no mean"),
        (added(own="torchmetrics.Accuracy, task: multilabel, inputs: [logits, target]"), "refuses these inputs"),
        (["pipeline.loss.type=nll"], "needs log-probabilities"),
        ([*REGRESSION, *added(fit="r2, inputs: [target, logits]")], "Write [logits, target]"),
        (added(exact="precision, inputs: [target, prediction]"), "takes the prediction first"),
        (added(noisy="parts.always_drops, inputs: features"), "applies dropout when scoring"),
        (
            [*REGRESSION, *added(one="parts.first, inputs: logits", own="torch.nn.MSELoss, inputs: [one, target]")],
            "broadcasts each row",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_what_would_run_and_be_wrong_is_refused(project, config, overrides, said):
    assert said in project.refused("validate", config, *overrides)


def test_a_reopened_run_builds_the_same_component(project, config):
    np.random.seed(1)
    run = project.train(config, *added(mixed="parts.Projection, inputs: features"), "pipeline.logits.inputs=mixed")
    np.random.seed(2)
    assert project.scores(run)["loss"] == float(read_csv(run / "metrics.csv")[-1]["loss"])


def test_a_model_that_samples_gets_the_same_score_each_time(project, config):
    run = project.train(config, *added(noisy="parts.samples, inputs: features"), "pipeline.logits.inputs=noisy")
    assert project.scores(run)["loss"] == float(read_csv(run / "metrics.csv")[-1]["loss"])


def test_a_replaced_buffer_stops_capture_since_a_replay_would_not_replace_it(config):
    graph = prepare(config, added(m="parts.Running, inputs: features")).graph
    assert "replaces a tensor" in graph.nodes["m"].capture_blocker


def test_momentum_for_weights_that_get_their_first_gradient_late(config):
    choice = prepare(config, ["training.optimizer={type: sgd, lr: 0.1, momentum: 0.9}"]).optimizer
    ours, theirs = ([torch.ones(2, requires_grad=True) for _ in range(2)] for _ in range(2))
    optimizer, plain = (
        make_optimizer(choice, [{"params": ours}], torch.device("cpu")),
        torch.optim.SGD(theirs, 0.1, 0.9),
    )
    for gradients in ([torch.ones(2), None], [torch.ones(2), torch.ones(2)], [None, torch.ones(2)]):
        ours[0].grad, ours[1].grad = gradients
        optimizer.step()
        theirs[0].grad, theirs[1].grad = gradients
        plain.step()
    torch.testing.assert_close(ours, theirs)
