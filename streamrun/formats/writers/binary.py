"""Parquet and npz."""

import itertools
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.errors import Mistake
from streamrun.formats.arrow import is_binary, is_sequence, leaves, shape_of


def write_parquet(stream: IO[bytes], blocks: Iterator[pa.RecordBatch]) -> None:
    import pyarrow.parquet  # slow to import

    first = next(blocks)
    # Parquet cannot read back a null list of fixed size.
    schema = pa.schema(field.with_type(_as_plain_lists(field.type)) for field in first.schema)
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        for block in itertools.chain([first], blocks):
            writer.write_batch(block.cast(schema))


def _as_plain_lists(kind: pa.DataType) -> pa.DataType:
    shape, leaf = shape_of(kind)
    for _ in shape:
        leaf = pa.list_(leaf)
    return leaf


def write_npz(stream: IO[bytes], blocks: Iterator[pa.RecordBatch]) -> None:
    """A sequence is its items one after another, with `name.lengths`. `name.missing` marks elements without a value."""
    first = next(blocks)
    # An array's header needs its final shape, so the blocks rest on disk first.
    with tempfile.TemporaryFile() as spill, zipfile.ZipFile(stream, "w") as archive:
        with pa.ipc.new_file(spill, first.schema) as writer:
            for block in itertools.chain([first], blocks):
                writer.write_batch(block)
        for index, field in enumerate(first.schema):
            spilled = pa.ipc.open_file(spill, options=pa.ipc.IpcReadOptions(included_fields=[index]))
            _add_column(archive, field, spilled)


def _add_column(archive: zipfile.ZipFile, field: pa.Field, spilled: pa.RecordBatchFileReader) -> None:
    shape, leaf = shape_of(field.type)
    if None in shape[1:] or pa.types.is_nested(leaf):
        raise Mistake(f"'{field.name}' is nested too unevenly for npz. Export it as JSON Lines or Parquet.")
    _add_array(archive, field.name, spilled, _values)
    if is_sequence(field.type):
        _add_array(archive, f"{field.name}.lengths", spilled, _lengths)
    if any(_missing(cells).any() for cells in _parts(spilled)):
        _add_array(archive, f"{field.name}.missing", spilled, _missing)


def _add_array(
    archive: zipfile.ZipFile, name: str, spilled: pa.RecordBatchFileReader, convert: Callable[[pa.Array], np.ndarray]
) -> None:
    """One pass finds the shape and the widest type for the header, and a second one writes."""
    dtypes, shapes = [], []
    for part in map(convert, _parts(spilled)):
        dtypes.append(part.dtype)
        shapes.append(part.shape)
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    total = (sum(shape[0] for shape in shapes), *shapes[0][1:])
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": total})
        for part in map(convert, _parts(spilled)):
            member.write(part.astype(dtype, copy=False).tobytes())


def _parts(spilled: pa.RecordBatchFileReader) -> Iterator[pa.Array]:
    return (spilled.get_batch(index).column(0) for index in range(spilled.num_record_batches))


def _values(cells: pa.Array) -> np.ndarray:
    """The elements, with NaN, 0 or empty text where one is missing."""
    elements, fixed = leaves(cells), _fixed_axes(cells)
    kind = elements.type
    if is_binary(kind):
        return np.array(elements.fill_null("").to_pylist(), bytes).reshape(-1, *fixed)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        return np.array(elements.cast(pa.string()).fill_null("").to_pylist(), str).reshape(-1, *fixed)
    filler = pa.scalar(np.nan if pa.types.is_floating(kind) else 0).cast(kind)
    plain = elements.fill_null(filler).to_numpy(zero_copy_only=False).reshape(-1, *fixed)
    return np.where(_missing(cells), filler.as_py(), plain) if cells.null_count else plain


def _lengths(cells: pa.Array) -> np.ndarray:
    return pc.list_value_length(cells).fill_null(0).to_numpy()


def _missing(cells: pa.Array) -> np.ndarray:
    fixed = _fixed_axes(cells)
    elements = leaves(cells).is_null().to_numpy(zero_copy_only=False).reshape(-1, *fixed)
    if is_sequence(cells.type):  # a missing sequence has no elements
        return elements
    rows = cells.is_null().to_numpy(zero_copy_only=False).reshape(-1, *[1] * len(fixed))
    return elements | rows


def _fixed_axes(cells: pa.Array) -> list[int]:
    shape, _ = shape_of(cells.type)
    return [size for size in shape if size is not None]
