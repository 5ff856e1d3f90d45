"""From a sequence to one vector."""

from typing import Literal

import torch
from torch import Tensor, nn

from streamrun.graph import Count, Features, Mistake, Padded, Spec, Steps

__all__ = ["Pool"]


class Pool(nn.Module):
    """One vector for each sequence, from its real steps alone. An empty sequence gives zeros.

    mode: `attention` learns a weight for each step.
    heads: With `attention`, how many weighted sums are made and put side by side.
    hidden: With `attention`, the width of the layer that scores the steps. By default that of the input.
    """

    def __init__(
        self,
        x: Spec,
        *,
        mode: Literal["mean", "sum", "max", "first", "last", "attention"] = "mean",
        heads: Count = 1,
        hidden: Count | None = None,
    ) -> None:
        super().__init__()
        self.mode = mode
        if mode == "attention":
            hidden = hidden or x.width
            self.scorer = nn.Sequential(nn.Linear(x.width, hidden), nn.Tanh(), nn.Linear(hidden, heads, bias=False))
        elif heads > 1 or hidden:
            raise Mistake("'heads' and 'hidden' belong to mode: attention.")

    def forward(self, x: Steps) -> Features:
        values, lengths = x.values, x.lengths[:, None]
        if self.mode == "last":
            return last_step(x)
        if self.mode == "first":
            return values[:, 0] * (lengths > 0)
        real = x.mask[..., None]
        if self.mode == "max":
            return _max_over_time(values + torch.where(real, 0.0, -torch.inf)).masked_fill(lengths == 0, 0.0)
        if self.mode == "attention":
            weights = masked_softmax(self.scorer(values).mT, real.mT)
            return (weights @ values).flatten(1)
        total = (values * real).sum(1)
        return total if self.mode == "sum" else total / lengths.clamp(min=1)


def _max_over_time(values: Tensor) -> Tensor:
    """Pools an image one pixel wide, since only that kernel finds the place of a maximum with vector instructions."""
    image = values[:, :, None].permute(0, 3, 1, 2)
    return nn.functional.max_pool2d(image, (values.shape[1], 1)).flatten(1)


def masked_softmax(scores: Tensor, real: Tensor) -> Tensor:
    """A softmax on the last axis over the real steps, and zeros where there are none."""
    return scores.masked_fill(~real, torch.finfo(scores.dtype).min).softmax(-1) * real


def last_step(x: Padded) -> Tensor:
    """Each row's last real step, and zeros for an empty row."""
    index = (x.lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, x.values.shape[2])
    return x.values.gather(1, index)[:, 0] * (x.lengths > 0)[:, None]
