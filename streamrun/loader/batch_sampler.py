"""Which rows each training batch holds: a pure function of the seed and the epoch."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamrun.config.training import Training
from streamrun.data.dataset import Rows
from streamrun.errors import Mistake, Problem
from streamrun.loader.mixing import THE_END, Mixing, Moments, along
from streamrun.loader.row_sampler import RowAttributes, RowSampler, group_by_length
from streamrun.seeds import generator

LENGTH_WINDOW = 50  # batches whose rows are sorted by length together
MAX_EPOCH_ROWS = 2**28  # or a few times the data, if that is more: an epoch's order is held in memory


class Batch(NamedTuple):
    """Rows laid out data set by data set. A position counts through the data sets of a split, one after another."""

    counts: tuple[int, ...]
    positions: np.ndarray

    def portion(self, index: int, of: int) -> "Batch":
        """One of `of` consecutive and nearly equal parts."""
        start, stop = (len(self.positions) * edge // of for edge in (index, index + 1))
        edges = [min(max(edge, start), stop) for edge in itertools.accumulate(self.counts, initial=0)]
        return Batch(tuple(end - begin for begin, end in itertools.pairwise(edges)), self.positions[start:stop])


class Epoch:
    """A pass's batches: `counts` has a row for each, and `positions` holds them one after another."""

    def __init__(self, counts: np.ndarray, positions: np.ndarray) -> None:
        self.counts, self.positions = counts, positions
        self._edges = np.concatenate([[0], np.cumsum(counts.sum(1))])

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: int) -> Batch:
        return Batch(tuple(self.counts[index].tolist()), self.positions[self._edges[index] : self._edges[index + 1]])


class BatchSampler:
    """Plans any epoch from scratch, so that a resumed run and every rank get the same batches.

    `Mixing` says how many rows of each data set a batch holds, and a `RowSampler` for each says which.
    """

    def __init__(
        self,
        rows: Mapping[str, Rows],
        settings: Training,
        seed: int,
        attributes: Mapping[str, RowAttributes] | None = None,
    ) -> None:
        """`rows` holds the training rows of every data set, in the config's order."""
        self.names, self.settings, self.seed = list(rows), settings, seed
        attributes = attributes or {}
        self.samplers = [
            RowSampler(name, part.size, attributes.get(name, RowAttributes()), settings.shuffle, seed)
            for name, part in rows.items()
        ]
        sizes = [sampler.size for sampler in self.samplers]
        most = max(MAX_EPOCH_ROWS, 4 * sum(sizes))
        if settings.repeat * sum(sizes) > most:
            raise _mistake("repeat", f"makes an epoch of over {most:,} rows. Raise training.epochs instead.")
        if len(sizes) > 1 and settings.rows_per_batch > most:
            raise _mistake("batch_size", f"is far more than the {sum(sizes):,} training rows.")
        self.starts = np.cumsum([0, *sizes])
        self.mixing = Mixing(self.names, sizes, settings, seed)
        for index, sampler in enumerate(self.samplers):
            if sampler.attributes.rows_per_class:
                self._fit_classes(index, sampler)
            if settings.drop_last and not self.mixing.fills_a_batch(index):
                raise _mistake("drop_last", f"leaves no batch: '{sampler.name}' has fewer rows than batch_size.")
        whole = self.mixing.batches()
        self.length = min(whole, settings.limit or whole)  # of every epoch, in batches
        if self.length * settings.rows_per_batch > most and not self.mixing.once:
            raise _mistake("mix", f"makes an epoch of {self.length:,} batches. Set training.limit, or epoch: shortest.")
        self._whole_passes = self.mixing.once and self.length == whole
        self._carried = [np.zeros(len(sizes), np.int64)]  # for each epoch so far, the tickets used before it

    def epoch(self, epoch: int, step: int | None = None) -> Epoch:
        """`epoch` counts from 0, and `step` is the number of optimizer steps before it."""
        moments = self._moments(epoch, step)
        counts = self.mixing.counts(epoch, moments)
        bounds = self._bounds(moments)
        within = np.stack([sampler.within(bounds) for sampler in self.samplers], 1)
        windows = self._windows(epoch, within) if self.settings.similar_lengths else []

        def rows_of(index: int) -> np.ndarray:
            rows = self._rows(index, epoch, counts[:, index], within[:, index])
            lengths = self.samplers[index].attributes.lengths
            if lengths is not None:
                group_by_length(rows, lengths, counts[:, index], windows)
            return rows

        if len(self.names) == 1:
            return Epoch(counts, rows_of(0))
        indices = np.arange(len(self.names), dtype=np.min_scalar_type(len(self.names)))
        owners = np.repeat(np.tile(indices, len(counts)), counts.reshape(-1))  # the data set of each position
        positions = np.empty(len(owners), np.int64)
        for index in range(len(self.names)):
            rows = rows_of(index)
            rows += self.starts[index]
            positions[owners == index] = rows
        return Epoch(counts, positions)

    def notes(self) -> list[str]:
        """What the log should say about how batches are drawn."""
        mixing, notes = self.mixing, []
        if mixing.shares_out and len(self.names) > 1:
            quotas = ", ".join(f"{quota} of '{name}'" for name, quota in zip(self.names, mixing.quotas, strict=True))
            batch = "In the end, a batch" if mixing.mix.ramps() else "A batch"
            notes.append(f"{batch} holds rows: {quotas}.")
        drawn = mixing.counts(0, self._moments(0)).sum(0)
        for sampler, rows in zip(self.samplers, drawn, strict=True):
            if not self._whole_passes and rows != sampler.size:
                epoch = "The first epoch" if mixing.mix.ramps() else "An epoch"
                passes = f"{rows / sampler.size:.2f} times ({rows:,} rows of {sampler.size:,})"
                notes.append(f"{epoch} goes through '{sampler.name}' {passes}.")
            beyond = sampler.size - sampler.within(self._bounds(THE_END))[0]
            if beyond:
                notes.append(f"The curriculum ends with {beyond:,} of the rows of '{sampler.name}' beyond its bound.")
        return notes

    def _rows(self, index: int, epoch: int, counts: np.ndarray, within: np.ndarray) -> np.ndarray:
        sampler, needed = self.samplers[index], int(counts.sum())
        if sampler.attributes.rows_per_class:
            return sampler.by_class(epoch, int(np.count_nonzero(counts)), self.mixing.quotas[index])
        if self._starts_afresh(needed, sampler.size):
            tickets = sampler.passes(epoch, needed, self.mixing.kept(index))
        else:
            tickets = sampler.continued(self._used_before(epoch)[index], needed)
        return sampler.rows(tickets, epoch, np.repeat(within, counts) if within.min() < sampler.size else None)

    def _starts_afresh(self, needed: int, size: int) -> bool:
        """Otherwise a data set goes on where the last epoch left it, so that every row gets its turn."""
        return self._whole_passes or (self.settings.shuffle and needed >= size)

    def _used_before(self, epoch: int) -> np.ndarray:
        """For each data set, how many of the tickets that run on across epochs the earlier epochs have used."""
        mix = self.settings.mix
        if mix.mode == "together" and not mix.ramps():  # every epoch uses as many as the first
            return self._used_in(0) * epoch
        while len(self._carried) <= epoch:
            self._carried.append(self._carried[-1] + self._used_in(len(self._carried) - 1))
        return self._carried[epoch]

    def _used_in(self, epoch: int) -> np.ndarray:
        needed = self.mixing.counts(epoch, self._moments(epoch)).sum(0)
        afresh = [self._starts_afresh(rows, sampler.size) for rows, sampler in zip(needed, self.samplers, strict=True)]
        return np.where(afresh, 0, needed)

    def _moments(self, epoch: int, step: int | None = None) -> Moments:
        batch, accumulate = np.arange(self.length), self.settings.accumulate
        if step is None:
            step = epoch * math.ceil(self.length / accumulate)
        return step + batch // accumulate, epoch + batch / self.length

    def _bounds(self, moments: Moments) -> np.ndarray:
        """The curriculum's bound on a row's difficulty at each batch."""
        curriculum = self.settings.curriculum
        if not curriculum:
            return along(np.inf, moments)
        return along(curriculum.bound, moments) * curriculum.sign

    def _windows(self, epoch: int, within: np.ndarray) -> list[np.ndarray]:
        """Runs of batches that may swap rows, each in a random order.

        None is longer than a pass, which would put a row beside its own repeat, or spans a move of the bound.
        """
        a_pass = int((self.mixing.sizes // np.maximum(1, self.mixing.quotas)).min())
        begins = np.arange(self.length) % max(1, min(LENGTH_WINDOW, a_pass)) == 0
        begins[1:] |= np.diff(within, axis=0).any(1)
        order = np.lexsort([generator(self.seed, "lengths", epoch).random(self.length), begins.cumsum()])
        return np.split(order, np.flatnonzero(begins)[1:])

    def _fit_classes(self, index: int, sampler: RowSampler) -> None:
        """Checks `rows_per_class` against a data set, and sets the size of a pass over it."""
        classes, each = sampler.attributes.classes, sampler.attributes.rows_per_class
        quota = self.mixing.quotas[index]
        assert classes is not None and each
        found = int(classes.max()) + 1
        if quota % each:
            raise _mistake("rows_per_class", f"should divide the {quota} rows that a batch has of '{sampler.name}'.")
        if quota // each > found:
            message = f"needs {quota // each} classes to fill a batch, and '{sampler.name}' has {found}."
            raise _mistake("rows_per_class", f"{message} Raise it, or lower batch_size.")
        self.mixing.sizes[index] = math.ceil(max(sampler.size, found * each) / quota) * quota  # whole batches only


def _mistake(key: str, message: str) -> Mistake:
    return Mistake(Problem(message, key=f"training.{key}"))
