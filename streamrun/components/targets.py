"""What losses and metrics share: a prediction checked against its target, and both laid out as rows."""

from typing import Annotated

import torch
from torch import Tensor, nn

from streamrun.graph import MISSING, Mistake, Padded, Port, Spec

Logits = Annotated[Tensor | Padded, Port("float", "time? classes")]
Classes = Annotated[Tensor | Padded, Port("int", "time?")]
Values = Annotated[Tensor | Padded, Port("float", "time? ...")]


def check_classes(logits: Spec, target: Spec) -> None:
    if target.vocabulary is None:
        return
    if logits.width != target.size:
        raise Mistake(f"gets {logits.width} scores for {target.size} classes. Give the model 'size: <the target>'.")
    if logits.vocabulary not in (None, target.vocabulary):
        raise Mistake("gets scores for other classes than the target's. Take the model's 'size' from this target.")


def class_rows(logits: Tensor | Padded, target: Tensor | Padded) -> tuple[Tensor, Tensor]:
    """Scores as (items, classes) and ids as (items), with MISSING at a sequence's padding."""
    if isinstance(logits, Padded) and isinstance(target, Padded):
        return logits.values.flatten(0, 1), target.values.masked_fill(~target.mask, MISSING).flatten()
    assert isinstance(logits, Tensor) and isinstance(target, Tensor)
    return logits, target


class Regression(nn.Module):
    """The base of losses and metrics on numbers. They sum each column on its own, since each has its own units."""

    def __init__(self, estimate: Spec, target: Spec) -> None:
        super().__init__()
        if estimate.scale not in (None, target.scale):
            raise Mistake("gets estimates in other units than the target's. Take the model's 'size' from this target.")
        self.width = target.width
        self.std = torch.tensor(target.scale.std if target.scale else [1.0], dtype=torch.float64)

    def errors(self, estimate: Tensor | Padded, target: Tensor | Padded) -> tuple[Tensor, Tensor]:
        """Estimate less target as (items, columns), 0 where the target is missing, and how many are not."""
        if isinstance(estimate, Padded) and isinstance(target, Padded):
            padding = ~target.mask.view(*target.mask.shape, *[1] * (target.values.ndim - 2))
            estimate, target = estimate.values, target.values.masked_fill(padding, torch.nan)
        assert isinstance(estimate, Tensor) and isinstance(target, Tensor)
        present = target == target
        return torch.where(present, estimate.float() - target, 0.0).reshape(-1, self.width), present.sum()
