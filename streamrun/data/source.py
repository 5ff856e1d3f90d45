"""All the rows that a split's files hold, as one Arrow table."""

import bisect
import itertools
import os
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from streamrun.data import cells
from streamrun.data.compacting import Compactor, NotPlain, lengthened
from streamrun.data.dataset_config import Reading
from streamrun.data.joining import joined
from streamrun.data.table import Table
from streamrun.errors import STANDARD_INPUT, Mistake, mistake_at, reason_of, shown
from streamrun.files import progress
from streamrun.files.cache import key_of
from streamrun.files.cached_arrays import LARGE_BYTES, Open, cached_arrays
from streamrun.files.code_version import code_version
from streamrun.files.fingerprints import change_stamps, fingerprint, fingerprint_options
from streamrun.files.parallel import in_order
from streamrun.files.paths import expand, is_pattern, is_stream, spooled
from streamrun.formats.readers.headers import matched

_LARGE_IF_READ_ONCE = 2**29  # the cache then saves no time, only memory
_PACKED = (".gz", ".parquet", ".npz", ".xlsx")  # these decode to several times their size


class Source:
    """Reads a split's files into a `table`, through the cache if they are large, and knows where each row came from."""

    is_large = False

    def __init__(
        self, reading: Reading, wanted: Sequence[str], numeric: Collection[str] = (), read_once: bool = False
    ) -> None:
        """`numeric` names the `wanted` columns whose text nothing needs, only their numbers."""
        self.reading, self.wanted = reading, wanted
        self._decimal_marks: dict[tuple[str, str | None], str | None] = {}
        self.digests: dict[int, tuple[Any, str]] = {}  # of row numbers, by the array's identity
        self.globbed: dict[Path, str] = {}  # the pattern that found a file
        self.files = {column: self._find(names) for column, names in reading.files.items()}
        self._all = [file for files in self.files.values() for file in files]
        self._stamps = change_stamps(map(os.stat, self._all))
        self.is_large = sum(map(_decoded_size, self._all)) >= (_LARGE_IF_READ_ONCE if read_once else LARGE_BYTES)
        self.notes: list[str] = []
        self._starts: dict[str | None, list[int]] = {}  # the first row of each file
        self.spans: dict[Path, tuple[int, int]] = {}  # that, and the row after its last
        parses_early = self.is_large and None in self.files
        self.table = self._load(sorted(numeric) if parses_early else [], self.notes)

    def _load(self, numeric: Sequence[str], notes: list[str]) -> Table:
        facts, parts = cached_arrays(
            "tables", lambda: key_of(self.key, numeric), partial(self._decode, numeric), self.is_large
        )
        notes += facts["notes"]
        self.separator: str | None = facts["separator"]
        content, offsets = pa.py_buffer(parts["tables"]), iter(facts["offsets"])
        tables = {}
        for column, files in self.files.items():
            read = {}
            for file in files:
                offset = next(offsets)
                if offset is not None:
                    read[file] = pa.ipc.open_stream(content[offset:]).read_all()
            if not read:
                raise mistake_at(files[0], None, "holds no rows.")
            notes += [f"{shown(file)} holds no rows." for file in files if file not in read]
            sizes = [len(read[file]) if file in read else 0 for file in files]
            self._starts[column] = list(itertools.accumulate(sizes, initial=0))
            self.spans |= zip(files, itertools.pairwise(self._starts[column]), strict=True)
            named = [table.rename_columns(matched(table.column_names, self.wanted)) for table in read.values()]
            tables[column] = joined(list(read), named, self.reading.hooks.omits_missing)
        stored = tables[None] if None in tables else self._aligned(tables)
        # The first rows as they were typed, which show the decimal mark.
        self._top = pa.ipc.open_stream(pa.py_buffer(parts["top"])).read_all() if "top" in parts else stored
        return Table(stored, set(facts["parsed"]), reread=partial(self._load, numeric=[], notes=[]))

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return dict(zip(map(_name, self._all), in_order(_fingerprint, self._all), strict=True))

    @cached_property
    def key(self) -> str:
        """All that the table depends on. Names count, since a reader may make a column of them."""
        reading = self.reading
        names = [[column, *map(_name, files)] for column, files in self.files.items()]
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
        """The mark that the config sets, or else the one that `cells.decimal_mark` finds."""
        if self.reading.decimal:
            return self.reading.decimal
        if column in self.table.parsed and unshown:
            return "."
        if (column, unshown) not in self._decimal_marks:
            self._decimal_marks[column, unshown] = cells.decimal_mark(self.table.chunks(column), self._top, unshown)
        return self._decimal_marks[column, unshown]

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
            if is_pattern(name):
                self.globbed |= dict.fromkeys(files, name)
        return list(found.values())

    def _decode(self, numeric: Sequence[str], open_part: Open) -> dict[str, Any]:
        """Writes the parts that `_load` reads, and returns the facts that go with them."""
        stream = open_part("tables")
        try:
            offsets, compactor = self._write(stream, numeric)
        except NotPlain:
            stream.seek(0)
            stream.truncate()
            offsets, compactor = self._write(stream, [])
        if self.is_large and change_stamps(map(os.stat, self._all)) != self._stamps:
            raise mistake_at(self._all[0], None, "changed while it was being read.")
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
        """Writes an Arrow stream for each file, a few batches at a time. A file without rows has the offset None."""
        offsets: list[int | None] = []
        compactor = None
        with self._progress() as advance:
            for file in self._all:
                batches = lengthened(self._read(file)) if self.is_large else self._read(file)
                first = next(batches, None)
                if first is None:  # jobs that write shards often leave some with only a header
                    if not file.stat().st_size:
                        raise mistake_at(file, None, "holds no rows.")
                    offsets.append(None)
                    continue
                batches = itertools.chain([first], batches)
                if self.is_large:
                    compactor = compactor or Compactor(first, self.reading, self.wanted, set(numeric))
                    batches = compactor(batches)
                offsets.append(stream.tell())
                _write_batches(stream, batches)
                advance(1)
        return offsets, compactor

    def _progress(self) -> AbstractContextManager[progress.Advance]:
        title = f"Reading {shown(self._all[0])}"
        if len(self._all) == 1:
            return progress.task(title, None, shown=self.is_large)
        return progress.task(f"{title} and {len(self._all) - 1:,} more", len(self._all), shown=self.is_large)

    def _read(self, file: Path) -> Iterator[pa.RecordBatch]:
        schema = None
        with _unreadable(file):
            for batch in self.reading.reader.read(file, self.wanted):
                schema = schema or batch.schema
                if not batch.schema.equals(schema):
                    raise mistake_at(file, None, "its reader changed the columns midway.")
                yield batch

    def _aligned(self, tables: dict[str | None, pa.Table]) -> pa.Table:
        if len({len(table) for table in tables.values()}) > 1:
            counts = ", ".join(f"'{column}' has {len(table):,}" for column, table in tables.items())
            raise Mistake(f"aligned files need the same number of rows: {counts}.")
        return pa.table({column: table.column(0) for column, table in tables.items()})


def _write_batches(stream: IO[bytes], batches: Iterator[pa.RecordBatch]) -> None:
    first = next(batches)
    with pa.ipc.new_stream(stream, first.schema) as writer:
        for batch in itertools.chain([first], batches):
            writer.write_batch(batch)


def _decoded_size(file: Path) -> int:
    """A rough guess, in bytes."""
    return file.stat().st_size * (4 if file.suffix.lower() in _PACKED else 1)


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
        raise mistake_at(file, None, f"cannot be read: {reason_of(error)}.") from None
