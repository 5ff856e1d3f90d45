"""All the rows that a split's files hold, as one Arrow table."""

import bisect
import itertools
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from streamrun.config.tree import STANDARD_INPUT, shown
from streamrun.data import cells, progress
from streamrun.data.bundles import LARGE_BYTES, Open, bundle
from streamrun.data.cache import key_of
from streamrun.data.declaration import Reading
from streamrun.data.files import expand, is_pattern, is_stream, spooled
from streamrun.data.fingerprints import fingerprint, fingerprint_options, marks_of
from streamrun.data.joining import joined
from streamrun.data.parallel import in_order
from streamrun.data.parsed import Parsed
from streamrun.data.readers.headers import matched
from streamrun.data.versions import code_version
from streamrun.errors import Mistake, Problem

_LARGE_IF_READ_ONCE = 2**29  # the cache then saves no time, only memory
_PACKED = (".gz", ".parquet", ".npz", ".xlsx")  # these decode to several times their size


class Source:
    is_large = False

    def __init__(self, reading: Reading, wanted: Sequence[str], read_once: bool = False) -> None:
        self.reading, self.wanted = reading, wanted
        self._marks: dict[tuple[str, str | None], str | None] = {}
        self.digests: dict[int, tuple[Any, str]] = {}  # of row numbers, by the array's identity
        self.globbed: dict[Path, str] = {}  # the pattern that found a file
        self.files = {column: self._find(names) for column, names in reading.files.items()}
        self._all = [file for files in self.files.values() for file in files]
        packed = sum(file.stat().st_size * (4 if file.suffix.lower() in _PACKED else 1) for file in self._all)
        self.is_large = packed >= (_LARGE_IF_READ_ONCE if read_once else LARGE_BYTES)
        facts, parts = bundle("tables", lambda: self.key, self._decode, self.is_large)
        self.notes: list[str] = list(facts["notes"])
        self.separator: str | None = facts["separator"]
        content, offsets = pa.py_buffer(parts["tables"]), iter(facts["offsets"])
        self._starts: dict[str | None, list[int]] = {}  # the first row of each file
        self.spans: dict[Path, tuple[int, int]] = {}  # that, and the row after its last
        tables = {}
        for column, files in self.files.items():
            read = {f: pa.ipc.open_stream(content[at:]).read_all() for f in files if (at := next(offsets)) is not None}
            if not read:
                raise Mistake(Problem("holds no rows.", shown(files[0])))
            self.notes += [f"{shown(file)} holds no rows." for file in files if file not in read]
            self._starts[column] = list(itertools.accumulate((len(read.get(f, ())) for f in files), initial=0))
            self.spans |= zip(files, itertools.pairwise(self._starts[column]), strict=True)
            named = [table.rename_columns(matched(table.column_names, wanted)) for table in read.values()]
            tables[column] = joined(list(read), named, getattr(reading.reader, "omits_missing", False))
        self.table: pa.Table = tables[None] if None in tables else self._aligned(tables)

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return dict(zip(map(_name, self._all), in_order(_fingerprint, self._all), strict=True))

    @cached_property
    def key(self) -> str:
        """All that the table depends on. Names count, since a reader may make a column of them."""
        reading, names = self.reading, [[column, *map(_name, files)] for column, files in self.files.items()]
        outside = fingerprint_options(reading.parameters.values())
        version = code_version(type(reading.reader))
        return key_of(version, names, self.fingerprints, reading.options, outside, sorted(self.wanted))

    @cached_property
    def parsed(self) -> Parsed:
        return Parsed(self.table)

    def locate(self, row: int, column: str | None = None) -> tuple[Path, int]:
        """The file that holds a cell, and the cell's row within that file."""
        column = column if column in self.files else next(iter(self.files))
        index = bisect.bisect_right(self._starts[column], row, hi=len(self.files[column])) - 1
        return self.files[column][index], row - self._starts[column][index]

    def place(self, row: int, column: str | None = None) -> str:
        file, row = self.locate(row, column)
        place = getattr(self.reading.reader, "place", None)
        return place(file, row, self.wanted) if place else f"{shown(file)} (row {row})"

    def decimal_mark(self, column: str, unshown: str | None = ".") -> str | None:
        if (column, unshown) not in self._marks:
            self._marks[column, unshown] = self.reading.decimal or cells.decimal_mark(self.table, column, unshown)
        return self._marks[column, unshown]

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

    def _decode(self, open_part: Open) -> dict[str, Any]:
        """Writes an Arrow stream for each file, so that no more than a few batches are ever in memory."""
        stream, offsets, before = open_part("tables"), [], marks_of(map(os.stat, self._all))
        title = f"Reading {shown(self._all[0])}{f' and {len(self._all) - 1:,} more' * bool(self._all[1:])}"
        with progress.task(title, len(self._all) if self._all[1:] else None, shown=self.is_large) as advance:
            for file in self._all:
                first = next(batches := self._read(file), None)
                offsets.append(None if first is None else stream.tell())
                if first is None:  # jobs that write shards often leave some with only a header
                    if not file.stat().st_size:
                        raise Mistake(Problem("holds no rows.", shown(file)))
                    continue
                with pa.ipc.new_stream(stream, first.schema) as writer:
                    for batch in itertools.chain([first], batches):
                        if not batch.schema.equals(first.schema):
                            raise Mistake(Problem("its reader changed the columns midway.", shown(file)))
                        writer.write_batch(batch)
                advance(1)
        if self.is_large and marks_of(map(os.stat, self._all)) != before:
            raise Mistake(Problem("changed while it was being read.", shown(self._all[0])))
        counted = getattr(self.reading.reader, "notes", {})
        notes = [f"{count:,} {what}." for what, count in counted.items() if count]
        return {"offsets": offsets, "notes": notes, "separator": getattr(self.reading.reader, "found_separator", None)}

    def _read(self, file: Path) -> Iterator[pa.RecordBatch]:
        with _unreadable(file):
            yield from self.reading.reader.read(file, self.wanted)

    def _aligned(self, tables: dict[str | None, pa.Table]) -> pa.Table:
        if len({len(table) for table in tables.values()}) > 1:
            counts = ", ".join(f"'{column}' has {len(table):,}" for column, table in tables.items())
            raise Mistake(f"aligned files need the same number of rows: {counts}.")
        return pa.table({column: table.column(0) for column, table in tables.items()})


def _name(file: Path) -> str:
    return "-" if file.name == STANDARD_INPUT else str(file)


def _fingerprint(file: Path) -> str:
    with _unreadable(file):
        return fingerprint(file)


@contextmanager
def _unreadable(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise Mistake(Problem(f"cannot be read: {getattr(error, 'strerror', None) or error}.", shown(file))) from None
