"""Readers turn one file into Arrow batches.

A reader is a class whose keyword-only arguments are its options, listed in its module's `__all__`.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Protocol

import pyarrow as pa


class Reader(Protocol):
    """A reader may also have `place(file, row, wanted)`, which gives `file:line` for the 0-based data row.

    With `omits_missing = True`, a column that one of a split's files lacks is missing in its rows. `overlap` is the
    number of rows on either side that share content with a row, which no split may then separate from it.
    """

    extensions: ClassVar[tuple[str, ...]]

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """`wanted` holds the column names that the config uses. Some may belong to other data sets."""
