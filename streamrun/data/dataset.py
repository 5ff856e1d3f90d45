"""A named data set: its splits, each read when it is first asked for."""

import hashlib
import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from streamrun.data.dataset_config import DatasetConfig
from streamrun.data.source import Source
from streamrun.data.splits import divide
from streamrun.errors import Mistake, Problems, shown
from streamrun.files.cache import key_of
from streamrun.files.cached_arrays import Open, cached_arrays


class Rows(NamedTuple):
    """Some rows of a source."""

    source: Source
    numbers: np.ndarray  # ascending

    @property
    def size(self) -> int:
        return len(self.numbers)

    def taking(self, which: slice | np.ndarray) -> "Rows":
        return Rows(self.source, self.numbers[which])

    def within(self, file: Path) -> np.ndarray:
        """The numbers of the rows that one file holds, counted from that file's first row."""
        span = np.array(self.source.spans[file], self.numbers.dtype)
        start, stop = np.searchsorted(self.numbers, span)
        return self.numbers[start:stop] - span[0]

    def digest(self) -> str:
        """Equal for the same rows of files with the same content, wherever they lie."""
        return key_of(list(self.source.fingerprints.values()), self._numbers_digest())

    def key(self) -> str:
        """Equal for the same cells: the files, how they are read, and the rows."""
        return key_of(self.source.key, self._numbers_digest())

    def _numbers_digest(self) -> str:
        known = self.source.digests
        if id(self.numbers) not in known:
            known[id(self.numbers)] = self.numbers, digest_of(self.numbers)
        return known[id(self.numbers)][1]


class Dataset:
    def __init__(self, config: DatasetConfig, wanted: Mapping[str, bool], seed: int) -> None:
        """`wanted` holds the columns that the config uses, each with whether only its numbers are."""
        self.config, self.name = config, config.name
        self.seed = seed if config.split_settings.seed is None else config.split_settings.seed
        self.wanted = list(dict.fromkeys([*wanted, *config.columns]))
        self.numeric = [name for name, is_numeric in wanted.items() if is_numeric and name not in config.columns]
        self.sources: dict[str, Source] = {}
        self._rows: dict[str, Rows] = {}

    def rows(self, split: str) -> Rows:
        problems = Problems()
        with problems.collect(self.config.splits[split].place, self.config.splits[split].key):
            if split not in self._rows:
                self._read(self.owner(split))
            rows = self._rows[split]
            if not rows.size:
                raise Mistake(f"has no rows, of the {len(rows.source.table):,} that its files hold.")
        problems.raise_any()
        return rows

    def owner(self, split: str) -> str:
        """The split whose files hold this one's rows."""
        return split if self.config.splits[split].reading else "train"

    def _read(self, owner: str) -> None:
        reading = self.config.splits[owner].reading
        assert reading
        if owner not in self.sources:
            self.sources[owner] = Source(reading, self.wanted, self.numeric)
        found = self._divide(owner, self.sources[owner])
        for (name, rows), (other, others) in itertools.product(found.items(), self._rows.items()):
            _check_apart(name, rows, other, others)
        self._rows |= found

    def _divide(self, owner: str, source: Source) -> dict[str, Rows]:
        """The rows of each split in a source. Those of large data are cached, which also keeps them out of memory."""

        def make(open_part: Open) -> dict[str, list[str]]:
            divided = divide(self.config, owner, source, self.seed)
            for name, numbers in divided.items():
                open_part(name).write(numbers.data)
            return {name: [numbers.dtype.str, digest_of(numbers)] for name, numbers in divided.items()}

        def key() -> str:
            own = {name: split.selection for name, split in self.config.splits.items() if self.owner(name) == owner}
            return key_of(source.key, own, self.config.split_settings, self.name, self.seed)

        facts, parts = cached_arrays("splits", key, make, source.is_large)
        found = {}
        for name, (dtype, digest) in facts.items():
            numbers = parts[name].view(dtype)
            source.digests[id(numbers)] = numbers, digest
            found[name] = Rows(source, numbers)
        return found


def digest_of(numbers: np.ndarray) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(numbers), 2**20):
        digest.update(np.ascontiguousarray(numbers[start : start + 2**20], "<i8").data)
    return digest.hexdigest()


def _check_apart(name: str, rows: Rows, other_name: str, other_rows: Rows) -> None:
    """Rows in two splits are noted where the config names their file twice, and refused where a glob swept it in."""
    source, other_source = rows.source, other_rows.source
    files, other_files = _by_real_path(source), _by_real_path(other_source)
    both = f"{other_name} and {name}"
    for inner, outer in ((files, other_files), (other_files, files)):
        for path in inner:
            for parent in path.parents:
                if parent in outer:
                    raise Mistake(f"{shown(path)} lies inside {shown(parent)}, so {both} would share its rows.")
    for path in sorted(files.keys() & other_files.keys()):
        file, other_file = files[path], other_files[path]
        shared = np.intersect1d(rows.within(file), other_rows.within(other_file), assume_unique=True)
        if not len(shared):
            continue
        pattern, other_pattern = source.globbed.get(file), other_source.globbed.get(other_file)
        if pattern != other_pattern:
            glob = Path(other_pattern or pattern or "").name
            raise Mistake(f"{shown(file)} is in both {both}, since {glob} matches it. Narrow the glob.")
        if source.reading.options == other_source.reading.options:
            source.notes.append(f"{len(shared):,} rows of {shown(file)} are in both {both}.")


def _by_real_path(source: Source) -> dict[Path, Path]:
    return {file.resolve(): file for files in source.files.values() for file in files}
