"""Components without weights that rearrange or combine tensors. An axis counts from 0 within a row, after any time."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from streamrun.components.models import layers
from streamrun.graph import Floats, Mistake, OneOrMore, Padded, Port, Scale, Spec

__all__ = ["Activation", "Concat", "Constant", "Flatten", "Reduce", "Reshape"]

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
    "argmin": torch.argmin,
    "argmax": torch.argmax,
}


def _from_end(axis: int, x: Spec) -> int:
    """A row's axis as a negative number, which names the same axis in a batch and in a sequence."""
    rank = len(x.item_shape)
    if not -rank <= axis < rank:
        hint = " Use pool for time." if x.is_sequence else ""
        raise Mistake(f"its input is {x}, which has no axis {axis}.{hint}")
    return axis % rank - rank


def _can_hold(shape: list[int], size: int) -> bool:
    """Whether so many elements can take this shape, in which one side may be -1."""
    sides = [side for side in shape if side != -1]
    if shape.count(-1) > 1 or any(side < 1 for side in sides):
        return False
    if -1 in shape:
        return size % math.prod(sides) == 0
    return size == math.prod(sides)


class Reshape(nn.Module):
    """The same elements in another shape.

    shape: Of one row, or one step of a sequence. One size may be -1.
    """

    def __init__(self, x: Spec, *, shape: OneOrMore[int]) -> None:
        super().__init__()
        self.leading_axes = 2 if x.is_sequence else 1
        self.shape = shape
        size = math.prod(x.item_shape)
        if not _can_hold(shape, size):
            raise Mistake(f"its input is {x}, whose {size:,} elements do not make {shape}.")

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: self.leading_axes], *self.shape)


class Flatten(Reshape):
    """One vector for each row, or for each step of a sequence."""

    def __init__(self, x: Spec) -> None:
        super().__init__(x, shape=[-1])


class Reduce(nn.Module):
    """Reduces one or more axes, as by their sum or their maximum.

    axis: One or several, from 0 within a row. `argmin` and `argmax` take one.
    keep: Leaves each as an axis of size 1.
    """

    def __init__(
        self,
        x: Spec,
        *,
        mode: Literal["sum", "mean", "min", "max", "argmin", "argmax"],
        axis: OneOrMore[int] = [-1],  # noqa: B006
        keep: bool = False,
    ) -> None:
        super().__init__()
        axes = [_from_end(index, x) for index in axis]
        if mode in ("argmin", "argmax") and len(axes) != 1:
            raise Mistake(f"{mode} takes one axis.")
        if not axes:
            raise Mistake(f"{mode} takes one axis or more.")
        self.function = _REDUCTIONS[mode]
        self.axes = axes if len(axes) > 1 else axes[0]
        self.keep = keep

    def forward(self, x: Floats) -> Tensor:
        return self.function(x, self.axes, keepdim=self.keep)


class Activation(nn.Module):
    """An activation function. `softmax`, `log_softmax` and `normalize` (to length 1) act on the last axis."""

    def __init__(self, *, function: Literal[layers.Activation, "softmax", "log_softmax", "normalize"]) -> None:
        super().__init__()
        self.function: nn.Module
        if function == "softmax":
            self.function = nn.Softmax(-1)
        elif function == "log_softmax":
            self.function = nn.LogSoftmax(-1)
        elif function == "normalize":
            self.function = _Normalize()
        else:
            self.function = layers.ACTIVATIONS[function]()

    def forward(self, x: Floats) -> Floats:
        return self.function(x)


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


class Constant(nn.Module):
    """The same vector for every row of its input.

    learned: Makes it a weight that starts at `value`.
    """

    def __init__(self, *, value: OneOrMore[float], learned: bool = False) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(value)) if learned else nn.Buffer(torch.tensor(value), persistent=False)

    def forward(self, rows: Tensor | Padded) -> Floats:
        return self.value.repeat(len(rows.lengths if isinstance(rows, Padded) else rows), 1)


class Concat(nn.Module):
    """Joins streams along an axis. Beside a sequence, a stream without time is repeated at every step.

    axis: From 0 within a row, so 0 joins the channels of images.
    """

    def __init__(self, parts: list[Spec], *, axis: int = -1) -> None:
        super().__init__()
        self.axis = _from_end(axis, parts[0])
        ranks = {len(part.item_shape) for part in parts}
        if len(ranks) > 1 or len({_without_axis(part.item_shape, self.axis) for part in parts}) > 1:
            raise Mistake(f"cannot join {' and '.join(map(str, parts))} along axis {axis}.")
        self.parts = parts

    def describe(self, spec: Spec) -> Spec:
        """Each element keeps its units."""
        if self.axis != -1 or not any(part.scale for part in self.parts):
            return spec
        means: list[float] = []
        stds: list[float] = []
        for part in self.parts:
            scale = part.scale or Scale((0.0,), (1.0,))
            repeats = part.width // len(scale.mean)
            means.extend(scale.mean * repeats)
            stds.extend(scale.std * repeats)
        return spec.but(scale=Scale(tuple(means), tuple(stds)))

    def forward(self, *parts: Annotated[Tensor | Padded, Port("float", matched="time")]) -> Tensor:
        sequences = [part for part in parts if isinstance(part, Padded)]
        tensors = []
        for part in parts:
            if isinstance(part, Padded):
                tensors.append(part.values)
            elif sequences:
                time = sequences[0].values.shape[1]
                tensors.append(part[:, None].expand(-1, time, *part.shape[1:]))
            else:
                tensors.append(part)
        return torch.cat(tensors, self.axis)


def _without_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    sides = list(shape)
    del sides[axis]
    return tuple(sides)
