"""Losses against plain torch and metrics against scikit-learn, summed over batches of any size."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from torch.nn import functional

from streamrun.components import losses, metrics, regression_metrics
from streamrun.engine.metrics import MetricAccumulator
from streamrun.graph import MISSING, UNKNOWN, Padded, Scale, Spec
from streamrun.graph.protocols import Hooks
from streamrun.graph.values import rows_at
from tests.support import read_csv

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES = tuple("abcd")
LOGITS, LABELS = Spec("float", (4,), NAMES), Spec("int", (), NAMES)
seeds, sizes = st.integers(0, 10**6), st.sampled_from([1, 2, 5, 100])


def scored(component, *inputs, size=5):
    node = SimpleNamespace(name="m", hooks=Hooks(component), role="metric")
    accumulator = MetricAccumulator([node], torch.device("cpu"))
    rows = len(inputs[0].lengths if isinstance(inputs[0], Padded) else inputs[0])
    for start in range(0, rows, size):
        accumulator.add("m", component(*(rows_at(value, slice(start, start + size)) for value in inputs)))
    return accumulator.compute().values["m"]


def drawn(seed, rows=12, unknown=False):
    """Scores and ids, the first of them missing, and both without that row."""
    generator = torch.Generator().manual_seed(seed)
    logits, ids = torch.randn(rows, 4, generator=generator), torch.randint(3, (rows,), generator=generator)
    ids[0], ids[1] = MISSING, UNKNOWN if unknown else ids[1]
    return logits, ids, logits[1:], ids[1:]


@given(seeds, sizes, st.sampled_from(["macro", "micro", "weighted"]), st.booleans())
def test_precision_recall_f1_and_iou(seed, size, average, unknown):
    logits, ids, kept, truth = drawn(seed, unknown=unknown)
    oracles = {
        metrics.Precision: sk.precision_score,
        metrics.Recall: sk.recall_score,
        metrics.F1: sk.f1_score,
        metrics.IOU: sk.jaccard_score,
    }
    for kind, oracle in oracles.items():
        expected = oracle(truth, kept.argmax(1), average=average, zero_division=0)
        assert scored(kind(LOGITS, LABELS, average=average), logits, ids, size=size) == pytest.approx(expected)
    expected = sk.f1_score(truth == 1, kept.argmax(1) == 1, zero_division=0)
    assert scored(metrics.F1(LOGITS, LABELS, positive="b"), logits, ids, size=size) == pytest.approx(expected)


@given(seeds, sizes)
def test_top_k_perplexity_and_auroc(seed, size):
    logits, ids, kept, truth = drawn(seed, rows=40)
    expected = sk.top_k_accuracy_score(truth, kept, k=2, labels=range(4))
    assert scored(metrics.Accuracy(LOGITS, LABELS, top_k=2), logits, ids, size=size) == pytest.approx(expected)
    expected = math.exp(sk.log_loss(truth, kept.softmax(1), labels=range(4)))
    assert scored(metrics.Perplexity(LOGITS, LABELS), logits, ids, size=size) == pytest.approx(expected, rel=1e-5)
    expected = np.mean([sk.roc_auc_score(truth == index, kept.softmax(1)[:, index]) for index in range(3)])
    assert scored(metrics.AUROC(LOGITS, LABELS), logits, ids, size=size) == pytest.approx(expected)


@given(seeds, sizes)
def test_one_score_for_two_classes_with_ties(seed, size):
    logits, ids, _, _ = drawn(seed, rows=40)
    logits, ids, specs = logits[:, :1].round(), ids.clamp(max=1), (Spec("float", (1,)), Spec("int", (), ("no", "yes")))
    kept, truth = logits[1:, 0], ids[1:]
    assert scored(metrics.AUROC(*specs), logits, ids, size=size) == pytest.approx(sk.roc_auc_score(truth, kept))
    assert scored(metrics.Accuracy(*specs), logits, ids, size=size) == pytest.approx(sk.accuracy_score(truth, kept > 0))
    expected = functional.binary_cross_entropy_with_logits(kept, truth.float(), pos_weight=torch.tensor(3.0))
    assert scored(losses.BinaryCrossEntropy(*specs, positive_weight=3.0), logits, ids, size=size) == pytest.approx(
        expected
    )


@given(seeds, sizes, st.sampled_from(["macro", "micro", "weighted"]))
def test_several_labels_a_row_as_a_list_or_as_zeros_and_ones(seed, size, average):
    logits = drawn(seed)[0]
    listed = Padded(torch.randint(4, (12, 3), generator=torch.Generator().manual_seed(seed)), torch.arange(12) % 4)
    marks = torch.tensor([[index in row[:n] for index in range(4)] for row, n in zip(*listed, strict=True)]).float()
    for spec, target in (Spec("int", (None,), NAMES), listed), (Spec("float", (4,)), marks):
        expected = sk.f1_score(marks, logits > 0, average=average, zero_division=0)
        assert scored(metrics.F1(LOGITS, spec, average=average), logits, target, size=size) == pytest.approx(expected)
        expected = functional.binary_cross_entropy_with_logits(logits, marks)
        assert scored(losses.BinaryCrossEntropy(LOGITS, spec), logits, target, size=size) == pytest.approx(expected)


def test_predicted_ids_are_compared_by_name():
    accuracy = metrics.Accuracy(Spec("text", (), ("z", "b", "a")), LABELS)
    assert scored(accuracy, torch.tensor([2, 1, 0, 1]), torch.tensor([0, 1, 0, 2])) == 0.5


@given(seeds, sizes, st.sampled_from([None, [1.0, 0.2, 3.0, 1.0]]), st.sampled_from([0.0, 0.2]))
def test_cross_entropy_and_nll(seed, size, weights, smoothing):
    logits, ids, _, _ = drawn(seed)
    expected = functional.cross_entropy(logits, ids, weights and torch.tensor(weights), label_smoothing=smoothing)
    for kind, scores in (losses.CrossEntropy, logits), (losses.NLL, logits.log_softmax(1)):
        loss = kind(
            LOGITS, LABELS, class_weights=weights and dict(zip(NAMES, weights, strict=True)), smoothing=smoothing
        )
        assert scored(loss, scores, ids, size=size) == pytest.approx(float(expected), rel=1e-5)


@given(seeds)
def test_cross_entropy_on_steps_pixels_and_the_hardest(seed):
    logits, ids, kept, truth = drawn(seed)
    each = functional.cross_entropy(kept, truth, reduction="none")
    assert scored(losses.CrossEntropy(LOGITS, LABELS, hardest=0.25), logits, ids, size=12) == pytest.approx(
        each.topk(3).values.mean()
    )
    maps, masks = logits.view(2, 3, 2, 4).movedim(-1, 1), ids.view(2, 3, 2)
    pixels = Spec("float", (4, 3, 2)), Spec("int", (3, 2), NAMES)
    assert scored(losses.CrossEntropy(*pixels), maps, masks) == pytest.approx(functional.cross_entropy(maps, masks))
    assert scored(metrics.IOU(*pixels), maps, masks) == pytest.approx(
        sk.jaccard_score(truth, kept.argmax(1), average="macro")
    )
    steps = [Padded(value.view(2, 6, *value.shape[1:]), torch.tensor([6, 2])) for value in (logits, ids)]
    assert scored(losses.CrossEntropy(LOGITS, LABELS), *steps) == pytest.approx(each[:7].mean())


@given(seeds, sizes)
def test_numbers_are_scored_in_their_own_units(seed, size):
    estimate, target = drawn(seed)[0].split(2, dim=1)
    spec = Spec("float", (2,), scale=Scale((1000.0, 0.0), (50.0, 0.1)))
    own, truth = (
        value[1:].double() * torch.tensor(spec.scale.std) + torch.tensor(spec.scale.mean)
        for value in (estimate, target)
    )
    target = torch.cat([torch.full((1, 2), torch.nan), target[1:]])
    for component, expected in [
        (losses.MSE(spec, spec), sk.mean_squared_error(truth, own)),
        (losses.L1(spec, spec), sk.mean_absolute_error(truth, own)),
        (losses.Huber(spec, spec, delta=20.0), functional.huber_loss(own, truth, delta=20.0)),
        (regression_metrics.RMSE(spec, spec), sk.mean_squared_error(truth, own) ** 0.5),
        (regression_metrics.MAE(spec, spec), sk.mean_absolute_error(truth, own)),
        (regression_metrics.R2(spec, spec), sk.r2_score(truth, own)),
    ]:
        assert scored(component, estimate, target, size=size) == pytest.approx(float(expected), rel=1e-5)


def test_confusion_tables_and_torchmetrics_through_a_run(project):
    added = {
        "confusion": "confusion, inputs: [logits, target]",
        "area": "auroc, inputs: [logits, target]",
        "kappa": "torchmetrics.CohenKappa, inputs: [logits, target], task: multiclass",
        "average": "torchmetrics.classification.BinaryAveragePrecision, inputs: [logits, target]",
        "y": "numbers, inputs: amount",
        "e": "mlp, inputs: features, size: y",
        "relative": "torchmetrics.MeanAbsolutePercentageError, inputs: [e, y]",
    }
    overrides = [f"pipeline.{name}={{type: {entry}}}" for name, entry in added.items()]
    run = project.train(project.classifier(), *overrides, "training.epochs=1", "training.best=kappa")
    rows, scores = project.streams(run, "kind,prediction,logits,amount,e"), project.scores(run)
    column = {name: [row[name] for row in rows] for name in rows[0]}
    truth, chosen, margins = column["kind"], column["prediction"], np.diff(column["logits"])[:, 0]
    matrix = read_csv(run / "exports/confusion.matrix.test.csv")
    assert [[int(row[name]) for name in ("no", "yes")] for row in matrix] == sk.confusion_matrix(truth, chosen).tolist()
    classes = read_csv(run / "exports/confusion.classes.test.csv")
    assert [float(row["f1"]) for row in classes] == pytest.approx(sk.f1_score(truth, chosen, average=None))
    assert scores["area"] == pytest.approx(sk.roc_auc_score(truth, margins))
    assert scores["kappa"] == pytest.approx(sk.cohen_kappa_score(truth, chosen), abs=1e-6)
    assert scores["average"] == pytest.approx(sk.average_precision_score(truth, margins, pos_label="yes"))
    expected = sk.mean_absolute_percentage_error(np.array(column["amount"], float), column["e"])
    assert scores["relative"] == pytest.approx(expected, rel=1e-4)
