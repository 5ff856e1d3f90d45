"""A column of some rows, read as the type that a component needs, with file and line for every cell."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.config.tree import STANDARD_INPUT
from streamrun.data import cells
from streamrun.data.arrow import is_sequence, leaves, shape_of, whole
from streamrun.data.dataset import Rows
from streamrun.data.parallel import in_order
from streamrun.errors import Mistake, Problem

CHUNK_BYTES = 2**25
CHUNK_ROWS = 2**17
DENSE_FROM_ROWS = 2**12

Result = TypeVar("Result")


class Column:
    """`fit` gets all training rows, and walks them with `map` or `chunks`. `encode` gets one chunk to read whole."""

    def __init__(self, name: str, parts: Sequence[Rows], notes: Counter[str] | None = None) -> None:
        self.name = name
        self.parts = [(name, rows) for rows in parts]
        self.notes: Counter[str] = Counter() if notes is None else notes

    def __len__(self) -> int:
        return sum(rows.size for _, rows in self.parts)

    def __add__(self, other: "Column") -> "Column":
        """This column's rows followed by the other's."""
        joined = Column(self.name, [], self.notes)
        joined.parts = self.parts + other.parts
        return joined

    @property
    def type(self) -> pa.DataType:
        name, rows = self.parts[0]
        return rows.source.table.schema.field(name).type

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A cell's shape: () for a single value, and None for an axis of uneven length."""
        return shape_of(self.type)[0]

    def chunks(self) -> Iterator["Column"]:
        for name, rows in self.parts:
            yield from (Column(name, [chunk], self.notes) for chunk in chunks_of(rows, [name]))

    def map(self, function: Callable[["Column"], Result]) -> Iterator[Result]:
        """The function's result for each chunk, in order, computed on every core."""
        return in_order(function, self.chunks())

    def raw(self) -> pa.Array:
        """The cells as the reader gave them."""
        arrays = [take(rows, name) for name, rows in self.parts]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def lengths(self) -> np.ndarray | None:
        """The number of items in each cell, if the cells are sequences."""
        return pc.list_value_length(self.raw()).fill_null(0).to_numpy() if is_sequence(self.type) else None

    def text(self) -> pa.Array:
        """The elements of all cells as text, null where missing."""
        try:
            return cells.as_text(leaves(self.raw()), self.parts[0][1].source.reading.missing)
        except cells.BadCell as bad:
            raise self.mistake(bad.index, str(bad), of_element=True) from None

    @property
    def has_decimal_commas(self) -> bool:
        return all(rows.source.decimal_mark(name) == "," for name, rows in self.parts)

    def numbers(self, trained_on_commas: bool = False) -> np.ndarray:
        """The elements of all cells as float64, NaN where missing, shaped (rows or sequence items, *fixed axes).

        After training rows that had decimal commas, a file with nothing but the like of 1.234 is in doubt.
        """
        name, rows = self.parts[0]
        spelling = rows.source.reading.missing, rows.source.decimal_mark(name, None if trained_on_commas else ".")
        is_dense = rows.size >= DENSE_FROM_ROWS and rows.numbers[-1] - rows.numbers[0] < 4 * rows.size
        if rows.source.is_large and is_dense and not self.parts[1:] and cells.is_text(self.type):
            with suppress(cells.BadCell):  # which may lie in a row that is not ours
                return rows.source.parsed.take(name, rows.numbers, lambda text: cells.as_numbers(text, *spelling))
        try:
            values = cells.as_numbers(leaves(self.raw()), *spelling)
        except cells.BadCell as bad:
            raise self.mistake(bad.index, str(bad), of_element=True) from None
        return values.reshape(-1, *(size for size in self.shape if size is not None))

    def counts(self) -> Counter[str | None]:
        """How often each text occurs. None counts the missing ones."""
        counts: Counter[str | None] = Counter()
        for found in self.map(lambda chunk: chunk.text().value_counts()):
            counts.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
        return counts

    def folder(self, index: int) -> Path:
        """The folder of the file that holds a cell, from which a path in it starts."""
        name, rows, number = self._find(index)
        file = rows.source.locate(number, name)[0]
        return Path.cwd() if file.name == STANDARD_INPUT else file.parent

    def note(self, count: int, what: str) -> None:
        """Has the log say, once for the split, that so many cells are `what`."""
        if count:
            self.notes[f"in '{self.name}' {what}"] += int(count)

    def mistake(self, index: int, message: str, *, of_element: bool = False) -> Mistake:
        """An error at a cell, or at the cell that holds an element of `text()`."""
        if of_element:
            index //= int(np.prod([size for size in self.shape if size is not None]))
            if (lengths := self.lengths()) is not None:
                index = int(np.searchsorted(np.cumsum(lengths), index, side="right"))
        name, rows, number = self._find(index)
        return Mistake(Problem(f"column '{name}' {message}", rows.source.place(number, name)))

    def _find(self, index: int) -> tuple[str, Rows, int]:
        for name, rows in self.parts:
            if index < rows.size:
                return name, rows, int(rows.numbers[index])
            index -= rows.size
        raise IndexError(index)


def take(rows: Rows, column: str) -> pa.Array:
    # Slicing first keeps the cost to the stretch of the table that the rows lie in.
    first, last = (int(rows.numbers[0]), int(rows.numbers[-1])) if rows.size else (0, -1)
    stretch = rows.source.table.column(column).slice(first, last + 1 - first)
    if len(stretch) == rows.size:
        return whole(stretch)
    chosen = np.zeros(len(stretch), bool)
    chosen[rows.numbers.astype(np.intp) - first] = True
    if not shape_of(stretch.type)[0]:
        return whole(stretch.filter(chosen))
    masks = np.split(chosen, np.cumsum([len(chunk) for chunk in stretch.chunks])[:-1])
    return whole(
        pa.chunked_array([whole(c).filter(m) for c, m in zip(stretch.chunks, masks, strict=True)], stretch.type)
    )


def chunks_of(rows: Rows, columns: Sequence[str], most: int = CHUNK_ROWS) -> Iterator[Rows]:
    """The rows in runs small enough to hold those columns in memory."""
    table = rows.source.table
    row_bytes = sum(table.column(name).slice(0, 1000).nbytes for name in columns) / max(1, min(1000, len(table)))
    size = max(1, min(most, int(CHUNK_BYTES / max(row_bytes, 1))))
    return (rows.taking(slice(start, start + size)) for start in range(0, rows.size, size))
