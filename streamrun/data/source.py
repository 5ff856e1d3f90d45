"""All the rows that a split's files hold, as one Arrow table."""

import bisect
import itertools
import tempfile
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from streamrun.config.tree import shown
from streamrun.data import cells
from streamrun.data.declaration import Reading
from streamrun.data.files import expand, is_pattern, is_stream, spooled
from streamrun.data.fingerprints import fingerprint
from streamrun.data.joining import joined
from streamrun.data.readers.headers import matched
from streamrun.errors import Mistake, Problem


class Source:
    def __init__(self, reading: Reading, wanted: Sequence[str]) -> None:
        self.reading, self.wanted = reading, wanted
        self._marks: dict[str, str | None] = {}
        self.globbed: dict[Path, str] = {}  # the pattern that found a file
        self.files = {column: self._find(names) for column, names in reading.files.items()}
        self._starts: dict[str | None, list[int]] = {}  # the first row of each file
        tables = {column: self._read_all(column) for column in self.files}
        self.table: pa.Table = tables[None] if None in tables else self._aligned(tables)
        self.notes = [f"{count:,} {what}." for what, count in getattr(reading.reader, "notes", {}).items() if count]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {str(file): fingerprint(file) for files in self.files.values() for file in files}

    def locate(self, row: int, column: str | None = None) -> tuple[Path, int]:
        """The file that holds a cell, and the cell's row within that file."""
        column = column if column in self.files else next(iter(self.files))
        index = bisect.bisect_right(self._starts[column], row) - 1
        return self.files[column][index], row - self._starts[column][index]

    def place(self, row: int, column: str | None = None) -> str:
        file, row = self.locate(row, column)
        place = getattr(self.reading.reader, "place", None)
        return place(file, row, self.wanted) if place else f"{shown(file)} (row {row})"

    def decimal_mark(self, column: str) -> str | None:
        if column not in self._marks:
            self._marks[column] = self.reading.decimal or cells.decimal_mark(self.table, column)
        return self._marks[column]

    def span(self, file: Path) -> tuple[int, int]:
        """The first row of a file, and the one after its last."""
        column = next(column for column, files in self.files.items() if file in files)
        index = self.files[column].index(file)
        return self._starts[column][index], [*self._starts[column], len(self.table)][index + 1]

    @cached_property
    def _spool(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="streamrun-")

    def _find(self, names: Sequence[str]) -> list[Path]:
        found: dict[Path, Path] = {}
        for name in names:
            takes_folder = "/" in self.reading.reader.extensions
            files = [spooled(name, Path(self._spool.name))] if is_stream(name) else expand(name, takes_folder)
            for file in files:
                if file.resolve() in found:
                    raise Mistake(f"names {shown(file)} twice, so its rows could be both trained on and held out.")
                found[file.resolve()] = file
            self.globbed |= dict.fromkeys(files, name) if is_pattern(name) else {}
        return list(found.values())

    def _read_all(self, column: str | None) -> pa.Table:
        files = self.files[column]
        tables = [self._read(file) for file in files]
        self._starts[column] = list(itertools.accumulate(map(len, tables[:-1]), initial=0))
        return joined(files, tables)

    def _read(self, file: Path) -> pa.Table:
        try:
            batches = list(self.reading.reader.read(file, self.wanted))
        except (OSError, EOFError, zlib.error) as error:
            raise Mistake(
                Problem(f"cannot be read: {getattr(error, 'strerror', None) or error}.", shown(file))
            ) from None
        if not batches:
            raise Mistake(Problem("holds no rows.", shown(file)))
        return pa.Table.from_batches(batches).rename_columns(matched(batches[0].schema.names, self.wanted))

    def _aligned(self, tables: dict[str | None, pa.Table]) -> pa.Table:
        if len({len(table) for table in tables.values()}) > 1:
            counts = ", ".join(f"'{column}' has {len(table):,}" for column, table in tables.items())
            raise Mistake(f"aligned files need the same number of rows: {counts}.")
        return pa.table({column: table.column(0) for column, table in tables.items()})
