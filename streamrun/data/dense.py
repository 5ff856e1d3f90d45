"""Lays out a column of lists, however nested and uneven, as one rectangular array."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.arrow import shape_of


def layout(array: pa.Array, sizes: Sequence[int | None] = ()) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which of `leaves(array)` lies at each place, or -1 for padding, and the lists' full lengths on each axis.

    An axis gets its entry in `sizes`, or else the longest list's length. A list that is missing has the length -1.
    """
    index = np.arange(len(array))
    lengths_by_axis = []
    for axis, size in enumerate(shape_of(array.type)[0]):
        if size is None:
            lengths = pc.list_value_length(array).fill_null(-1).to_numpy().astype(np.int64)
            array = array.flatten()
        else:
            lengths = np.full(len(array), size)
            array = array.values.slice(array.offset * size, len(array) * size)
        starts = np.append(0, np.maximum(lengths, 0).cumsum())[index]
        lengths = np.append(lengths, 0)[index]  # padding, at index -1, has the length 0
        lengths_by_axis.append(lengths)
        asked_size = sizes[axis] if sizes else None
        steps = np.arange(asked_size or size or lengths.max(initial=0))
        index = np.where(steps < lengths[..., None], starts[..., None] + steps, -1)
    return index, lengths_by_axis


def spread(elements: np.ndarray, index: np.ndarray, fill: float | None = None) -> np.ndarray:
    """The elements at the places of a `layout`. The padding is `fill`, or else their type's zero."""
    padding = np.zeros(1, elements.dtype) if fill is None else np.full(1, fill, elements.dtype)
    return np.concatenate([elements, padding])[index]
