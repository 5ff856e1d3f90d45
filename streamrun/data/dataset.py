"""A named data set: its splits, each read when it is first asked for."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrun.data.declaration import DatasetConfig
from streamrun.data.source import Source
from streamrun.data.splits import rows_of
from streamrun.errors import Mistake, Problems


class Rows(NamedTuple):
    """Some rows of a source."""

    source: Source
    numbers: np.ndarray  # ascending

    @property
    def size(self) -> int:
        return len(self.numbers)

    def taking(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.source, self.numbers[which])

    def digest(self) -> str:
        """Equal for the same rows of files with the same content, wherever they lie."""
        digest = hashlib.sha256("".join(self.source.fingerprints.values()).encode())
        digest.update(np.ascontiguousarray(self.numbers, "<i8").data)
        return digest.hexdigest()


class Dataset:
    def __init__(self, config: DatasetConfig, wanted: Sequence[str], seed: int) -> None:
        self.config, self.name, self.wanted, self.seed = config, config.name, wanted, seed
        self.sources: dict[str, Source] = {}
        self._rows: dict[str, Rows] = {}

    def rows(self, split: str) -> Rows:
        if split not in self._rows:
            problems = Problems()
            with problems.collect(self.config.splits[split].place, self.config.splits[split].key):
                self._rows[split] = self._read(split)
            problems.raise_any()
        return self._rows[split]

    def owner(self, split: str) -> str:
        """The split whose files hold this one's rows."""
        return split if self.config.splits[split].reading else "train"

    def _read(self, split: str) -> Rows:
        owner = self.owner(split)
        if owner not in self.sources:
            reading = self.config.splits[owner].reading
            assert reading
            self.sources[owner] = Source(reading, self.wanted)
        rows = Rows(self.sources[owner], rows_of(self.config, split, self.sources[owner], self.seed))
        if not rows.size:
            raise Mistake(f"has no rows, of the {len(rows.source.table):,} that its files hold.")
        return rows
