"""The convolutional network."""

from functools import reduce
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import ACTIVATIONS, Activation, Norm
from streamrun.graph import Count, Images, Mistake, NonNegative, OneOrMore, Probability, Spec
from streamrun.graph.tracing import on_cpu

__all__ = ["Convnet"]


class _Stage(NamedTuple):
    channels: int
    kernel: int
    stride: int
    padding: int | Literal["same"]
    pool: int

    def conv_padding(self) -> int | Literal["same"]:
        """torch has no `same` for a strided convolution, so this is a number wherever one will do."""
        if self.padding == "same" and (self.kernel % 2 == 1 or self.stride > 1):
            return self.kernel // 2
        return self.padding

    def output_side(self, side: int) -> int:
        padding = self.conv_padding()
        if padding != "same":
            side = (side + 2 * padding - self.kernel) // self.stride + 1
        return side // self.pool

    def input_side(self, side: int) -> int:
        """The smallest input that gives this output without padding."""
        return (side * self.pool - 1) * self.stride + self.kernel


class Convnet(nn.Module):
    """Stages of convolution, norm, activation, pooling and dropout.

    `kernel`, `stride`, `padding` and `pool` are one value for all stages, or a list with one for each.
    `flatten` makes a vector of the maps, and so does `reduce` with `axis: [1, 2]`.

    channels: The number of maps that each stage makes.
    padding: `same` keeps height and width.
    pool: The side of the pooling window; 1 for none.
    """

    def __init__(
        self,
        x: Spec,
        *,
        channels: OneOrMore[Count],
        kernel: Count | list[Count] = 3,
        stride: Count | list[Count] = 1,
        padding: NonNegative | Literal["same"] | list[NonNegative] = "same",
        pool: Count | list[Count] = 2,
        pool_mode: Literal["max", "mean"] = "max",
        activation: Activation = "relu",
        norm: Norm = "none",
        dropout: Probability = 0.0,
    ) -> None:
        super().__init__()
        kernels = _per_stage("kernel", kernel, len(channels))
        strides = _per_stage("stride", stride, len(channels))
        paddings = _per_stage("padding", padding, len(channels))
        pools = _per_stage("pool", pool, len(channels))
        stages = list(map(_Stage, channels, kernels, strides, paddings, pools))
        self.layers = nn.Sequential()
        in_channels, height, width = x.item_shape
        for number, stage in enumerate(stages, 1):
            height, width = stage.output_side(height), stage.output_side(width)
            if height < 1 or width < 1:
                raise Mistake(f"stage {number} leaves nothing of {x}. Use fewer stages, less pooling, or padding.")
            bias = norm != "batch"  # batch norm would take it straight out again
            self.layers.append(
                nn.Conv2d(in_channels, stage.channels, stage.kernel, stage.stride, stage.conv_padding(), bias=bias)
            )
            if norm == "batch":
                self.layers.append(nn.BatchNorm2d(stage.channels))
            elif norm == "layer":
                self.layers.append(nn.GroupNorm(1, stage.channels))
            self.layers.extend(_activation_and_pool(activation, pool_mode, stage.pool))
            if dropout:
                self.layers.append(nn.Dropout(dropout))
            in_channels = stage.channels
        self.to(memory_format=torch.channels_last)

        # Strides and pooling drop the last rows and columns of a map that they do not divide. Where neither padding
        # nor a norm sees those, the pixels that lead only there are left out from the start.
        _, self.used_height, self.used_width = x.item_shape
        if norm == "none" and all(stage.padding == 0 for stage in stages):
            for stage in reversed(stages):
                height, width = stage.input_side(height), stage.input_side(width)
            self.used_height, self.used_width = height, width

    def forward(self, x: Images) -> Images:
        return self.layers(x[..., : self.used_height, : self.used_width])


def _per_stage(name: str, value: Any, stages: int) -> list[Any]:
    if not isinstance(value, list):
        return [value] * stages
    if len(value) != stages:
        raise Mistake(f"'{name}' has {len(value)} values for {stages} stages.")
    return value


def _activation_and_pool(activation: Activation, pool_mode: str, window: int) -> list[nn.Module]:
    function = ACTIVATIONS[activation]()
    if window == 1:
        return [function]
    if pool_mode == "mean":
        return [function, nn.AvgPool2d(window)]
    if activation in ("gelu", "silu"):
        return [function, _MaxPool(window)]
    # A maximum commutes with a monotonic activation, which has far less to do after pooling.
    return [_MaxPool(window), function]


class _MaxPool(nn.Module):
    """`nn.MaxPool2d` that is faster on a CPU when no gradient is needed."""

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        side = self.window
        if x.requires_grad or not on_cpu(x):
            return torch.max_pool2d(x, side)
        # torch also finds where each maximum lies, which only a gradient needs, and takes three times as long.
        height, width = x.shape[2] // side * side, x.shape[3] // side * side
        rows = reduce(torch.maximum, (x[:, :, start:height:side, :width] for start in range(side)))
        return reduce(torch.maximum, (rows[..., start::side] for start in range(side)))
