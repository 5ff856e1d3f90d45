"""A source's cells. Large text is stored compactly, and comes back as it was typed."""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from streamrun.formats.arrow import whole


class Table:
    """A column of `stored` may be dictionary-coded. Those in `parsed` were text, and are stored as their numbers.

    `reread` gives the table with those as text, should anything ask for that after all.
    """

    def __init__(
        self, stored: pa.Table, parsed: Collection[str] = (), reread: Callable[[], "Table"] | None = None
    ) -> None:
        self.stored, self.parsed, self._reread = stored, parsed, reread
        self.column_names: list[str] = stored.column_names
        self.schema = pa.schema(
            field.with_type(pa.string() if field.name in parsed else decoded_type(field.type))
            for field in stored.schema
        )
        self._chunks: dict[str, tuple[list[pa.Array], np.ndarray]] = {}

    def __len__(self) -> int:
        return len(self.stored)

    def chunks(self, column: str) -> Iterator[pa.Array]:
        return map(decoded, self._holding(column).stored.column(column).chunks)

    def cell_bytes(self, column: str) -> float:
        """About what a cell takes once it is read."""
        top = self.stored.column(column).slice(0, 1000)
        return sum(decoded(chunk).nbytes for chunk in top.chunks) / max(1, len(top))

    def take(self, column: str, rows: np.ndarray) -> pa.Array:
        """The cells of these rows, in any order."""
        table, kind = self._holding(column), self.schema.field(column).type
        if (rows[1:] > rows[:-1]).all():
            return whole(pa.chunked_array(map(decoded, table._pieces(column, rows)), kind))
        order = np.argsort(rows)
        pieces = table._pieces(column, rows[order], distinct=False)
        return whole(pa.chunked_array(map(decoded, pieces), kind)).take(np.argsort(order))

    def codes(self, column: str, rows: np.ndarray) -> pa.DictionaryArray | None:
        """The cells of ascending rows as codes, if the column is coded and the rows outnumber its texts."""
        kind = self.stored.schema.field(column).type
        if not len(rows) or not pa.types.is_dictionary(kind):
            return None
        wide = pa.dictionary(pa.int32(), kind.value_type)
        coded = pa.concat_arrays([piece.cast(wide) for piece in self._pieces(column, rows)])
        return coded if len(coded.dictionary) <= len(rows) else None

    def numbers(self, column: str, rows: np.ndarray) -> np.ndarray:
        """The numbers of ascending rows in a `parsed` column."""
        return np.concatenate([np.empty(0), *self._pieces(column, rows)])

    def _pieces(self, column: str, rows: np.ndarray, distinct: bool = True) -> list[pa.Array]:
        """The stored cells of ascending rows, as an array for each chunk that holds some."""
        if column not in self._chunks:
            chunks = self.stored.column(column).chunks
            self._chunks[column] = chunks, np.cumsum([0, *map(len, chunks)])
        chunks, starts = self._chunks[column]
        edges = np.searchsorted(rows, starts.astype(rows.dtype))
        pieces = []
        for index in np.flatnonzero(np.diff(edges)).tolist():
            own, chunk, start = rows[edges[index] : edges[index + 1]], chunks[index], int(starts[index])
            is_run = distinct and own[-1] - own[0] == len(own) - 1
            pieces.append(chunk.slice(own[0] - start, len(own)) if is_run else whole(chunk).take(own - start))
        return pieces

    def _holding(self, column: str) -> "Table":
        """The table that has this column as it was typed."""
        return self._as_text if column in self.parsed else self

    @cached_property
    def _as_text(self) -> "Table":
        assert self._reread
        return self._reread()


def decoded(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def decoded_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind
