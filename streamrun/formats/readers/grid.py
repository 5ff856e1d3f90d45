"""What delimited text and spreadsheets share: finding the header, and telling data rows from the others."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from streamrun.errors import Mistake, Problem, counted
from streamrun.formats.readers.headers import folded, matched, unique
from streamrun.formats.readers.text_blocks import is_filled

SAMPLE_ROWS = 50


class BadRow(Exception):
    """A row does not fit the table. The reader adds the file and line."""


class Fit(NamedTuple):
    """How well a row serves as the header. Greater is better."""

    matches: int  # its cells that are names which the config uses
    is_table: bool  # it has several cells, and most rows below have as many
    agreement: float  # the share of the rows below that have as many cells
    width: int


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(rows: Sequence[list[str]], wanted: Sequence[str], columns: list[str] | None) -> tuple[int | None, Fit]:
    """The index of the header among a file's first filled rows. With `columns` there may be none."""
    if not rows:
        return None, Fit(0, False, 0, 0)
    index: int | None
    if columns:
        index = _row_of_names(rows, set(map(folded, columns)))
        matches = 0 if index is None else len(rows[index])
        width = len(columns) if index is None else len(rows[index])
    else:
        index, matches = _likeliest_header(rows, set(map(folded, wanted)))
        width = len(rows[index])
    below = rows[index or 0 :]
    agreement = sum(len(row) == width for row in below) / len(below)
    return index, Fit(matches, width > 1 and agreement >= 0.5, agreement, width)


def _likeliest_header(rows: Sequence[list[str]], sought: set[str]) -> tuple[int, int]:
    """The first row with the most of the `sought` names, and how many it has.

    Between equals, one of the usual width wins, and then one that is at least half filled.
    """
    usual_width, _ = Counter(map(len, reversed(rows))).most_common(1)[0]
    scores = []
    for row in rows:
        matches = len(sought.intersection(map(folded, set(row)))) if sought else 0
        scores.append((matches, len(row) == usual_width, 2 * sum(map(bool, row)) >= len(row)))
        if scores[-1] == (len(sought), True, True):  # none can be better
            break
    best = max(scores)
    return scores.index(best), best[0]


def _row_of_names(rows: Sequence[list[str]], keys: set[str]) -> int | None:
    """A row, above any data, that holds nothing but names from `columns`: in any order, and perhaps not all."""
    fewest = min(2, len(keys), max(map(len, rows)))  # one name above wider rows is a title
    for index, row in enumerate(rows):
        names = set(map(folded, row))
        if len(row) >= fewest and len(names) == len(row) and names <= keys:
            return index
        if sum(map(bool, row)) >= len(keys):
            break
    return None


class Header:
    """The names of a table's columns, from its header row or from `columns`."""

    def __init__(self, row: list[str] | None, columns: list[str] | None, wanted: Sequence[str]) -> None:
        self.row = row
        written = matched([" ".join(cell.split()) for cell in row], columns or ()) if row else columns or []
        self.names = unique(name or f"column_{number}" for number, name in enumerate(written, 1))
        self.named = max((number for number, name in enumerate(written, 1) if name), default=0)  # up to the last name
        # Files that were put end to end hold the header again. These are the spellings of each of its cells.
        self._again: list[set[str]] = []
        if row and len(row) > 1:
            self._again = [
                {cell, cell.lower(), cell.upper(), cell.title(), f"\ufeff{cell}", f'\ufeff"{cell}"'} for cell in row
            ]
        used = set(map(folded, wanted))
        for name, count in Counter(written).items():
            if count > 1 and folded(name) in used and folded(f"{name}#2") not in used:
                raise BadRow(f"{count} columns are named '{name}'. Rename one, in the file or with 'columns'.")

    def fitted(self, cells: list[str], keep_blank: bool = False) -> list[str] | None:
        """A cell for each name, or None for a row that is no data: a blank one, or the header once more."""
        width = len(self.names)
        if is_blank(cells):
            return [""] * width if keep_blank else None
        if len(cells) == width:
            is_header = self._again and all(map(operator.contains, self._again, cells))
            return None if is_header else cells
        if len(cells) >= self.named and is_blank(cells[width:]):
            return (cells + [""] * width)[:width]
        expected = f"'columns' has {width}" if self.row is None else f"the header has {width}"
        raise BadRow(f"this row has {counted(len(cells), 'cell')}, and {expected}.")

    def data_of(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The rows that `fitted` would keep."""
        blank = (pc.invert(is_filled(cells)) for cells in batch.columns)
        again = (pc.is_in(cells, pa.array(own)) for cells, own in zip(batch.columns, self._again, strict=False))
        skipped = [rows for rows in map(_where_all, (blank, again)) if rows is not None]
        return batch.filter(pc.invert(functools.reduce(pc.or_, skipped))) if skipped else batch

    def batch(self, rows: Sequence[list[str]]) -> pa.RecordBatch:
        columns = zip(*rows, strict=True) if rows else [()] * len(self.names)
        return pa.record_batch([pa.array(cells, pa.string()) for cells in columns], self.names)


def without_totals(
    batches: Iterable[pa.RecordBatch], totals_row: bool | None, place: Callable[[int], str]
) -> Iterator[pa.RecordBatch]:
    """Drops the last row if told to. Untold, it refuses one that looks like the sum of the others."""
    last, count = None, 0
    for batch in filter(len, batches):
        if last is not None:
            yield last
        last, count = batch, count + len(batch)
    if last is None:
        return
    if totals_row is None and count > 2:
        cells = "|".join(filter(None, (column[-1].as_py().strip() for column in last.columns)))
        if re.fullmatch(r"((grand )?totals?|sum):?\|[-+\d.,| ]+", cells, re.IGNORECASE):
            message = "this looks like a row of totals. Set 'totals_row: true' to drop it, or false to keep it."
            raise Mistake(Problem(message, place(count - 1)))
    yield last[:-1] if totals_row else last


def _where_all(conditions: Iterable[pa.Array]) -> pa.Array | None:
    """The rows in which all hold, if there are any. The first nearly always settles it."""
    rows = None
    for condition in conditions:
        rows = condition if rows is None else pc.and_(rows, condition)
        if not rows.true_count:
            return None
    return rows
