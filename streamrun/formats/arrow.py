"""Between NumPy and Arrow. A row's array is a nested fixed-size list, and a sequence is a list."""

import numpy as np
import pyarrow as pa


def from_numpy(values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    """`missing` marks the elements that become null."""
    array = pa.array(values.reshape(-1), mask=None if missing is None else missing.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def as_sequences(values: pa.Array, lengths: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64), values)


def is_sequence(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view()) or bool(pa.types.is_fixed_size_binary(kind))


def shape_of(kind: pa.DataType) -> tuple[tuple[int | None, ...], pa.DataType]:
    """A row's shape, with None for an axis of uneven length, and the type of its elements."""
    shape: list[int | None] = []
    while is_sequence(kind) or pa.types.is_fixed_size_list(kind):
        shape.append(None if is_sequence(kind) else kind.list_size)
        kind = kind.value_type
    return tuple(shape), kind


def leaves(array: pa.Array) -> pa.Array:
    """The elements of all rows, one after another. A null array of fixed size gives that many nulls."""
    for size in shape_of(array.type)[0]:
        array = array.flatten() if size is None else array.values.slice(array.offset * size, len(array) * size)
    return array


def whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array that is safe to `take` from or `filter`."""
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    # On a slice of nested fixed-size lists, pyarrow 27 picks the wrong rows or crashes. A copy has no offset.
    return pa.concat_arrays([array]) if array.offset and len(shape_of(array.type)[0]) > 1 else array


def holds(text: pa.Array, characters: str) -> bool:
    """Whether any cell holds one of the characters: a look at the bytes, far quicker than a regular expression."""
    content = bytes(text_bytes(text))
    return any(character.encode() in content for character in characters)


def text_bytes(text: pa.Array) -> pa.Buffer:
    """All the cells of a string array, one after another."""
    _, _, data = text.buffers()
    if not len(text) or data is None:
        return pa.py_buffer(b"")
    offsets = text_offsets(text)
    return data[offsets[0] : offsets[-1]]


def text_offsets(text: pa.Array) -> np.ndarray:
    """Where each cell of a string array starts in its buffer, and where the last one ends."""
    return np.frombuffer(text.buffers()[1], np.int32, len(text) + 1, 4 * text.offset)
