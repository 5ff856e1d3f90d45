"""The convolutional network."""

from functools import reduce
from typing import Literal

import torch
from torch import Tensor, nn

from streamrun.components.models.layers import ACTIVATIONS, Activation, Norm
from streamrun.graph import Count, Images, Mistake, NonNegative, OneOrMore, Probability, Spec
from streamrun.graph.tracing import on_cpu

__all__ = ["Convnet"]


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
        settings = {"kernel": kernel, "stride": stride, "padding": padding, "pool": pool}
        for name, value in settings.items():
            if isinstance(value, list) and len(value) != len(channels):
                raise Mistake(f"'{name}' has {len(value)} values for {len(channels)} stages.")
        self.layers = nn.Sequential()
        width, *sides = x.item_shape
        each = (value if isinstance(value, list) else [value] * len(channels) for value in settings.values())
        stages = list(zip(channels, *each, strict=True))
        for number, (maps, side, step, border, window) in enumerate(stages, 1):
            border = side // 2 if border == "same" and (side % 2 or step > 1) else border
            # Batch norm would take a bias straight out again.
            self.layers.append(nn.Conv2d(width, width := maps, side, step, border, bias=norm != "batch"))
            sides = sides if border == "same" else [(size + 2 * border - side) // step + 1 for size in sides]
            if min(sides := [size // window for size in sides]) < 1:
                raise Mistake(f"stage {number} leaves nothing of {x}. Use fewer stages, less pooling, or padding.")
            if norm != "none":
                self.layers.append(nn.BatchNorm2d(maps) if norm == "batch" else nn.GroupNorm(1, maps))
            stage = [ACTIVATIONS[activation]()]
            if window > 1:
                # A maximum commutes with an activation that never falls, which then has far less to do.
                first = pool_mode == "max" and activation not in ("gelu", "silu")
                stage.insert(0 if first else 1, _MaxPool(window) if pool_mode == "max" else nn.AvgPool2d(window))
            self.layers.extend(nn.Sequential(*stage, *[nn.Dropout(dropout)] * bool(dropout)))
        self.to(memory_format=torch.channels_last)
        # Strides and pooling drop the last rows and columns of a map that they do not divide. Where neither padding
        # nor a norm sees those, the pixels that lead only there are left out from the start.
        self.used = x.item_shape[1:]
        if norm == "none" and not any(border for *_, border, _ in stages):
            for _, side, step, _, window in reversed(stages):
                sides = [(size * window - 1) * step + side for size in sides]
            self.used = tuple(sides)

    def forward(self, x: Images) -> Images:
        return self.layers(x[..., : self.used[0], : self.used[1]])


class _MaxPool(nn.Module):
    def __init__(self, window: int) -> None:
        super().__init__()
        self.window = window

    def forward(self, x: Tensor) -> Tensor:
        side = self.window
        if x.requires_grad or not on_cpu(x):
            return torch.max_pool2d(x, side)
        # torch also finds where each maximum lies, which only a gradient needs, and takes three times as long.
        height, width = (size - size % side for size in x.shape[2:])
        rows = reduce(torch.maximum, (x[:, :, start:height:side, :width] for start in range(side)))
        return reduce(torch.maximum, (rows[..., start::side] for start in range(side)))
