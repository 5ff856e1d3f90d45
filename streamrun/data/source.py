"""All the rows that a split's files hold, as one Arrow table."""

import bisect
import itertools
import os
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from streamrun.data import cells
from streamrun.data.compacting import Compactor, NotPlain, lengthened
from streamrun.data.dataset_config import Reading
from streamrun.data.joining import joined
from streamrun.data.table import Table
from streamrun.errors import STANDARD_INPUT, Mistake, Problem, shown
from streamrun.files import progress
from streamrun.files.cache import key_of
from streamrun.files.cached_arrays import LARGE_BYTES, Open, cached_arrays
from streamrun.files.code_version import code_version
from streamrun.files.fingerprints import fingerprint, fingerprint_options, marks_of
from streamrun.files.parallel import in_order
from streamrun.files.paths import expand, is_pattern, is_stream, spooled
from streamrun.formats.readers.headers import matched

_LARGE_IF_READ_ONCE = 2**29  # the cache then saves no time, only memory
_PACKED = (".gz", ".parquet", ".npz", ".xlsx")  # these decode to several times their size


class Source:
    is_large = False

    def __init__(
        self, reading: Reading, wanted: Sequence[str], numeric: Collection[str] = (), read_once: bool = False
    ) -> None:
        """`numeric` are those of the `wanted` columns of which only the numbers are."""
        self.reading, self.wanted = reading, wanted
        self._marks: dict[tuple[str, str | None], str | None] = {}
        self.digests: dict[int, tuple[Any, str]] = {}  # of row numbers, by the array's identity
        self.globbed: dict[Path, str] = {}  # the pattern that found a file
        self.files = {column: self._find(names) for column, names in reading.files.items()}
        self._all = [file for files in self.files.values() for file in files]
        packed = sum(file.stat().st_size * (4 if file.suffix.lower() in _PACKED else 1) for file in self._all)
        self._as_found = marks_of(map(os.stat, self._all))
        self.is_large = packed >= (_LARGE_IF_READ_ONCE if read_once else LARGE_BYTES)
        self.notes: list[str] = []
        self._starts: dict[str | None, list[int]] = {}  # the first row of each file
        self.spans: dict[Path, tuple[int, int]] = {}  # that, and the row after its last
        self.table = self._load(sorted(numeric) if self.is_large and None in self.files else [], self.notes)

    def _load(self, numeric: Sequence[str], notes: list[str]) -> Table:
        facts, parts = cached_arrays(
            "tables", lambda: key_of(self.key, numeric), partial(self._decode, numeric), self.is_large
        )
        notes += facts["notes"]
        self.separator: str | None = facts["separator"]
        content, offsets = pa.py_buffer(parts["tables"]), iter(facts["offsets"])
        tables = {}
        for column, files in self.files.items():
            read = {f: pa.ipc.open_stream(content[at:]).read_all() for f in files if (at := next(offsets)) is not None}
            if not read:
                raise Mistake(Problem("holds no rows.", shown(files[0])))
            notes += [f"{shown(file)} holds no rows." for file in files if file not in read]
            self._starts[column] = list(itertools.accumulate((len(read.get(f, ())) for f in files), initial=0))
            self.spans |= zip(files, itertools.pairwise(self._starts[column]), strict=True)
            named = [table.rename_columns(matched(table.column_names, self.wanted)) for table in read.values()]
            tables[column] = joined(list(read), named, self.reading.hooks.omits_missing)
        stored = tables[None] if None in tables else self._aligned(tables)
        self._top = pa.ipc.open_stream(pa.py_buffer(parts["top"])).read_all() if "top" in parts else stored
        return Table(stored, set(facts["parsed"]), partial(self._load, [], []))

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

    def locate(self, row: int, column: str | None = None) -> tuple[Path, int]:
        """The file that holds a cell, and the cell's row within that file."""
        column = column if column in self.files else next(iter(self.files))
        index = bisect.bisect_right(self._starts[column], row, hi=len(self.files[column])) - 1
        return self.files[column][index], row - self._starts[column][index]

    def place(self, row: int, column: str | None = None) -> str:
        file, row = self.locate(row, column)
        return self.reading.hooks.place(file, row, self.wanted)

    def decimal_mark(self, column: str, unshown: str | None = ".") -> str | None:
        if self.reading.decimal or (column in self.table.parsed and unshown):
            return self.reading.decimal or "."
        if (column, unshown) not in self._marks:
            self._marks[column, unshown] = cells.decimal_mark(self.table.chunks(column), self._top, unshown)
        return self._marks[column, unshown]

    @cached_property
    def _spool(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="streamrun-")

    def _find(self, names: Sequence[str]) -> list[Path]:
        found: dict[Path, Path] = {}
        takes_folder = self.reading.hooks.takes_folders
        for name in names:
            files = [spooled(name, Path(self._spool.name))] if is_stream(name) else expand(name, takes_folder)
            for file in files:
                if file.resolve() in found:
                    raise Mistake(f"names {shown(file)} twice, so its rows could be both trained on and held out.")
                found[file.resolve()] = file
            self.globbed |= dict.fromkeys(files, name) if is_pattern(name) else {}
        return list(found.values())

    def _decode(self, numeric: Sequence[str], open_part: Open) -> dict[str, Any]:
        stream = open_part("tables")
        try:
            offsets, compactor = self._write(stream, numeric)
        except NotPlain:
            stream.truncate(stream.seek(0))
            offsets, compactor = self._write(stream, [])
        if self.is_large and marks_of(map(os.stat, self._all)) != self._as_found:
            raise Mistake(Problem("changed while it was being read.", shown(self._all[0])))
        if compactor and (compactor.parsed or compactor.coded):
            with pa.ipc.new_stream(open_part("top"), compactor.top.schema) as writer:
                writer.write_table(compactor.top)
        return {
            "offsets": offsets,
            "parsed": sorted(compactor.parsed) if compactor else [],
            "notes": [f"{count:,} {what}." for what, count in self.reading.hooks.notes.items() if count],
            "separator": self.reading.hooks.found_separator,
        }

    def _write(self, stream: IO[bytes], numeric: Sequence[str]) -> tuple[list[int | None], Compactor | None]:
        """An Arrow stream for each file, so that no more than a few batches are ever in memory."""
        offsets, compactor = [], None
        title = f"Reading {shown(self._all[0])}{f' and {len(self._all) - 1:,} more' * bool(self._all[1:])}"
        with progress.task(title, len(self._all) if self._all[1:] else None, shown=self.is_large) as advance:
            for file in self._all:
                first = next(batches := lengthened(self._read(file)) if self.is_large else self._read(file), None)
                offsets.append(None if first is None else stream.tell())
                if first is None:  # jobs that write shards often leave some with only a header
                    if not file.stat().st_size:
                        raise Mistake(Problem("holds no rows.", shown(file)))
                    continue
                batches = itertools.chain([first], batches)
                if self.is_large:
                    compactor = compactor or Compactor(first, self.reading, self.wanted, set(numeric))
                    batches = compactor(batches)
                with pa.ipc.new_stream(stream, (first := next(batches)).schema) as writer:
                    for batch in itertools.chain([first], batches):
                        writer.write_batch(batch)
                advance(1)
        return offsets, compactor

    def _read(self, file: Path) -> Iterator[pa.RecordBatch]:
        schema = None
        with _unreadable(file):
            for batch in self.reading.reader.read(file, self.wanted):
                if not batch.schema.equals(schema := schema or batch.schema):
                    raise Mistake(Problem("its reader changed the columns midway.", shown(file)))
                yield batch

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
