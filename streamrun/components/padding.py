"""Padding to the batch's longest row or to a fixed shape."""

from typing import Annotated, Any, Literal

import numpy as np
from torch import Tensor, nn
from torch.nn.functional import pad

from streamrun.data.dense import layout, spread
from streamrun.formats.arrow import leaves
from streamrun.graph import Column, Count, Mistake, OneOrMore, Padded, Port, Ragged, Spec

__all__ = ["Pad"]

Numeric = Annotated[Tensor | Padded, Port("float|int|bool")]


class Pad(nn.Module):
    """Fills each row of a numeric column or a stream up at its end.

    With a size on the first axis, the result is a plain tensor. Otherwise it stays a sequence, with its lengths.

    shape: A size for each axis of a row, or `longest` for the batch's longest. By default `longest` on each.
    value: What the padding holds.
    cut: Lets a row that is larger than `shape` be cut to it. Without this, such a row is an error.
    """

    fills_padding = True

    def __init__(
        self,
        x: Spec,
        *,
        shape: OneOrMore[Count | Literal["longest"]] | Count | None = None,
        value: int | float = 0,
        cut: bool = False,
    ) -> None:
        super().__init__()
        written = [shape] if isinstance(shape, int) else shape or ["longest"] * len(x.shape)
        if x.element not in ("float", "int", "bool") or not x.shape:
            raise Mistake(f"needs lists or arrays of numbers, and gets {x}. 'tokens' makes ids of text.")
        if len(written) != len(x.shape):
            raise Mistake(f"'shape' has {len(written)} axes, and a row of its input has {len(x.shape)}: {x}.")
        self.sizes = [size if isinstance(size, int) else own for size, own in zip(written, x.shape, strict=True)]
        if None in self.sizes[1:]:
            raise Mistake("only the first axis can follow the batch. Give 'shape' a size for the other uneven ones.")
        if x.element != "float" and (value != int(value) or (x.element == "bool" and value not in (0, 1))):
            raise Mistake(f"'value' is {value}, which {x.element} elements cannot hold.")
        if cut and not any(isinstance(size, int) for size in written):
            raise Mistake("'cut' has no effect without a size in 'shape'.")
        if not cut and any(size and own and own > size for size, own in zip(self.sizes, x.shape, strict=True)):
            raise Mistake(f"its input is {x}, which is larger than 'shape'. Raise that, or set 'cut: true'.")
        self.value, self.cut, self.vocabulary = value, cut, x.vocabulary

    def encode(self, x: Column) -> np.ndarray | Ragged:
        cells = x.raw()
        # Sequences stay unpadded until a batch is gathered, so their items are what is laid out here.
        lengths = x.lengths() if self.sizes[0] is None else None
        index, found = layout(cells, self.sizes) if lengths is None else layout(cells.flatten(), self.sizes[1:])
        for own, size in zip(found, self.sizes[-len(found) :], strict=False):
            if not self.cut and own.max(initial=0) > size:
                row = np.argwhere(own > size)[0][0]
                message = f"holds a list of {own[row].max()} items, and 'shape' allows {size}."
                row = row if lengths is None else np.searchsorted(lengths.cumsum(), row, side="right")
                raise x.mistake(int(row), f"{message} Raise that, or set 'cut: true'.")
        values = spread(_elements(x), index, self.value)
        return values if lengths is None else Ragged(values, lengths)

    def expand(self, stored: Any) -> Any:
        return self._filled(stored) if isinstance(stored, Padded) else stored

    def forward(self, x: Numeric) -> Numeric:
        values = self._filled(x).values if isinstance(x, Padded) else x
        if (
            isinstance(x, Padded)
            and self.sizes[0]
            and not self.cut
            and (longest := int(x.lengths.max())) > self.sizes[0]
        ):
            raise Mistake(
                f"a row has {longest} items, and 'shape' allows {self.sizes[0]}. Raise it, or set 'cut: true'."
            )
        after = [(size or own) - own for size, own in zip(self.sizes, values.shape[1:], strict=True)]
        values = pad(values, [edge for extra in reversed(after) for edge in (0, extra)], value=self.value)
        return Padded(values, x.lengths) if isinstance(x, Padded) and self.sizes[0] is None else values

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=self.vocabulary) if spec.element == "int" else spec

    def _filled(self, x: Padded) -> Padded:
        padding = ~x.mask.view(*x.mask.shape, *[1] * (x.values.ndim - 2))
        return Padded(x.values.masked_fill(padding, self.value), x.lengths)


def _elements(column: Column) -> np.ndarray:
    values = leaves(column.raw()).to_numpy(zero_copy_only=False)
    if values.dtype.kind in "fO":
        for index in np.flatnonzero(~np.isfinite(values.astype(float)))[:1]:
            raise column.mistake(int(index), "holds a missing or infinite value in a list.", of_element=True)
    return values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
