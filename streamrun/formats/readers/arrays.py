"""Readers of arrays whose first axis is the row. They hold one block at a time, and trust no size in a header."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from lzma import LZMAError
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import pyarrow as pa

from streamrun.errors import Mistake, Problem, shown, suggest
from streamrun.files.paths import open_bytes
from streamrun.formats.arrow import as_sequences, from_numpy

__all__ = ["Idx", "Npy", "Npz"]

BLOCK_BYTES = 2**24
MAX_AXES = 16

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


class Idx:
    """The format of MNIST. A file is one column: name it in `files`, or use it as `values`."""

    extensions = (".idx", "-ubyte")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with open_bytes(file) as stream:
            magic = stream.read(4)
            if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_TYPES or not magic[3]:
                raise Mistake(Problem("this is not an IDX file: its first four bytes are wrong.", shown(file)))
            dtype, axes = np.dtype(_IDX_TYPES[magic[2]]), magic[3]
            sizes = stream.read(4 * axes)
            if len(sizes) < 4 * axes:
                raise Mistake(Problem(f"it ends within its header, at byte {4 + len(sizes)}.", shown(file)))
            yield from _Array(stream, shown(file), struct.unpack(f">{axes}I", sizes), dtype).batches()


class Npy:
    """One NumPy array, as the column `values`, or name it in `files`. Each field of a record array is a column."""

    extensions = (".npy",)

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with open_bytes(file) as stream:
            yield from _open_npy(stream, shown(file)).batches()


class Npz:
    """NumPy's archive. Each array is a column. `NAME.lengths` makes sequences of NAME, and `NAME.missing` marks gaps.

    arrays: The arrays to read, or a map from a column's name to its array, as in `{image: x_train}`. By default all.
    """

    extensions = (".npz",)

    def __init__(self, *, arrays: list[str] | dict[str, str] | None = None) -> None:
        self.arrays = {name: name for name in arrays} if isinstance(arrays, list) else arrays

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        try:
            with open_bytes(file) as stream, zipfile.ZipFile(stream) as archive, ExitStack() as opened:
                members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}

                def array(name: str) -> _Array:
                    return _open_npy(opened.enter_context(archive.open(members[name])), f"{shown(file)} ('{name}')")

                columns = {}
                for column, name in self._chosen(list(members), file).items():
                    values = array(name)
                    lengths, missing = (array(other) if other in members else None for other in _companions(name))
                    columns[column] = _Column(values, lengths, missing)
                yield from _side_by_side(columns, file)
        except (zipfile.BadZipFile, zlib.error, LZMAError, EOFError, OSError, RuntimeError, ValueError) as error:
            raise Mistake(Problem(f"cannot be read as npz: {error}.", shown(file))) from None

    def _chosen(self, names: list[str], file: Path) -> dict[str, str]:
        """The array to read for each column."""
        if not self.arrays:
            companions = {companion for name in names for companion in _companions(name)}
            return {name: name for name in names if name not in companions}
        absent = sorted(set(self.arrays.values()) - set(names))
        if absent:
            raise Mistake(Problem(f"it holds no array '{absent[0]}'.{suggest(absent[0], names)}", shown(file)))
        return self.arrays


class _Array:
    """An array that is read from a stream, some rows at a time."""

    def __init__(self, stream: IO[bytes], place: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.stream, self.place, self.shape, self.dtype = stream, place, shape, dtype
        self.row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.done = 0  # the rows that have been taken
        if dtype.hasobject:
            raise self.mistake("it holds pickled Python objects, which are never loaded. Save numbers or text.")
        if not shape:
            raise self.mistake("it is a single value, and needs rows. In an npz, 'arrays' chooses the others.")
        if len(shape) > MAX_AXES or shape[0] < 0 or any(size < 1 for size in shape[1:]) or not dtype.itemsize:
            raise self.mistake(f"it has the shape {list(shape)!s:.80}, and needs rows that hold values.")

    def take(self, rows: int) -> np.ndarray:
        content = self._bytes(rows * self.row_bytes)
        self.done += rows
        if self.done > self.shape[0] or (self.done == self.shape[0] and self.stream.read(1)):
            raise self.mistake(f"it goes on past the {self.shape[0]:,} rows that its header promises.")
        values = np.frombuffer(content, self.dtype).reshape(rows, *self.shape[1:])
        return values.astype(self.dtype.newbyteorder("="), copy=False)

    def batches(self) -> Iterator[pa.RecordBatch]:
        for rows in _block_sizes(self.shape[0], self.row_bytes):
            values = self.take(rows)
            fields = {name: values[name] for name in self.dtype.names} if self.dtype.names else {"values": values}
            yield pa.record_batch({name: self.arrow(field) for name, field in fields.items()})

    def arrow(self, values: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
        try:
            if values.dtype.kind == "S":  # Arrow would end each at its first zero byte
                values = values.astype(object)
            return from_numpy(values, missing)
        except (pa.ArrowException, UnicodeError):
            raise self.mistake(f"it holds {values.dtype}, which cannot be a column.") from None

    def mistake(self, message: str) -> Mistake:
        return Mistake(Problem(message, self.place))

    def _bytes(self, size: int) -> bytes:
        pieces, left = [], size
        while left and (piece := self.stream.read(min(left, BLOCK_BYTES))):
            pieces.append(piece)
            left -= len(piece)
        if left:
            whole = self.done + (size - left) // self.row_bytes
            raise self.mistake(f"it ends in row {whole:,}, and its header promises the shape {list(self.shape)}.")
        return b"".join(pieces)


class _Column:
    """An array of an npz file, with those that hold its sequences' lengths and mark its gaps."""

    def __init__(self, values: _Array, lengths: _Array | None, missing: _Array | None) -> None:
        self.values, self.lengths, self.missing = values, lengths, missing
        self.rows = (lengths or values).shape[0]
        if lengths and (len(lengths.shape) > 1 or lengths.dtype.kind not in "iu"):
            raise lengths.mistake("it should hold one whole number for each row.")
        if missing and (missing.shape != values.shape or missing.dtype != bool):
            raise missing.mistake("it should hold true or false for each element.")

    def take(self, rows: int) -> pa.Array:
        items = rows
        if self.lengths:
            lengths = self.lengths.take(rows).astype(np.int64)
            items, left = sum(lengths.tolist()), self.values.shape[0] - self.values.done
            if lengths.min() < 0 or items > left or (self.lengths.done == self.rows and items < left):
                raise self.lengths.mistake(f"the lengths do not add up to the {self.values.shape[0]:,} items.")
        array = self.values.arrow(self.values.take(items), self.missing.take(items) if self.missing else None)
        return as_sequences(array, lengths) if self.lengths else array


def _companions(name: str) -> tuple[str, str]:
    return f"{name}.lengths", f"{name}.missing"


def _side_by_side(columns: dict[str, _Column], file: Path) -> Iterator[pa.RecordBatch]:
    rows = max((column.rows for column in columns.values()), default=0)
    if any(column.rows != rows for column in columns.values()):
        counts = ", ".join(f"'{name}' has {column.rows:,}" for name, column in columns.items())
        raise Mistake(Problem(f"its arrays differ in their rows: {counts}. Choose some with 'arrays'.", shown(file)))
    total = sum(column.values.shape[0] * column.values.row_bytes for column in columns.values())
    for size in _block_sizes(rows, total // max(rows, 1)):
        yield pa.record_batch({name: column.take(size) for name, column in columns.items()})


def _block_sizes(rows: int, row_bytes: int) -> Iterator[int]:
    step = max(1, BLOCK_BYTES // max(row_bytes, 1))
    return (min(step, rows - start) for start in range(0, rows, step))


def _open_npy(stream: IO[bytes], place: str) -> _Array:
    try:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        # NumPy reads as long a header as the file claims, so it gets a copy of bounded length.
        length = stream.read(2 if is_version_1 else 4)
        header = io.BytesIO(length + stream.read(min(int.from_bytes(length, "little"), 2**16)))
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(header)
    except (ValueError, TypeError, SyntaxError, TokenError):
        raise Mistake(Problem("this is not a NumPy array: its header is wrong.", place)) from None
    array = _Array(stream, place, shape, dtype)
    if by_columns and len(shape) > 1:  # no row lies in one piece, so it is turned in memory
        turned = array.take(shape[0]).reshape(shape[::-1]).T
        return _Array(io.BytesIO(turned.tobytes()), place, shape, turned.dtype)
    return array
