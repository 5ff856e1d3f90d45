"""Metrics on classes, exact over a whole split."""

from typing import Literal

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


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return (numerator / denominator).nan_to_num(0.0)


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
        self.average = average
        self.positive = None if positive is None else self.names.index(positive)

    @staticmethod
    def from_counts(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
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
        right, predicted, actual = total
        per_class = self.from_counts(right, predicted, actual)
        if self.positive is not None:
            return per_class[self.positive]
        if self.average == "micro":
            return self.from_counts(right.sum(), predicted.sum(), actual.sum())
        if self.average == "weighted":
            return _ratio((per_class * actual).sum(), actual.sum())
        if self.multi_label:
            return per_class.mean()
        return per_class[predicted + actual > 0].mean()


class Recall(Precision):
    """The share of a class's rows that are found. The parameters are those of `precision`."""

    @staticmethod
    def from_counts(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(right, actual)


class F1(Precision):
    """The harmonic mean of precision and recall. The parameters are those of `precision`."""

    @staticmethod
    def from_counts(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
        return _ratio(2 * right, predicted + actual)


class IOU(Precision):
    """Intersection over union, or the Jaccard score, as for pixels. The parameters are those of `precision`."""

    @staticmethod
    def from_counts(right: Tensor, predicted: Tensor, actual: Tensor) -> Tensor:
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
        counted = (truth != MISSING).long()
        side = self.classes + 1  # the last row and column are for unknown classes
        cells = truth.masked_fill(truth < 0, self.classes) * side + chosen
        matrix = counted.new_zeros(side * side).scatter_add_(0, cells, counted).view(side, side)
        return Score(matrix, counted.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return 1 - total.diagonal()[:-1].sum() / count

    def tables(self, total: Tensor, count: Tensor) -> dict[str, pa.Table]:
        names = list(self.names)
        if total[-1].any() or total[:, -1].any():
            names.append("(unknown)")
        matrix = total[: len(names), : len(names)]
        right = matrix.diagonal().clone()
        right[self.classes :] = 0  # an unknown class is never predicted rightly
        predicted, actual = matrix.sum(0), matrix.sum(1)
        classes = {
            "class": names,
            "precision": Precision.from_counts(right, predicted, actual).numpy(),
            "recall": Recall.from_counts(right, predicted, actual).numpy(),
            "f1": F1.from_counts(right, predicted, actual).numpy(),
            "rows": actual.long().numpy(),
        }
        return {
            "matrix": pa.table([names, *matrix.long().t().tolist()], names=["actual", *names]),
            "classes": pa.table(classes),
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

    def finish(self, scores: Tensor, truth: Tensor) -> float | None:
        if not self.multi_label:
            scores = scores.double().log_softmax(1)
        has_two_classes = self.classes == 2 and not self.multi_label
        classes = [1] if has_two_classes else range(self.classes)
        areas = []
        for index in classes:
            labels = truth[:, index] if self.multi_label else truth
            present = labels != MISSING
            is_positive = labels[present] > 0.5 if self.multi_label else labels[present] == index
            if is_positive.any() and not is_positive.all():
                class_scores = scores[present, index]
                areas.append(_area_under_roc(class_scores[is_positive], class_scores[~is_positive]))
        return sum(areas) / len(areas) if areas else None


def _area_under_roc(positives: Tensor, negatives: Tensor) -> float:
    """The chance that a positive item scores above a negative one, with ties as a half."""
    negatives = negatives.sort().values
    below = torch.searchsorted(negatives, positives, side="left").sum()
    below_or_tied = torch.searchsorted(negatives, positives, side="right").sum()
    return int(below + below_or_tied) / (2 * len(negatives) * len(positives))


class Perplexity(nn.Module):
    """The exponential of the items' mean cross-entropy."""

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
