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
from streamrun.formats.arrow import is_sequence, leaves, shape_of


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
    fixed = tuple(size for size in shape if size is not None)

    def add(name: str, convert: Callable[[pa.Array], np.ndarray]) -> None:
        def parts() -> Iterator[np.ndarray]:
            return (convert(spilled.get_batch(index).column(0)) for index in range(spilled.num_record_batches))

        found = [(part.dtype, part.shape) for part in parts()]
        dtype = max((dtype for dtype, _ in found), key=lambda dtype: dtype.itemsize)
        total = (sum(shape[0] for _, shape in found), *found[0][1][1:])
        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": total})
            for part in parts():
                member.write(part.astype(dtype, copy=False).tobytes())

    def missing(array: pa.Array) -> np.ndarray:
        marks = leaves(array).is_null().to_numpy(zero_copy_only=False).reshape(-1, *fixed)
        rows = array.is_null().to_numpy(zero_copy_only=False).reshape(-1, *[1] * len(fixed))
        return marks if is_sequence(field.type) else marks | rows

    def values(array: pa.Array) -> np.ndarray:
        elements = leaves(array)
        if not (pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf)):
            cells = (elements if "binary" in str(leaf) else elements.cast(pa.string())).fill_null("").to_pylist()
            return np.array(cells, bytes if "binary" in str(leaf) else str).reshape(-1, *fixed)
        filler = pa.scalar(np.nan if pa.types.is_floating(leaf) else 0).cast(leaf)
        plain = elements.fill_null(filler).to_numpy(zero_copy_only=False).reshape(-1, *fixed)
        return np.where(missing(array), filler.as_py(), plain) if array.null_count else plain

    add(field.name, values)
    if is_sequence(field.type):
        add(f"{field.name}.lengths", lambda array: pc.list_value_length(array).fill_null(0).to_numpy())
    if any(missing(spilled.get_batch(index).column(0)).any() for index in range(spilled.num_record_batches)):
        add(f"{field.name}.missing", missing)
