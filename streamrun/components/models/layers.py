"""Parts that several models share."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from streamrun.graph import Padded, kernels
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


class Linear(nn.Linear):
    """torch's layer with the fastest matrix product for its size."""

    def forward(self, input: Tensor) -> Tensor:
        return kernels.linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    """Draws its mask as 16-bit numbers in bulk, at a tenth of torch's cost. The seed comes from torch's generator."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        dropped = round(self.p * 2**16)
        if x.numel() < 2**12 or not 0 < dropped < 2**16 or not on_cpu(x):
            return super().forward(x)
        mask: Tensor = torch.ops.streamrun.dropout_mask.default(x.numel(), dropped)
        return x * mask.view(x.shape).to(x.dtype)


def _dropout_mask(size: int, dropped: int) -> Tensor:
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-size // 4))
    return torch.from_numpy((bits.view(np.uint16)[:size] >= dropped) * np.float32(2**16 / (2**16 - dropped)))


# As a kernel of its own, it is called again when a step is replayed.
_KERNELS = torch.library.Library("streamrun", "DEF")
_KERNELS.impl(
    _KERNELS.define("dropout_mask(int size, int dropped) -> Tensor"), _dropout_mask, "CompositeExplicitAutograd"
)


class RealSteps:
    """Lays out a batch's steps as rows, for layers that treat each step alone. On a CPU, most padding is left out."""

    def __init__(self, x: Padded) -> None:
        self.shape, self.index = x.values.shape[:2], None
        if on_cpu(x.values) and (count := _round_up(max(1, int(x.lengths.sum())))) < 0.9 * self.shape.numel():
            self.index = x.mask.flatten().argsort(descending=True, stable=True)[:count]

    def packed(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index)

    def padded(self, rows: Tensor) -> Tensor:
        if self.index is not None:
            rows = rows.new_zeros(self.shape.numel(), *rows.shape[1:]).index_copy_(0, self.index, rows)
        return rows.unflatten(0, self.shape)


def _round_up(count: int) -> int:
    """By at most an eighth. oneDNN compiles a kernel for each shape, so it should meet few."""
    step = 1 << max(0, count.bit_length() - 4)
    return -(-count // step) * step
