"""Readers of delimited text. Every cell stays text until a component says what it needs."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pydantic import Field

from streamrun.config.tree import shown
from streamrun.config.values import NonNegative
from streamrun.data.files import open_bytes
from streamrun.errors import Mistake, Problem

__all__ = ["Csv", "Tsv"]

Character = Annotated[str, Field(min_length=1, max_length=1)]


class Csv:
    """A table as delimited text.

    columns: Names for a file without a header.
    separator: By default the one that gives the columns that the config uses.
    quote: The quote character, or `none`.
    skip_rows: Lines to pass over at the top.
    """

    extensions: ClassVar[tuple[str, ...]] = (".csv",)
    separators = ",;\t|"

    def __init__(
        self,
        *,
        columns: list[str] | None = None,
        separator: Character | None = None,
        quote: Literal["none"] | Character = '"',
        skip_rows: NonNegative = 0,
    ) -> None:
        self.columns, self.separator, self.skip_rows = columns, separator, skip_rows
        self.quote = None if quote == "none" else quote

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        separator = self._separator(file, wanted)
        line, first = next(self._records(file, separator), (0, []))
        names = self.columns or [name.strip() for name in first]
        spaced = first[1:] and all(cell.startswith(" ") for cell in first[1:])
        try:
            with open_bytes(file) as stream:
                table = pyarrow.csv.read_csv(
                    stream,
                    pyarrow.csv.ReadOptions(column_names=names, skip_rows=self.skip_rows if self.columns else line),
                    pyarrow.csv.ParseOptions(
                        delimiter=separator, quote_char=self.quote or False, newlines_in_values=True
                    ),
                    pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
                )
        except pa.ArrowInvalid as error:
            raise Mistake(Problem(str(error), shown(file))) from None
        for batch in table.to_batches():
            yield pa.record_batch([pc.utf8_ltrim(cells, " ") for cells in batch.columns], names) if spaced else batch

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        records = self._records(file, self._separator(file, wanted))
        return f"{shown(file)}:{next(itertools.islice(records, row + (not self.columns), None))[0]}"

    def _separator(self, file: Path, wanted: Sequence[str]) -> str:
        def fit(separator: str) -> tuple[int, int]:
            _, cells = next(self._records(file, separator), (0, []))
            return len(cells) == len(self.columns) if self.columns else len(set(cells) & set(wanted)), len(cells)

        return self.separator or max(self.separators, key=fit)

    def _records(self, file: Path, separator: str) -> Iterator[tuple[int, list[str]]]:
        quoting: dict[str, Any] = {"quotechar": self.quote} if self.quote else {"quoting": csv.QUOTE_NONE}
        with io.TextIOWrapper(open_bytes(file), "utf-8-sig", "replace", newline="") as lines:
            reader = csv.reader(itertools.islice(lines, self.skip_rows, None), delimiter=separator, **quoting)
            yield from ((reader.line_num + self.skip_rows, cells) for cells in reader if cells)


class Tsv(Csv):
    """A table with tabs between its cells. The options are those of `csv`."""

    extensions = (".tsv", ".tab")
    separators = "\t"
