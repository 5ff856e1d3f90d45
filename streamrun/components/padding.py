"""Padding to the batch's longest row or to a fixed shape."""

from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from torch import Tensor, nn
from torch.nn.functional import pad

from streamrun.data.dense import layout, spread
from streamrun.formats.arrow import leaves
from streamrun.graph import Column, Count, Mistake, OneOrMore, Padded, Port, Ragged, Spec

__all__ = ["Pad"]

Numeric = Annotated[Tensor | Padded, Port("float|int|bool")]

_DTYPES = {"f": np.float32, "b": np.bool_}  # by NumPy's kind; all others are whole numbers


class Pad(nn.Module):
    """Pads each row of a numeric column or a stream at its end.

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
        if isinstance(shape, int):
            shape = [shape]
        requested = shape or ["longest"] * len(x.shape)
        if x.element not in ("float", "int", "bool") or not x.shape:
            raise Mistake(f"needs lists or arrays of numbers, and gets {x}. 'tokens' makes ids of text.")
        if len(requested) != len(x.shape):
            raise Mistake(f"'shape' has {len(requested)} axes, and a row of its input has {len(x.shape)}: {x}.")
        # None stands for the batch's longest.
        self.sizes = [size if isinstance(size, int) else own for size, own in zip(requested, x.shape, strict=True)]
        if None in self.sizes[1:]:
            raise Mistake("only the first axis can follow the batch. Give 'shape' a size for the other uneven ones.")
        if x.element != "float" and (value != int(value) or (x.element == "bool" and value not in (0, 1))):
            raise Mistake(f"'value' is {value}, which {x.element} elements cannot hold.")
        if cut and not any(isinstance(size, int) for size in requested):
            raise Mistake("'cut' has no effect without a size in 'shape'.")
        if not cut and any(size and own and own > size for size, own in zip(self.sizes, x.shape, strict=True)):
            raise Mistake(f"its input is {x}, which is larger than 'shape'. Raise that, or set 'cut: true'.")
        self.value, self.cut, self.vocabulary = value, cut, x.vocabulary

    def encode(self, x: Column) -> np.ndarray | Ragged:
        if self.sizes[0] is not None:
            return self._dense(x, x.raw(), self.sizes)
        # Sequences stay unpadded until a batch is gathered, so only their steps are padded here.
        lengths = x.lengths()
        assert lengths is not None
        return Ragged(self._dense(x, x.raw().flatten(), self.sizes[1:], lengths), lengths)

    def expand(self, stored: Any) -> Any:
        return self._filled(stored) if isinstance(stored, Padded) else stored

    def forward(self, x: Numeric) -> Numeric:
        if not isinstance(x, Padded):
            return self._resized(x)
        values = self._resized(self._filled(x).values)
        allowed = self.sizes[0]
        if allowed is None:
            return Padded(values, x.lengths)
        if not self.cut:
            longest = int(x.lengths.max())
            if longest > allowed:
                raise Mistake(f"a row has {longest} items, and 'shape' allows {allowed}. Raise it, or set 'cut: true'.")
        return values

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=self.vocabulary) if spec.element == "int" else spec

    def _dense(
        self, column: Column, cells: pa.Array, sizes: list[int | None], lengths: np.ndarray | None = None
    ) -> np.ndarray:
        """Pads nested lists to `sizes`. If the cells are the steps of sequences, `lengths` has each row's count."""
        index, found_sizes = layout(cells, sizes)
        for found, size in zip(found_sizes, sizes, strict=True):
            if not self.cut and found.max(initial=0) > size:
                cell = np.argwhere(found > size)[0][0]
                row = cell if lengths is None else np.searchsorted(lengths.cumsum(), cell, side="right")
                message = f"holds a list of {found[cell].max()} items, and 'shape' allows {size}."
                raise column.mistake(int(row), f"{message} Raise that, or set 'cut: true'.")
        return spread(_elements(column), index, self.value)

    def _resized(self, values: Tensor) -> Tensor:
        """Pads or cuts each axis that has a size."""
        edges: list[int] = []  # before and after each axis, from the last to the first
        for size, found in zip(reversed(self.sizes), reversed(values.shape[1:]), strict=True):
            edges += [0, 0 if size is None else size - found]
        return pad(values, edges, value=self.value)

    def _filled(self, x: Padded) -> Padded:
        broadcast_axes = [1] * (x.values.ndim - 2)
        padding = ~x.mask.view(*x.mask.shape, *broadcast_axes)
        return Padded(x.values.masked_fill(padding, self.value), x.lengths)


def _elements(column: Column) -> np.ndarray:
    values = leaves(column.raw()).to_numpy(zero_copy_only=False)
    if values.dtype.kind in "fO":
        is_bad = ~np.isfinite(values.astype(float))
        if is_bad.any():
            raise column.mistake(int(is_bad.argmax()), "holds a missing or infinite value in a list.", of_element=True)
    return values.astype(_DTYPES.get(values.dtype.kind, np.int64))
