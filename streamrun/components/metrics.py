"""Metrics on classes, exact over a whole split."""

from typing import Any, Literal

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from streamrun.components.targets import (
    Classes,
    Classification,
    Logits,
    Prediction,
    Truth,
    check_classes,
    class_rows,
)
from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Count, Gathered, Mistake, Score, Spec

__all__ = ["AUROC", "F1", "IOU", "Accuracy", "Confusion", "Perplexity", "Precision", "Recall"]

MAX_CONFUSION_CLASSES = 2000


class Accuracy(Classification):
    """The share of labels that get the highest score. With several labels a row, the share of right yes-or-no answers.

    top_k: Counts a label right if it is among so many highest scores.
    """

    def __init__(self, prediction: Spec, target: Spec, *, top_k: Count = 1) -> None:
        super().__init__(prediction, target)
        self.top_k = min(top_k, self.classes)
        if top_k > 1:
            self.need_scores()
            self.need_one_label()

    def forward(self, prediction: Prediction, target: Truth) -> Score:
        if self.top_k > 1:
            scores, truth = self.scores(prediction, target)
            right = scores.topk(self.top_k, 1).indices == truth[:, None]
        else:
            chosen, truth = self.choices(prediction, target)
            right = chosen == truth
        return Score(right.sum(), (truth != MISSING).sum())


def _ratio(above: Tensor, below: Tensor) -> Tensor:
    return (above / below).nan_to_num(0.0)


class Precision(Classification):
    """The share of a class's predictions that are right, as scikit-learn defines it.

    average: `macro` is the mean over the classes that occur or are predicted, `weighted` weighs each by its rows, and
      `micro` pools them.
    positive: Scores this class alone.
    """

    def __init__(
        self,
        prediction: Spec,
        target: Spec,
        *,
        average: Literal["macro", "micro", "weighted"] = "macro",
        positive: str | None = None,
    ) -> None:
        super().__init__(prediction, target)
        if positive is not None and positive not in self.names:
            raise Mistake(f"'positive' names '{positive}', which is not a class.{suggest(positive, self.names)}")
        self.average, self.positive = average, None if positive is None else self.names.index(positive)

    @staticmethod
    def of(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(right, predicted)

    def forward(self, prediction: Prediction, target: Truth) -> Score:
        """For each class, and one more for unknown ones: how often it is right, predicted and actual."""
        chosen, truth = self.choices(prediction, target)
        counted = truth != MISSING
        if self.multi_label:
            marks = torch.stack([chosen & (truth > 0.5), chosen & counted, truth > 0.5])
            return Score(marks.sum(1), counted.any(1).sum())
        actual = truth.masked_fill(truth < 0, self.classes)
        marks = torch.stack([chosen == truth, counted, counted]).long()
        sums = marks.new_zeros(3, self.classes + 1).scatter_add_(1, torch.stack([actual, chosen, actual]), marks)
        return Score(sums, counted.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        each, actual = self.of(*total), total[2]
        if self.positive is not None:
            return each[self.positive]
        if self.average == "macro":
            return (each if self.multi_label else each[total.sum(0) > 0]).mean()
        return self.of(*total.sum(1)) if self.average == "micro" else _ratio((each * actual).sum(), actual.sum())


class Recall(Precision):
    """The share of a class's rows that are found. The parameters are those of `precision`."""

    @staticmethod
    def of(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(right, actual)


class F1(Precision):
    """The harmonic mean of precision and recall. The parameters are those of `precision`."""

    @staticmethod
    def of(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(2 * right, predicted + actual)


class IOU(Precision):
    """Intersection over union, or the Jaccard score, as for pixels. The parameters are those of `precision`."""

    @staticmethod
    def of(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(right, predicted + actual - right)


class Confusion(Classification):
    """Writes the confusion matrix and each class's scores as CSV, after training. Its own number is the error rate."""

    higher_is_better = False

    def __init__(self, prediction: Spec, target: Spec) -> None:
        super().__init__(prediction, target)
        self.need_one_label()
        if self.classes > MAX_CONFUSION_CLASSES:
            raise Mistake(f"takes at most {MAX_CONFUSION_CLASSES:,} classes, and there are {self.classes:,}.")

    def forward(self, prediction: Prediction, target: Truth) -> Score:
        chosen, truth = self.choices(prediction, target)
        counted, side = (truth != MISSING).long(), self.classes + 1
        cells = truth.masked_fill(truth < 0, self.classes) * side + chosen
        return Score(counted.new_zeros(side * side).scatter_add_(0, cells, counted).view(side, side), counted.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return 1 - total.diagonal()[:-1].sum() / count

    def tables(self, total: Tensor, count: Tensor) -> dict[str, pa.Table]:
        names = [*self.names, *["(unknown)"] * bool(total[-1].sum() + total[:, -1].sum())]
        total = total[: len(names), : len(names)]
        sums = total.diagonal() * (torch.arange(len(names)) < self.classes), total.sum(0), total.sum(1)
        each = {kind.__name__.lower(): kind.of(*sums).numpy() for kind in (Precision, Recall, F1)}
        return {
            "matrix": pa.table([names, *total.long().t().tolist()], names=["actual", *names]),
            "classes": pa.table({"class": names, **each, "rows": sums[2].long().numpy()}),
        }


class AUROC(Classification):
    """The area under the ROC curve: of the second of two classes, or the mean of each class against the rest.

    Classes that are never, or always, the right one are left out. It is not computed during training.
    """

    def __init__(self, prediction: Spec, target: Spec) -> None:
        super().__init__(prediction, target)
        self.need_scores()

    def forward(self, prediction: Prediction, target: Truth) -> Gathered:
        return Gathered(self.scores(prediction, target))

    def finish(self, scores: Tensor, truth: Tensor) -> Any:
        if not self.multi_label:
            scores = scores.double().log_softmax(1)
        areas = []
        for index in [1] if self.classes == 2 and not self.multi_label else range(self.classes):
            own = truth[:, index] if self.multi_label else truth
            column, right = scores[own != MISSING, index], own[own != MISSING]
            right = right > 0.5 if self.multi_label else right == index
            if right.any() and not right.all():
                # The chance that a right item scores above a wrong one, with ties as a half.
                wrong = column[~right].sort().values
                below = sum(torch.searchsorted(wrong, column[right], side=side).sum() for side in ("left", "right"))
                areas.append(int(below) / (2 * len(wrong) * int(right.sum())))
        return sum(areas) / len(areas) if areas else None


class Perplexity(nn.Module):
    """e to the mean cross-entropy of the items."""

    higher_is_better = False

    def __init__(self, logits: Spec, target: Spec) -> None:
        super().__init__()
        check_classes(logits, target)
        logits.require_scores()

    def forward(self, logits: Logits, target: Classes) -> Score:
        scores, ids = class_rows(logits, target)
        total = cross_entropy(scores.detach().float(), ids.clamp(min=UNKNOWN), ignore_index=UNKNOWN, reduction="sum")
        return Score(total, (ids >= 0).sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return (total / count).exp()
