"""Metrics, exact over a whole split."""

from torch import Tensor, nn

from streamrun.components.targets import Classes, Logits, Regression, Values, check_classes, class_rows
from streamrun.graph import MISSING, Score, Spec

__all__ = ["RMSE", "Accuracy"]


class Accuracy(nn.Module):
    """The share of labels that get the highest score."""

    higher_is_better = True

    def __init__(self, logits: Spec, target: Spec) -> None:
        super().__init__()
        check_classes(logits, target)

    def forward(self, logits: Logits, target: Classes) -> Score:
        scores, ids = class_rows(logits, target)
        return Score((scores.argmax(1) == ids).sum(), (ids != MISSING).sum())


class RMSE(Regression):
    """The root of the mean squared error, in the target's own units."""

    higher_is_better = False

    def forward(self, estimate: Values, target: Values) -> Score:
        errors, count = self.errors(estimate, target)
        return Score(errors.detach().square().sum(0), count)

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return ((total * self.std**2).sum() / count).sqrt()
