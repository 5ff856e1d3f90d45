"""The images that a column names or holds."""

import os
import re
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.data.cells import is_text
from streamrun.data.column import Column
from streamrun.errors import Mistake, shown
from streamrun.formats.arrow import leaves, shape_of

T = TypeVar("T")
File = str | bytes

_SLOT = re.compile(r"\{(?::0(\d{1,2})d?)?\}")


def holds_arrays(column: Column) -> bool:
    shape, leaf = shape_of(column.type)
    if len(shape) == 1 and pa.types.is_uint8(leaf):  # the bytes of a file, as a TFRecord's schema may declare them
        return False
    return bool(shape) and (pa.types.is_integer(leaf) or pa.types.is_floating(leaf) or pa.types.is_boolean(leaf))


def arrays_of(column: Column) -> np.ndarray:
    """The column's arrays, shaped (rows, channels, height, width)."""
    shape = tuple(size for size in column.shape if size is not None)
    if len(shape) not in (2, 3) or shape != column.shape:
        raise Mistake(f"needs arrays of height and width, and column '{column.name}' holds {column.type}.")
    pixels = leaves(column.raw()).to_numpy(zero_copy_only=False)
    if pixels.dtype.kind not in "uib":
        finite = np.isfinite(pixels.astype(np.float32, copy=False))
        if not finite.all():
            raise column.mistake(int(finite.argmin()), "holds a missing or infinite value.", of_element=True)
    pixels = pixels.reshape(-1, *shape)
    if len(shape) == 2:
        return pixels[:, None]
    has_channels_last = shape[2] < min(5, shape[0])
    return pixels.transpose(0, 3, 1, 2) if has_channels_last else pixels


class ImageFiles:
    """Finds the file of each cell, and runs a function once for each file."""

    def __init__(self, template: str | None, folder: Path | None) -> None:
        if template is not None and len(_SLOT.findall(template)) != 1:
            raise Mistake("'template' needs one {} for the cell, as in images/{}.png. {:06} pads it with zeros.")
        self.template, self.folder = template, folder
        self._lock = threading.Lock()  # chunks take turns, or two could decode one path. Each uses every core.
        self._repeated: dict[tuple[int, str], pa.Array] = {}  # the cells that occur twice in a source's column
        self._spill_file: IO[bytes] | None = None  # their pixels wait on disk for later chunks
        self._spilled: dict[File, int] = {}  # where in that file

    def paths(self, column: Column) -> list[str]:
        """The files that a column names. There are none if it holds the images itself."""
        return list(dict.fromkeys(map(str, self._files(column)))) if self._names_files(column) else []

    def each(self, function: Callable[[File], T], column: Column) -> list[T]:
        files = self._files(column)
        found = self._run(function, column, files, list(dict.fromkeys(files)))
        return [found[file] for file in files]

    def pixels(self, decode: Callable[[File], np.ndarray], column: Column) -> np.ndarray:
        """Like `each`, and a path that an earlier chunk had is not decoded again either."""
        files = self._files(column)
        with self._lock:
            new = [file for file in dict.fromkeys(files) if file not in self._spilled]
            found = self._run(decode, column, files, new)
            for index in self._repeats(column):
                if files[index] not in self._spilled:
                    self._spill(files[index], found[files[index]])
            found |= {file: self._read_back(file) for file in set(files) - found.keys()}
        return np.stack([found[file] for file in files])

    def _names_files(self, column: Column) -> bool:
        kind = column.type
        names = not column.shape and (is_text(kind) or pa.types.is_integer(kind))
        if not names and (self.template or self.folder):
            raise Mistake(f"'template' and 'folder' have no effect: column '{column.name}' holds no names of files.")
        return names

    def _files(self, column: Column) -> list[File]:
        names = self._names_files(column)
        if names:
            cells = column.text().to_pylist()
        elif len(column.shape) == 1 and pa.types.is_uint8(column.type.value_type):
            cells = [cell.values.to_numpy().tobytes() if cell.is_valid else None for cell in column.raw()]
        else:
            cells = column.raw().to_pylist()
        for index, cell in enumerate(cells):
            if cell is None:
                raise column.mistake(index, "should hold an image, and is empty.")
            if not names and not isinstance(cell, bytes):
                raise Mistake(f"needs arrays, paths or bytes, and column '{column.name}' holds {column.type}.")
        if not names:
            return cells
        return [os.path.join(self.folder or column.folder(i), self._filled(cell)) for i, cell in enumerate(cells)]

    def _filled(self, cell: str) -> str:
        name = _SLOT.sub(lambda slot: cell.strip().zfill(int(slot[1] or 0)), self.template or "{}")
        return name.replace("\\", "/")

    def _run(self, function: Callable[[File], T], column: Column, files: list[File], todo: list[File]) -> dict[File, T]:
        from streamrun.data import pictures

        try:
            return dict(zip(todo, pictures.read_all(function, todo), strict=True))
        except pictures.Unreadable as error:
            file = todo[error.index]
            what = f"names {shown(Path(file))}, which" if isinstance(file, str) else "holds an image that"
            raise column.mistake(files.index(file), f"{what} cannot be read: {error}.") from None

    def _repeats(self, column: Column) -> np.ndarray:
        """The rows whose cell occurs again in their source."""
        if not self._names_files(column):
            return np.empty(0, int)
        name, rows = column.parts[0]
        key = id(rows.source), name
        if key not in self._repeated:
            at_most_twice = []  # each chunk's cells once, and those that it repeats once more
            for chunk in rows.source.table.chunks(name):
                counts = chunk.value_counts()
                at_most_twice += [counts.field("values"), _repeated(counts)]
            self._repeated[key] = _repeated(pa.chunked_array(at_most_twice).value_counts())
        return np.flatnonzero(pc.is_in(column.raw(), self._repeated[key]).to_numpy(zero_copy_only=False))

    def _spill(self, file: File, pixels: np.ndarray) -> None:
        if self._spill_file is None:
            self._spill_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._spilled[file] = self._spill_file.seek(0, os.SEEK_END)
        np.save(self._spill_file, pixels)

    def _read_back(self, file: File) -> np.ndarray:
        assert self._spill_file
        self._spill_file.seek(self._spilled[file])
        return np.load(self._spill_file)


def _repeated(counts: pa.StructArray) -> pa.Array:
    return counts.field("values").filter(pc.greater(counts.field("counts"), 1))
