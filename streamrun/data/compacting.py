"""Makes a large file's text smaller as it is read: numbers are parsed, and repeated words become codes."""

from collections.abc import Container, Iterable, Iterator, Sequence

import pyarrow as pa

from streamrun.data import cells
from streamrun.data.dataset_config import Reading
from streamrun.files.parallel import in_order
from streamrun.formats.readers.headers import matched

_CODE_TYPE = pa.uint16()
_MOST_ROWS = 2**16  # in a batch, so that its codes fit that type
_FEWEST_ROWS = 2**12
_MOST_BYTES = 2**26
_REPEATS = 8  # the times that a value occurs, on average, in a column worth coding


class NotPlain(Exception):
    """A cell cannot be understood, or reported, without its text. The file is then read again without parsing."""


class Compactor:
    """Decides from the first batch which columns are `parsed` and which are `coded`, and converts every batch.

    Only `numeric` columns may lose their text. A first batch that is too short to show the decimal mark leaves every
    column as it is.
    """

    def __init__(self, first: pa.RecordBatch, reading: Reading, wanted: Sequence[str], numeric: Container[str]) -> None:
        self.missing, self.wanted = reading.missing, wanted
        self.top = pa.table(first.slice(0, cells.SAMPLE))
        has_points = reading.decimal == "." or (not reading.decimal and not cells.shows_commas(self.top))
        self.parsed: set[str] = set()
        self.coded: set[str] = set()
        if len(self.top) < cells.SAMPLE:
            return
        for name, column in self._named(first):
            if not cells.is_text(column.type):
                continue
            if has_points and name in numeric and self._are_plain(column):
                self.parsed.add(name)
            elif _REPEATS * len(column.unique()) <= len(column):
                self.coded.add(name)

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        if not self.parsed and not self.coded:
            return iter(batches)
        return in_order(self._compact, _shortened(batches))

    def _compact(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        columns = []
        for name, column in self._named(batch):
            if name in self.parsed:
                column = self._numbers(column)
            elif name in self.coded and cells.is_text(column.type):
                column = column.dictionary_encode().cast(pa.dictionary(_CODE_TYPE, column.type))
            columns.append(column)
        return pa.record_batch(columns, batch.schema.names)

    def _named(self, batch: pa.RecordBatch) -> Iterator[tuple[str, pa.Array]]:
        return zip(matched(batch.schema.names, self.wanted), batch.columns, strict=True)

    def _numbers(self, column: pa.Array) -> pa.Array:
        if not cells.is_text(column.type) or not cells.are_plain(column.cast(pa.string())):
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


def lengthened(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins short batches. A wide table comes a few rows at a time, and each column of a batch costs several calls."""
    waiting, rows, size = [], 0, 0
    for batch in batches:
        waiting.append(batch)
        rows += len(batch)
        size += batch.get_total_buffer_size()
        if rows >= _FEWEST_ROWS or size >= _MOST_BYTES:
            yield batch if len(waiting) == 1 else pa.concat_batches(waiting)
            waiting, rows, size = [], 0, 0
    if waiting:
        yield pa.concat_batches(waiting)


def _shortened(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for start in range(0, max(1, len(batch)), _MOST_ROWS):  # an empty batch still carries the schema
            yield batch.slice(start, _MOST_ROWS)
