"""Metrics on numbers, in the target's own units."""

import torch
from torch import Tensor

from streamrun.components.targets import Regression, Values
from streamrun.graph import Score

__all__ = ["MAE", "R2", "RMSE"]


class RMSE(Regression):
    """The root of the mean squared error, in the target's own units."""

    def forward(self, estimate: Values, target: Values) -> Score:
        errors, present = self.errors(estimate, target)
        return Score(errors.square().sum(0), present.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return ((total * self.std**2).sum() / count).sqrt()


class MAE(Regression):
    """The mean absolute error, in the target's own units."""

    def forward(self, estimate: Values, target: Values) -> Score:
        errors, present = self.errors(estimate, target)
        return Score(errors.abs().sum(0), present.sum())

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        return (total * self.std).sum() / count


class R2(Regression):
    """The share of the target's variance that is explained. With several columns, the mean of theirs."""

    higher_is_better = True

    def forward(self, estimate: Values, target: Values) -> Score:
        errors, present = self.errors(estimate, target)
        targets = self.targets(target).nan_to_num(0.0).double()
        return Score(torch.stack([errors.double().square(), targets, targets.square()]).sum(1), present.sum(0))

    def finish(self, total: Tensor, count: Tensor) -> Tensor:
        squared_error, sums, squares = total
        variation = squares - sums**2 / count
        constant = variation <= 1e-12 * squares
        per_column = torch.where(constant, (squared_error == 0).double(), 1 - squared_error / variation)
        return per_column[count > 0].mean()
