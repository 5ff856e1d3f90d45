"""What a reader must offer, what it may offer, and the one place that finds out which it does."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol, runtime_checkable

import pyarrow as pa

from streamrun.errors import shown

FOLDER = "/"  # among a reader's extensions: it reads a folder, or an archive, as a whole


class Reader(Protocol):
    """All that a reader needs. The protocols below are optional, and none has to be inherited from."""

    extensions: ClassVar[tuple[str, ...]]

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """`wanted` holds the column names that the config uses. Some may belong to other data sets."""


@runtime_checkable
class LocatesRows(Protocol):
    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        """`file:line` of a data row, which counts from 0."""


@runtime_checkable
class OmitsMissing(Protocol):
    """If true, a column that one of a split's files lacks is missing in that file's rows, and is no error."""

    omits_missing: bool


@runtime_checkable
class OverlapsRows(Protocol):
    """The number of rows on either side that share content with a row. No split separates them from it."""

    overlap: int


@runtime_checkable
class KeepsNotes(Protocol):
    """Counts for the log, each under what was counted. They are taken after all files are read."""

    notes: Mapping[str, int]


@runtime_checkable
class ReadsAligned(Protocol):
    """Set to true where each file holds one column. The reader then keeps blank rows, so that files stay in step."""

    aligned: bool


@runtime_checkable
class FindsSeparator(Protocol):
    """The separator that is found in training is saved with the run, and handed to the reader of new rows."""

    found_separator: str | None
    trained_separator: str | None


class ReaderHooks:
    """The optional parts of a reader, with a default for each that it lacks."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def takes_folders(self) -> bool:
        return FOLDER in self._reader.extensions

    @property
    def omits_missing(self) -> bool:
        return isinstance(self._reader, OmitsMissing) and self._reader.omits_missing

    @property
    def overlap(self) -> int:
        return self._reader.overlap if isinstance(self._reader, OverlapsRows) else 0

    @property
    def notes(self) -> Mapping[str, int]:
        return self._reader.notes if isinstance(self._reader, KeepsNotes) else {}

    @property
    def finds_separator(self) -> bool:
        return isinstance(self._reader, FindsSeparator)

    @property
    def found_separator(self) -> str | None:
        return self._reader.found_separator if isinstance(self._reader, FindsSeparator) else None

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        if isinstance(self._reader, LocatesRows):
            return self._reader.place(file, row, wanted)
        return f"{shown(file)} (row {row})"

    def set_aligned(self) -> None:
        if isinstance(self._reader, ReadsAligned):
            self._reader.aligned = True

    def set_trained_separator(self, separator: str | None) -> None:
        if isinstance(self._reader, FindsSeparator):
            self._reader.trained_separator = separator
