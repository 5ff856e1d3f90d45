"""Losses. Each gives a total and a count, and leaves out missing targets."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from streamrun.components.targets import Classes, Logits, Regression, Values, check_classes, class_rows
from streamrun.graph import MISSING, Loss, Spec

__all__ = ["MSE", "CrossEntropy"]


class CrossEntropy(nn.Module):
    """The negative log-probability of the right class, from unnormalised scores."""

    def __init__(self, logits: Spec, target: Spec) -> None:
        super().__init__()
        check_classes(logits, target)

    def forward(self, logits: Logits, target: Classes) -> Loss:
        scores, ids = class_rows(logits, target)
        left_out = ids < 0
        return Loss(cross_entropy(scores, ids.masked_fill(left_out, MISSING), reduction="sum"), (~left_out).sum())


class MSE(Regression):
    """The mean squared error. It trains on standardised values, and is reported in the target's own units."""

    def forward(self, estimate: Values, target: Values) -> Loss:
        errors, count = self.errors(estimate, target)
        return Loss(errors.square().sum(0), count)

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return (total * self.std**2).sum() / count
