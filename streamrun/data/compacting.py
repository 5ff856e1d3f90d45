"""Makes a large file's text smaller as it is read: numbers are parsed, and repeated words become codes."""

from collections.abc import Container, Iterable, Iterator, Sequence

import pyarrow as pa

from streamrun.data import cells
from streamrun.data.declaration import Reading
from streamrun.data.parallel import in_order
from streamrun.data.readers.headers import matched

_CODE, _CODES = pa.uint16(), 2**16
_REPEATS = 8  # the times that a value occurs, on average, in a column worth coding


class NotPlain(Exception):
    """A cell whose meaning, or whose message, needs its text."""


class Compactor:
    """The first batch decides for all, by the names that the config uses. Only `numeric` columns lose their text."""

    def __init__(self, first: pa.RecordBatch, reading: Reading, wanted: Sequence[str], numeric: Container[str]) -> None:
        self.missing, self.wanted = reading.missing, wanted
        self.top = pa.table(first.slice(0, cells.SAMPLE))
        has_points = reading.decimal == "." or (not reading.decimal and not cells.shows_commas(self.top))
        self.parsed: list[str] = []
        self.coded: set[str] = set()
        for name, column in self._named(first):
            if not cells.is_text(column.type):
                continue
            if has_points and name in numeric and self._are_plain(column):
                self.parsed.append(name)
            elif _REPEATS * len(column.unique()) <= len(column):
                self.coded.add(name)

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if not self.parsed and not self.coded:
            return iter(batches)
        short = (batch.slice(start, _CODES) for batch in batches for start in range(0, len(batch) or 1, _CODES))
        return in_order(self._compact, short)

    def _compact(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = []
        for name, column in self._named(batch):
            if name in self.parsed:
                column = self._numbers(column)
            elif name in self.coded and cells.is_text(column.type):
                column = column.dictionary_encode().cast(pa.dictionary(_CODE, column.type))
            columns.append(column)
        return pa.record_batch(columns, batch.schema.names)

    def _named(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
        return zip(matched(batch.schema.names, self.wanted), batch.columns, strict=True)

    def _numbers(self, column: pa.Array) -> pa.Array:
        if not cells.is_text(column.type) or cells.holds(column.cast(pa.string()), ","):
            raise NotPlain
        try:
            return pa.array(cells.as_numbers(column, self.missing))
        except cells.BadCell:
            raise NotPlain from None

    def _are_plain(self, column: pa.Array) -> bool:
        try:
            self._numbers(column)
        except NotPlain:
            return False
        return True
