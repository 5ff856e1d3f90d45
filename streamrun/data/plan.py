"""Which rows each training batch holds: a pure function of the seed and the epoch."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamrun.config.batching import Batching
from streamrun.data.dataset import Rows
from streamrun.data.splits import generator
from streamrun.errors import Mistake, Problem


class Batch(NamedTuple):
    """Rows laid out data set by data set. A position counts through the data sets of a split, one after another."""

    counts: tuple[int, ...]
    positions: np.ndarray

    def portion(self, index: int, of: int) -> "Batch":
        """One of `of` consecutive and nearly equal parts."""
        start, stop = (len(self.positions) * edge // of for edge in (index, index + 1))
        edges = np.clip(np.cumsum([0, *self.counts]), start, stop)
        return Batch(tuple(np.diff(edges).tolist()), self.positions[start:stop])


class Epoch:
    """A pass's batches: `counts` has a row for each, and `positions` holds them one after another."""

    def __init__(self, counts: np.ndarray, positions: np.ndarray) -> None:
        self.counts, self.positions = counts, positions
        self._edges = np.concatenate([[0], np.cumsum(counts.sum(1))]).tolist()

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int) -> Batch:
        return Batch(tuple(self.counts[index].tolist()), self.positions[self._edges[index] : self._edges[index + 1]])


class Plan:
    def __init__(self, rows: Mapping[str, Rows], settings: Batching, seed: int) -> None:
        """`rows` holds the training rows of every data set, in the config's order."""
        self.names, self.settings, self.seed = list(rows), settings, seed
        self.sizes = np.array([part.size for part in rows.values()])
        size = settings.batch_size
        shared_out = None if isinstance(size, dict) else np.maximum(1, np.round(size * self.sizes / self.sizes.sum()))
        self.quotas = np.array([size[name] for name in rows] if isinstance(size, dict) else shared_out, np.int64)
        if not self.batches(0):
            raise Mistake(Problem("leaves no batch: there are fewer rows than batch_size.", key="training.drop_last"))

    def batches(self, epoch: int) -> int:
        """The length of `epoch(epoch)`, without the cost of drawing it."""
        return int((self.sizes // self.quotas if self.settings.drop_last else -(-self.sizes // self.quotas)).max())

    def epoch(self, epoch: int, step: int = 0) -> Epoch:
        """`epoch` counts from 0, and `step` is the number of optimizer steps before it."""
        counts = np.tile(self.quotas, (self.batches(epoch), 1))
        if len(self.names) == 1 and not self.settings.drop_last:
            counts[-1] -= counts.sum() - self.sizes
        owners = np.repeat(np.tile(np.arange(len(self.names)), len(counts)), counts.reshape(-1))
        positions = np.empty(len(owners), np.int64)
        for index, (name, size) in enumerate(zip(self.names, self.sizes, strict=True)):
            random, needed = generator(self.seed, "order", name, epoch), counts[:, index].sum()
            passes = [
                random.permutation(size) if self.settings.shuffle else np.arange(size)
                for _ in range(-(-needed // size))
            ]
            positions[owners == index] = np.concatenate(passes)[:needed] + self.sizes[:index].sum()
        return Epoch(counts, positions)

    def notes(self) -> list[str]:
        """What the log should say about the plan."""
        passes = self.quotas * self.batches(0) / self.sizes
        repeated = [(name, n) for name, n in zip(self.names, passes, strict=True) if n > 1 and len(self.names) > 1]
        return [f"An epoch goes through '{name}' {n:.2f} times." for name, n in repeated]
