"""A column of some rows, read as the type that a component needs, with file and line for every cell."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.data import cells
from streamrun.data.dataset import Rows
from streamrun.errors import STANDARD_INPUT, Mistake, Problem
from streamrun.files.parallel import in_order
from streamrun.formats.arrow import is_sequence, leaves, shape_of

CHUNK_BYTES = 2**25
CHUNK_ROWS = 2**17

Result = TypeVar("Result")


class Column:
    """What an encoder reads its cells from.

    `fit` gets all training rows, and walks them with `map` or `chunks`. `encode` gets one chunk to read whole.
    """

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
            for chunk in chunks_of(rows, [name]):
                yield Column(name, [chunk], self.notes)

    def map(self, function: Callable[["Column"], Result]) -> Iterator[Result]:
        """The function's result for each chunk, in order, computed on every core."""
        return in_order(function, self.chunks())

    def raw(self) -> pa.Array:
        """The cells as the reader gave them."""
        arrays = [rows.source.table.take(name, rows.numbers) for name, rows in self.parts]
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays)

    def lengths(self) -> np.ndarray | None:
        """The number of items in each cell, if the cells are sequences."""
        if not is_sequence(self.type):
            return None
        return pc.list_value_length(self.raw()).fill_null(0).to_numpy()

    def text(self) -> pa.Array:
        """The elements of all cells as text, null where missing."""
        return self._as_text(leaves(self.raw()))

    def coded(self) -> tuple[list[str | None], np.ndarray]:
        """As `text`, in two parts: some texts, and each element's place among them. Not all of them need occur."""
        name, rows = self.parts[0]
        coded = rows.source.table.codes(name, rows.numbers) if len(self.parts) == 1 else None
        if coded is None:
            coded = self.text().dictionary_encode()
        texts = [*self._as_text(coded.dictionary).to_pylist(), None]
        return texts, coded.indices.fill_null(len(texts) - 1).to_numpy()

    @property
    def has_decimal_commas(self) -> bool:
        return all(rows.source.decimal_mark(name) == "," for name, rows in self.parts)

    def numbers(self, trained_on_commas: bool = False) -> np.ndarray:
        """The elements of all cells as float64, NaN where missing, shaped (rows or sequence items, *fixed axes).

        After training rows that had decimal commas, a file with nothing but the like of 1.234 is in doubt.
        """
        name, rows = self.parts[0]
        if name in rows.source.table.parsed and not trained_on_commas and len(self.parts) == 1:
            return rows.source.table.numbers(name, rows.numbers)
        mark = rows.source.decimal_mark(name, None if trained_on_commas else ".")
        try:
            values = cells.as_numbers(leaves(self.raw()), rows.source.reading.missing, mark)
        except cells.BadCell as bad:
            raise self.mistake(bad.index, str(bad), of_element=True) from None
        return values.reshape(-1, *(size for size in self.shape if size is not None))

    def counts(self) -> Counter[str | None]:
        """How often each text occurs. None counts the missing ones."""

        def of_chunk(chunk: Column) -> Iterator[tuple[str | None, int]]:
            texts, places = chunk.coded()
            return zip(texts, np.bincount(places, minlength=len(texts)).tolist(), strict=True)

        counts: Counter[str | None] = Counter()
        for text, count in itertools.chain.from_iterable(self.map(of_chunk)):
            if count:
                counts[text] += count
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
            lengths = self.lengths()
            if lengths is not None:
                index = int(np.searchsorted(np.cumsum(lengths), index, side="right"))
        name, rows, number = self._find(index)
        return Mistake(Problem(f"column '{name}' {message}", rows.source.place(number, name)))

    def _as_text(self, elements: pa.Array) -> pa.Array:
        _, rows = self.parts[0]
        try:
            return cells.as_text(elements, rows.source.reading.missing)
        except cells.BadCell as bad:
            raise self.mistake(bad.index, str(bad), of_element=True) from None

    def _find(self, index: int) -> tuple[str, Rows, int]:
        for name, rows in self.parts:
            if index < rows.size:
                return name, rows, int(rows.numbers[index])
            index -= rows.size
        raise IndexError(index)


def chunks_of(rows: Rows, columns: Sequence[str], most: int = CHUNK_ROWS) -> Iterator[Rows]:
    """The rows in runs small enough to hold those columns in memory."""
    table = rows.source.table
    row_bytes = sum(table.cell_bytes(name) for name in columns)
    size = max(1, min(most, int(CHUNK_BYTES / max(row_bytes, 1))))
    return (rows.taking(slice(start, start + size)) for start in range(0, rows.size, size))
