"""Components without weights that rearrange or combine tensors. An axis counts from 0 within a row, after any time."""

import math
import operator
from typing import Annotated, Literal

import torch
from torch import Tensor, nn

from streamrun.components.models import layers
from streamrun.graph import Floats, Mistake, OneOrMore, Padded, Port, Scale, Spec

__all__ = ["Activation", "Concat", "Constant", "Flatten", "Reduce", "Reshape"]


def _axis(axis: int, x: Spec) -> int:
    """Counted from the end, it is the same in a batch and in a sequence."""
    rank = len(x.item_shape)
    if not -rank <= axis < rank:
        raise Mistake(f"its input is {x}, which has no axis {axis}.{' Use pool for time.' * x.is_sequence}")
    return axis % rank - rank


class Reshape(nn.Module):
    """The same elements in another shape.

    shape: Of one row, or one step of a sequence. One size may be -1.
    """

    def __init__(self, x: Spec, *, shape: OneOrMore[int]) -> None:
        super().__init__()
        self.kept, self.shape = 1 + x.is_sequence, shape
        size, given = math.prod(x.item_shape), math.prod(side for side in shape if side != -1)
        if (
            min(shape, default=1) < -1
            or shape.count(-1) > 1
            or not given
            or (size % given if -1 in shape else size != given)
        ):
            raise Mistake(f"its input is {x}, whose {size:,} elements do not make {shape}.")

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: self.kept], *self.shape)


class Flatten(Reshape):
    """One vector for each row, or for each step of a sequence."""

    def __init__(self, x: Spec) -> None:
        super().__init__(x, shape=[-1])


class Reduce(nn.Module):
    """Folds axes away.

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
        axes = [_axis(one, x) for one in axis]
        if not axes or (mode.startswith("arg") and axes[1:]):
            raise Mistake(f"{mode} takes one axis{'' if mode.startswith('arg') else ' or more'}.")
        self.function = getattr(torch, f"a{mode}" if mode in ("min", "max") else mode)
        self.axes, self.keep = axes if axes[1:] else axes[0], keep

    def forward(self, x: Floats) -> Tensor:
        result: Tensor = self.function(x, self.axes, keepdim=self.keep)
        return result


class Activation(nn.Module):
    """A function of each element or, for the last three, of each vector. `normalize` scales it to length 1."""

    def __init__(self, *, function: Literal[layers.Activation, "softmax", "log_softmax", "normalize"]) -> None:
        super().__init__()
        of_vectors = {"softmax": nn.Softmax(-1), "log_softmax": nn.LogSoftmax(-1), "normalize": None}
        self.function = of_vectors[function] if function in of_vectors else layers.ACTIVATIONS[function]()

    def forward(self, x: Floats) -> Floats:
        result: Tensor = nn.functional.normalize(x, dim=-1) if self.function is None else self.function(x)
        return result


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
    """Joins streams along an axis. Beside a sequence, a stream that is none is repeated at every step.

    axis: From 0 within a row, so 0 joins the channels of images.
    """

    def __init__(self, parts: list[Spec], *, axis: int = -1) -> None:
        super().__init__()
        self.axis = _axis(axis, parts[0])
        others = {
            (*part.item_shape[: self.axis], *part.item_shape[len(part.item_shape) + self.axis + 1 :]) for part in parts
        }
        if len(others) > 1 or len({len(part.item_shape) for part in parts}) > 1:
            raise Mistake(f"cannot join {' and '.join(map(str, parts))} along axis {axis}.")
        self.parts = parts

    def describe(self, spec: Spec) -> Spec:
        """Each element keeps its units."""
        if self.axis != -1 or not any(part.scale for part in self.parts):
            return spec
        scales = [part.scale or Scale((0.0,), (1.0,)) for part in self.parts]
        repeats = [part.width // len(scale.mean) for part, scale in zip(self.parts, scales, strict=True)]
        means, stds = (sum(map(operator.mul, side, repeats), ()) for side in zip(*scales, strict=True))
        return spec.but(scale=Scale(means, stds))

    def forward(self, *parts: Annotated[Tensor | Padded, Port("float", matched="time")]) -> Tensor:
        time = next((part.values.shape[1] for part in parts if isinstance(part, Padded)), None)
        tensors = [
            part.values
            if isinstance(part, Padded)
            else part
            if time is None
            else part[:, None].expand(-1, time, *part.shape[1:])
            for part in parts
        ]
        return torch.cat(tensors, self.axis)
