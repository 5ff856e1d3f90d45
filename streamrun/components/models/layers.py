"""Parts that several models share."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.graph import Padded
from streamrun.graph.tracing import on_cpu

ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "none": nn.Identity,
}

Activation = Literal["relu", "gelu", "silu", "tanh", "sigmoid", "leaky_relu", "elu", "none"]
Norm = Literal["batch", "layer", "none"]

_LEVELS = 2**16  # the values that one draw of a dropout mask can take
_SMALLEST_NUMPY_MASK = 2**12


class FunctionalLinear(nn.Module):
    """`functional.linear` as a module, for a weight that lies elsewhere. Hooks and faster kernels attach to it."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return nn.functional.linear(x, weight, bias)


class Dropout(nn.Dropout):
    """`nn.Dropout` that is faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p, self.training)


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """On a CPU, NumPy draws a large mask as 16-bit numbers, at a tenth of torch's cost. torch gives the seed."""
    if not training or p == 0:
        return x
    threshold = round(p * _LEVELS)
    if not on_cpu(x) or x.numel() < _SMALLEST_NUMPY_MASK or not 0 < threshold < _LEVELS:
        return nn.functional.dropout(x, p, training)
    mask: Tensor = torch.ops.streamrun.dropout_mask.default(x.numel(), threshold)
    return x * mask.view(x.shape).to(x.dtype)


def _dropout_mask(size: int, threshold: int) -> Tensor:
    seed = int(torch.randint(2**62, ()))
    draws = np.random.SFC64(seed).random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
    scale = np.float32(_LEVELS / (_LEVELS - threshold))
    return torch.from_numpy((draws >= threshold) * scale)


# As an operator, it draws anew when a step is replayed. The registration outlives a reload of this module.
if not hasattr(torch.ops.streamrun, "dropout_mask"):
    torch.library.define(
        "streamrun::dropout_mask", "(int size, int threshold) -> Tensor", tags=[torch.Tag.nondeterministic_seeded]
    )
    torch.library.impl("streamrun::dropout_mask", "default", _dropout_mask)


class RealSteps:
    """Lays out a batch's steps as rows, for layers that treat each step alone. On a CPU, most padding is left out."""

    def __init__(self, x: Padded) -> None:
        self.shape = x.values.shape[:2]
        self.index: Tensor | None = None
        if on_cpu(x.values):
            count = _round_up(max(1, int(x.lengths.sum())))
            if count < 0.9 * self.shape.numel():  # less padding is not worth the copies
                self.index = x.mask.flatten().argsort(descending=True, stable=True)[:count]

    def packed(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index)

    def padded(self, rows: Tensor) -> Tensor:
        if self.index is not None:
            rows = rows.new_zeros(self.shape.numel(), *rows.shape[1:]).index_copy_(0, self.index, rows)
        return rows.unflatten(0, self.shape)


def _round_up(count: int) -> int:
    """Rounds up by at most an eighth. oneDNN compiles a kernel for each shape, so it should meet few."""
    step = 1 << max(0, count.bit_length() - 4)
    return math.ceil(count / step) * step
