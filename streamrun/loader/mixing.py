"""How many rows of each data set every batch of an epoch holds. All epochs have the same number of batches."""

from collections.abc import Sequence

import numpy as np

from streamrun.config.training import Training
from streamrun.config.values import Ramp
from streamrun.seeds import generator

Moments = tuple[np.ndarray, np.ndarray]  # the step and the fractional epoch of each batch
THE_END: Moments = (np.array([np.inf]), np.array([np.inf]))


def along(value: float | Ramp, moments: Moments) -> np.ndarray:
    """A setting's value at each batch."""
    steps, epochs = moments
    if not isinstance(value, Ramp):
        return np.full(len(steps), value)
    if value.steps:
        return np.interp(steps, [0, value.steps], [value.start, value.end])
    return np.interp(epochs, [0, value.epochs or 1], [value.start, value.end])


def apportion(shares: np.ndarray, total: int) -> np.ndarray:
    """For each row of shares, the nearest whole numbers that sum to `total`. A share above 0 gets at least 1."""
    ideal, rows = shares * total, np.arange(len(shares))
    counts = np.maximum(ideal.astype(np.int64), shares > 0)
    while (left := total - counts.sum(1)).any():
        neediest = np.where(shares > 0, ideal - counts, -np.inf).argmax(1)
        richest = np.where(counts > 1, counts - ideal, -np.inf).argmax(1)
        counts[rows, np.where(left > 0, neediest, richest)] += np.sign(left)
    return counts


class Mixing:
    """A data set's quota is the number of its rows in a full batch that has any."""

    def __init__(self, names: Sequence[str], sizes: Sequence[int], settings: Training, seed: int) -> None:
        self.names, self.settings, self.seed, self.mix = names, settings, seed, settings.mix
        self.sizes = np.array(sizes)
        self.once = len(names) == 1 or self.mix.epoch == "once"
        size = settings.batch_size
        self.shares_out = self.mix.mode == "together" and not isinstance(size, dict)
        if self.shares_out:
            self.quotas = apportion(self._shares(THE_END), settings.rows_per_batch)[0]
        else:
            self.quotas = np.array([size[name] if isinstance(size, dict) else size for name in names])

    def batches(self) -> int:
        """An epoch's length before `limit`. Weights that follow a schedule count as where they end."""
        together = self.mix.mode == "together"
        if self.once:
            lengths = [len(self._own_batches(index)) for index in range(len(self.names))]
            return max(lengths) if together else sum(lengths)
        pick = np.max if self.mix.epoch == "longest" else np.min
        needed = self._batches_needed()
        if self.mix.mode != "drawn":
            rounds = int(pick(needed[self.quotas > 0]))
            return rounds if together else rounds * len(self.names)
        shares = self._shares(THE_END)[0]
        length = pick(needed[shares > 0] / shares[shares > 0]).round(6)
        return int(np.ceil(length) if self.mix.epoch == "longest" else length)

    def counts(self, epoch: int, moments: Moments) -> np.ndarray:
        """A row for each of the epoch's batches, and a column for each data set."""
        length, random = len(moments[0]), generator(self.seed, "mix", epoch)
        if self.once:
            return self._each_once(length, random)
        shares = self._shares(moments if self.mix.ramps() else THE_END)
        if self.mix.mode == "together":
            quotas_move = self.shares_out and self.mix.ramps()
            quotas = apportion(shares, self.settings.rows_per_batch) if quotas_move else self.quotas
            return np.broadcast_to(quotas, (length, len(self.names)))
        if self.mix.mode == "in_turn":
            chosen = (epoch * length + np.arange(length)) % len(self.names)
        else:
            # Evenly spread numbers in a random order, so that each data set gets its share to within one batch.
            spread = (random.permutation(length) + random.random()) / length
            chosen = (spread[:, None] >= shares.cumsum(1)[:, :-1]).sum(1)
        return np.diag(self.quotas)[chosen]

    def fills_a_batch(self, index: int) -> bool:
        if self.once:
            return len(self._own_batches(index)) > 0
        return self._batches_needed()[index] > 0

    def kept(self, index: int) -> int:
        """How many rows of each pass over a data set are used."""
        size = int(self.sizes[index])
        if self.once and self.settings.drop_last and self.settings.remainder == "each_pass":
            return size - size % int(self.quotas[index])
        return size

    def _batches_needed(self) -> np.ndarray:
        rows, quotas = self.sizes * self.settings.repeat, np.maximum(1, self.quotas)
        return rows // quotas if self.settings.drop_last else (rows + quotas - 1) // quotas

    def _shares(self, moments: Moments) -> np.ndarray:
        """Each data set's share at each of the moments."""
        given = self.mix.weights
        if isinstance(given, dict):
            weights = np.stack([along(given[name], moments) for name in self.names], 1)
        elif given == "equal":
            weights = np.ones((1, len(self.names)))
        elif self.mix.mode == "drawn":
            weights = np.maximum(1, self._batches_needed())[None]
        else:
            weights = self.sizes[None]
        tempered = (weights / weights.max(1, keepdims=True)) ** (1 / along(self.mix.temperature, moments)[:, None])
        tempered = np.maximum(tempered, 1e-12 * (weights > 0))  # no temperature shuts a data set out
        return tempered / tempered.sum(1, keepdims=True)

    def _own_batches(self, index: int) -> np.ndarray:
        """The sizes of the batches that hold a data set's rows `repeat` times."""
        settings, quota = self.settings, self.quotas[index]
        joined = settings.repeat if settings.remainder == "last_pass" else 1
        full, rest = divmod(self.sizes[index] * joined, quota)
        sizes = np.full(full, quota)
        if rest and not settings.drop_last:
            sizes = np.append(sizes, rest)
        return np.tile(sizes, settings.repeat // joined)

    def _each_once(self, length: int, random: np.random.Generator) -> np.ndarray:
        """The counts of an epoch in which every data set goes through its rows once."""
        own = [self._own_batches(index) for index in range(len(self.names))]
        if self.mix.mode == "together":
            longest = max(map(len, own))
            return np.stack([np.pad(sizes, (0, longest - len(sizes)))[:length] for sizes in own], 1)
        # Each data set's batches get times, and come in the order of those.
        if self.mix.mode == "drawn":
            shares = self._shares(THE_END)[0]
            gaps = [random.exponential(1 / share, len(sizes)) for sizes, share in zip(own, shares, strict=True)]
            times = [own_gaps.cumsum() for own_gaps in gaps]
        else:
            times = [np.arange(len(sizes)) for sizes in own]
        one_hot = np.eye(len(own), dtype=int)
        counts = np.concatenate([np.outer(sizes, one_hot[index]) for index, sizes in enumerate(own)])
        return counts[np.argsort(np.concatenate(times), kind="stable")[:length]]
