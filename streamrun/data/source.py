"""All the rows that a split's files hold, as one Arrow table."""

import bisect
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from streamrun.config.tree import shown
from streamrun.data.declaration import Reading
from streamrun.data.files import expand, fingerprint
from streamrun.errors import Mistake, Problem


class Source:
    def __init__(self, reading: Reading, wanted: Sequence[str]) -> None:
        self.reading, self.wanted = reading, wanted
        self.files = {column: [f for name in names for f in expand(name)] for column, names in reading.files.items()}
        self._starts: dict[str | None, list[int]] = {}  # the first row of each file
        tables = {column: self._read_all(column) for column in self.files}
        self.table: pa.Table = tables[None] if None in tables else self._aligned(tables)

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

    def _read_all(self, column: str | None) -> pa.Table:
        files = self.files[column]
        tables = [self._read(file) for file in files]
        self._starts[column] = [0]
        for file, table in zip(files, tables, strict=True):
            self._starts[column].append(self._starts[column][-1] + len(table))
            if odd := set(table.column_names) ^ set(tables[0].column_names):
                raise Mistake(Problem(f"its columns differ from {shown(files[0])}'s in '{min(odd)}'.", shown(file)))
        self._starts[column].pop()
        return pa.concat_tables(tables, promote_options="permissive")

    def _read(self, file: Path) -> pa.Table:
        try:
            batches = list(self.reading.reader.read(file, self.wanted))
        except (OSError, EOFError, zlib.error) as error:
            raise Mistake(
                Problem(f"cannot be read: {getattr(error, 'strerror', None) or error}.", shown(file))
            ) from None
        if not batches:
            raise Mistake(Problem("holds no rows.", shown(file)))
        return pa.Table.from_batches(batches)

    def _aligned(self, tables: dict[str | None, pa.Table]) -> pa.Table:
        if len({len(table) for table in tables.values()}) > 1:
            counts = ", ".join(f"'{column}' has {len(table):,}" for column, table in tables.items())
            raise Mistake(f"aligned files need the same number of rows: {counts}.")
        return pa.table({column: table.column(0) for column, table in tables.items()})
