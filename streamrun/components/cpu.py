"""Quicker ways on a CPU to what torch's layers compute. On any other device, each is torch's own."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from streamrun.graph import Padded

_LARGE_PRODUCT = 2**24  # multiplications, from which oneDNN repays its cost for each call


def on_cpu(x: Tensor) -> bool:
    """False also during the dry run's watch, which has to see what a GPU would run."""
    return x.is_cpu and not has_torch_function((x,))


def round_up(count: int) -> int:
    """By at most an eighth. oneDNN compiles a kernel for each shape, so it should meet few."""
    step = 1 << max(0, count.bit_length() - 4)
    return -(-count // step) * step


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch gives a float32 product to BLAS and a convolution to oneDNN, which is up to twice as fast."""
    rows = x.numel() // x.shape[-1]
    if rows * weight.numel() < _LARGE_PRODUCT or not on_cpu(x) or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(x, weight, bias)
    flat, extra = x.reshape(rows, -1), round_up(rows) - rows
    pixels = nn.functional.pad(flat, (0, 0, 0, extra)) if extra else flat
    # Dilation changes nothing about a kernel of one pixel, except that torch no longer hands it back to BLAS.
    maps = torch.conv2d(pixels[None, :, None].permute(0, 3, 1, 2), weight[..., None, None], bias, dilation=2)
    result = maps.permute(0, 2, 3, 1).reshape(rows + extra, -1)
    return (result[:rows] if extra else result).view(*x.shape[:-1], -1)


class Dropout(nn.Dropout):
    """Draws its mask as 16-bit numbers in bulk, at a tenth of torch's cost. The seed comes from torch's generator."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or not self.p:
            return x
        dropped = round(self.p * 2**16)
        if x.numel() < 2**12 or not 0 < dropped < 2**16 or not on_cpu(x):
            return super().forward(x)
        bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-x.numel() // 4))
        mask = (bits.view(np.uint16)[: x.numel()] >= dropped) * np.float32(2**16 / (2**16 - dropped))
        return x * torch.from_numpy(mask).view(x.shape).to(x.dtype)


class RealSteps:
    """Lays out a batch's steps as rows, for layers that treat each step alone. On a CPU, most padding is left out."""

    def __init__(self, x: Padded) -> None:
        self.shape, self.index = x.values.shape[:2], None
        if on_cpu(x.values) and (count := round_up(max(1, int(x.lengths.sum())))) < 0.9 * self.shape.numel():
            self.index = x.mask.flatten().argsort(descending=True, stable=True)[:count]

    def packed(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self.index is None else rows.index_select(0, self.index)

    def padded(self, rows: Tensor) -> Tensor:
        if self.index is not None:
            rows = rows.new_zeros(self.shape.numel(), *rows.shape[1:]).index_copy_(0, self.index, rows)
        return rows.unflatten(0, self.shape)
