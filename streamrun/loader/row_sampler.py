"""Which of one data set's rows are drawn, and in what order."""

import math
from dataclasses import dataclass

import numpy as np

from streamrun.seeds import generator


@dataclass
class RowAttributes:
    """What the settings need to know of a data set: one value for each training row."""

    weights: np.ndarray | None = None
    classes: np.ndarray | None = None  # ids from 0, without gaps
    rows_per_class: int | None = None
    difficulty: np.ndarray | None = None  # what a curriculum bounds from above
    lengths: np.ndarray | None = None


class RowSampler:
    """Draws rows in two steps: first tickets, then the row that each ticket stands for.

    Tickets are the numbers below `size`, and each pass holds every one once. A ticket is simply a row, unless weights
    or a curriculum spread the tickets over the rows in another way.
    """

    def __init__(self, name: str, size: int, attributes: RowAttributes, shuffle: bool, seed: int) -> None:
        self.name, self.size, self.attributes, self.shuffle, self.seed = name, size, attributes, shuffle, seed
        self._last_pass: tuple[int, np.ndarray] | None = None
        weights, classes = attributes.weights, attributes.classes
        if classes is not None and not attributes.rows_per_class:
            totals = np.bincount(classes, weights)
            weights = (1 if weights is None else weights) / np.where(totals > 0, totals, 1)[classes]
        # In this order a bound keeps the first rows, and evenly spread draws give every class its exact share.
        keys = [key for key in (classes, attributes.difficulty) if key is not None]
        self.order = np.lexsort(keys) if keys else None
        self.mass: np.ndarray | None = None
        if weights is not None:
            self.mass = (weights if self.order is None else weights[self.order]).cumsum()
        self._difficulties = None if attributes.difficulty is None else attributes.difficulty[self.order]

    def passes(self, epoch: int, needed: int, kept: int) -> np.ndarray:
        """Tickets from passes that begin with this epoch. Only the first `kept` of each are used."""
        tickets = np.arange(self.size)[None]
        passes = math.ceil(needed / max(1, kept))
        if passes != 1:  # `repeat` would copy
            tickets = tickets.repeat(passes, 0)
        if self.shuffle:
            generator(self.seed, "order", self.name, epoch).permuted(tickets, axis=1, out=tickets)
        return tickets[:, :kept].reshape(-1)[:needed]

    def continued(self, start: int, needed: int) -> np.ndarray:
        """Tickets from passes that run on across epochs, of which `start` have been used."""
        if not self.shuffle:
            return (start + np.arange(needed)) % self.size
        number, offset = divmod(start, self.size)
        first = self._pass(number)[offset : offset + needed]
        if len(first) == needed:
            return first.copy()  # the caller may change it, and the pass is kept
        return np.concatenate([first, self._pass(number + 1)[: needed - len(first)]])

    def within(self, bounds: np.ndarray) -> np.ndarray:
        """How many rows each bound keeps."""
        if self._difficulties is None:
            return np.full(len(bounds), self.size)
        return np.searchsorted(self._difficulties, bounds, side="right")

    def rows(self, tickets: np.ndarray, epoch: int, within: np.ndarray | None) -> np.ndarray:
        """`within` says for each ticket how many rows it may stand for, where that is not all."""
        if self.mass is None:
            places = tickets if within is None else tickets * within // self.size
        else:
            # Evenly spread points on the summed weights: a pass draws each row as often as expected, to within one.
            offset = 1 - generator(self.seed, "weights", self.name, epoch).random()
            if within is None and 8 * len(tickets) > self.size:  # a search for sorted points is far quicker
                points = (np.arange(self.size) + offset) / self.size * self.mass[-1]
                places = np.searchsorted(self.mass, points)[tickets]
            else:
                reach = self.mass[-1 if within is None else within - 1]
                places = np.searchsorted(self.mass, (tickets + offset) / self.size * reach)
        return places if self.order is None else self.order[places]

    def by_class(self, epoch: int, batches: int, quota: int) -> np.ndarray:
        """Batches of distinct classes with `rows_per_class` rows each. Classes take turns, and so do their rows."""
        classes, each = self.attributes.classes, self.attributes.rows_per_class
        assert classes is not None and each
        random = generator(self.seed, "classes", self.name, epoch)
        sizes = np.bincount(classes)
        width = quota // each  # the classes in a batch
        per_round = len(sizes) // width  # the batches that one order of all classes fills
        rounds = random.permuted(np.tile(np.arange(len(sizes)), (math.ceil(batches / per_round), 1)), axis=1)
        chosen = rounds[:, : per_round * width].reshape(-1)[: batches * width]
        visits = np.bincount(chosen, minlength=len(sizes))
        first_visits = np.repeat(visits.cumsum() - visits, visits)
        earlier = np.empty_like(chosen)  # how often each chosen class has had its turn before
        earlier[np.argsort(chosen, kind="stable")] = np.arange(len(chosen)) - first_visits
        members = random.permutation(self.size)
        members = members[stable_order(classes[members])]
        places = (earlier[:, None] * each + np.arange(each)) % sizes[chosen, None]
        return members[places + (sizes.cumsum() - sizes)[chosen, None]].reshape(-1)

    def _pass(self, number: int) -> np.ndarray:
        if not self._last_pass or self._last_pass[0] != number:
            self._last_pass = number, generator(self.seed, "pass", self.name, number).permutation(self.size)
        return self._last_pass[1]


def stable_order(keys: np.ndarray) -> np.ndarray:
    """Sorts whole numbers from 0. NumPy has a radix sort for the small types."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def group_by_length(rows: np.ndarray, lengths: np.ndarray, counts: np.ndarray, windows: list[np.ndarray]) -> None:
    """Deals each window's rows out again, shortest first, to its batches in the order in which it lists them."""
    starts = counts.cumsum() - counts
    for batches in windows:
        own, first = counts[batches], starts[batches].min()
        stretch = rows[first : first + own.sum()]
        slots = np.repeat(starts[batches] - (own.cumsum() - own), own) + np.arange(len(stretch))
        rows[slots] = stretch[stable_order(lengths[stretch])]
