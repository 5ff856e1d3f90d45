"""Encoders for the columns of a table."""

import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from streamrun.components.encoders.spellings import Lookalikes, Lookup, merged
from streamrun.data.cells import MISSING_NUMBERS, BadCell
from streamrun.data.dates import DAY, Order, as_seconds, shown_order
from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Column, Count, Mistake, NumberColumn, Ragged, Scale, Spec

__all__ = ["Labels", "Numbers", "Tabular"]

_CYCLES = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
_DATE_FEATURES = ("time", *(f"{cycle}_{wave}" for wave in ("sin", "cos") for cycle in _CYCLES))


class Tabular:
    """One vector of features from a table's columns.

    Numbers are standardised by the training rows, and a missing one becomes their mean. A date gives seven: the time
    itself, and a sine and a cosine for its place in the year, the week and the day. Categories are one-hot. Missing is
    a category of its own, and one that training never saw is all zeros.

    standardize: False leaves numbers as they are.
    max_categories: A column keeps its most frequent categories, and the rest count as unknown.
    lookalikes: For categories that differ only in letter case or a final period. Unless this is set, such a pair
      in the training rows is an error.
    date_order: How to read 01/02/2024, where no training date settles it.
    """

    fitted: dict[str, Any]
    adjustable = ("date_order",)

    def __init__(
        self,
        *,
        standardize: bool = True,
        max_categories: Count = 1000,
        lookalikes: Lookalikes = None,
        date_order: Order | None = None,
    ) -> None:
        self.standardize, self.max_categories, self.lookalikes, self.date_order = (
            standardize,
            max_categories,
            lookalikes,
            date_order,
        )

    def fit(self, numeric: list[Column], categorical: list[Column], dates: list[Column]) -> dict[str, Any]:
        for column in (*categorical, *dates):
            if column.shape not in ((), (1,)):
                raise Mistake(f"needs one value for each row, and column '{column.name}' holds several.")
        if self.date_order and not dates:
            raise Mistake("'date_order' has no effect without columns at the port 'dates'.")
        if self.lookalikes and not categorical:
            raise Mistake("'lookalikes' has no effect without columns at the port 'categorical'.")
        return {
            "numeric": [self._fit_numbers(column) for column in numeric],
            "categorical": [[column.name, self._categories(column)] for column in categorical],
            "dates": [self._fit_dates(column) for column in dates],
        }

    def encode(
        self,
        numeric: list[NumberColumn] = [],  # noqa: B006
        categorical: list[Column] = [],  # noqa: B006
        dates: list[Column] = [],  # noqa: B006
    ) -> np.ndarray:
        """A category is stored as the place of its 1, and `expand` makes the vector."""
        parts = []
        for column, (_, mean, std, *commas) in zip(numeric, self.fitted["numeric"], strict=True):
            values = _vectors(column, len(mean), *commas)
            if (missing := np.isnan(values)).any():
                column.note(missing.sum(), "missing, and filled with the training mean")
                values = np.where(missing, mean, values)
            parts.append((values - mean) / std if self.standardize else values)
        for column, (_, mean, std, order) in zip(dates, self.fitted["dates"], strict=True):
            seconds = _seconds(column, self.date_order or order)
            column.note(np.isnan(seconds).sum(), "missing, and filled with the training mean")
            angles = 2 * np.pi * (seconds / [*_CYCLES.values()] % 1)
            parts += map(np.nan_to_num, ((seconds - mean) / std, np.sin(angles), np.cos(angles)))
        start, spare = self._numeric_width, len(self._names)
        for column, lookup, (_, categories) in zip(categorical, self._lookups, self.fitted["categorical"], strict=True):
            found = lookup(column)
            found[found == MISSING] = 0 if categories[0] == "" else UNKNOWN
            column.note((unknown := found == UNKNOWN).sum(), "of an unknown category")
            parts.append(np.where(unknown, spare, found + start)[:, None])
            start += len(categories)
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def expand(self, stored: Tensor) -> Tensor:
        width, numeric = len(self._names), self._numeric_width
        if width == numeric:
            return stored
        features = stored.new_zeros(stored.shape[0], width + 1)  # unknown categories land in the spare column
        features[:, :numeric] = stored[:, :numeric]
        return features.scatter_(1, stored[:, numeric:].long(), 1.0)[:, :width]

    def describe(self, spec: Spec) -> Spec:
        return spec.but(names=self._names)

    def _fit_numbers(self, column: Column) -> list[Any]:
        width = _item_width(column)
        if None in column.shape:  # JSON and Parquet hold a vector as a list, of no declared length
            width *= next((int(most) for chunk in column.chunks() if (most := np.max(np.asarray(chunk.lengths())))), 1)
        return [column.name, *_moments(column, lambda chunk: _vectors(chunk, width), width), *_commas(column)]

    def _fit_dates(self, column: Column) -> list[Any]:
        shown = (shown_order(_dated(chunk)) for chunk in column.chunks())
        order = self.date_order or next(filter(None, shown), None)
        return [column.name, *_moments(column, lambda chunk: _seconds(chunk, order), 1), order]

    def _categories(self, column: Column) -> list[str]:
        """Sorted, so that the empty one, which stands for missing, comes first."""
        found = column.counts()
        counts = merged({text or "": count for text, count in found.items()}, self.lookalikes, column.name)
        return sorted(sorted(counts, key=lambda category: (-counts[category], category))[: self.max_categories])

    @cached_property
    def _lookups(self) -> list[Lookup]:
        return [Lookup(categories, self.lookalikes, {}) for _, categories in self.fitted["categorical"]]

    @cached_property
    def _numeric_width(self) -> int:
        return sum(len(mean) for _, mean, *_ in self.fitted["numeric"]) + len(self.fitted["dates"]) * len(
            _DATE_FEATURES
        )

    @cached_property
    def _names(self) -> tuple[str, ...]:
        dates = (f"{name}.{feature}" for name, *_ in self.fitted["dates"] for feature in _DATE_FEATURES)
        categories = (f"{name}={value}" for name, values in self.fitted["categorical"] for value in values)
        return (*_element_names(self.fitted["numeric"]), *dates, *categories)


class Numbers:
    """Numeric targets, standardised by the training rows. Scores and exports are in the columns' own units.

    Losses and metrics leave out a missing value.

    standardize: False leaves the values as they are.
    """

    fitted: list[Any]

    def __init__(self, *, standardize: bool = True) -> None:
        self.standardize = standardize

    def fit(self, columns: list[Column]) -> list[Any]:
        if columns[1:] and any(None in column.shape for column in columns):
            raise Mistake("takes a column of sequences on its own.")
        return [[own.name, *_moments(own, Column.numbers, _item_width(own)), *_commas(own)] for own in columns]

    def encode(self, columns: list[NumberColumn]) -> np.ndarray | Ragged:
        parts = []
        for column, (_, mean, std, *commas) in zip(columns, self.fitted, strict=True):
            values = column.numbers(*commas).reshape(-1, len(mean))
            column.note(np.isnan(values).sum(), "missing, and left out of losses and metrics")
            parts.append((values - mean) / std if self.standardize else values)
        values = np.concatenate(parts, axis=1, dtype=np.float32)
        return values if (lengths := columns[0].lengths()) is None else Ragged(values, lengths)

    def describe(self, spec: Spec) -> Spec:
        mean, std = (tuple(value for column in self.fitted for value in column[part]) for part in (1, 2))
        return spec.but(names=tuple(_element_names(self.fitted)), scale=Scale(mean, std) if self.standardize else None)


class Labels:
    """Class ids. The classes are those of the training rows, sorted, with numbers in numeric order.

    A list in each cell gives a sequence of ids. Losses and metrics leave out a missing label.
    Single labels that differ only in stray spaces, or as 1 and 1.0 do, are one class.
    Among labels that are numbers, `NA`, `?` and the like are missing.

    rename: Other spellings of a label, each with the label that it stands for.
    classes: The classes in this order, in place of those found.
    unknown: What a label outside the classes is: an `error`, or a row that metrics count `wrong` and losses leave out.
    lookalikes: For labels that differ only in letter case or a final period. Unless this is set, such a pair
      in the training rows is an error.
    """

    fitted: list[str]
    adjustable = ("rename", "unknown")

    def __init__(
        self,
        *,
        rename: dict[str, str] | None = None,
        classes: list[str] | None = None,
        unknown: Literal["error", "wrong"] = "error",
        lookalikes: Lookalikes = None,
    ) -> None:
        if classes and len(set(classes)) < len(classes):
            raise Mistake("'classes' names a class twice.")
        self.rename, self.classes, self.unknown, self.lookalikes = rename or {}, classes, unknown, lookalikes

    def fit(self, column: Column) -> list[str]:
        if self.lookalikes == "merge" and None in column.shape:
            raise Mistake("'lookalikes' has no effect on sequences, whose items are taken as they are.")
        if self.classes:
            return self.classes
        counts: Counter[str] = Counter()
        for label, count in column.counts().items():
            if label:
                counts[self.rename.get(label, self.rename.get(label.strip(), label))] += count
        labels = counts if None in column.shape else merged(counts, self.lookalikes, column.name)
        found = sorted(filter(None, labels), key=_in_order)
        present = [label for label in found if label.lower() not in MISSING_NUMBERS]
        found = present if _are_numbers(present) else found
        if not found:
            raise Mistake(f"column '{column.name}' holds no label in the training rows.")
        return found

    def encode(self, column: Column) -> np.ndarray | Ragged:
        values = Lookup(self.fitted, self.lookalikes, self.rename, exact=None in column.shape)(column)
        if (values == UNKNOWN).any() and _are_numbers(self.fitted):
            spelled = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(column.text())), pa.array(MISSING_NUMBERS))
            values = np.where(spelled.to_numpy(zero_copy_only=False), MISSING, values)
        if (unknown := values == UNKNOWN).any() and self.unknown == "error":
            label = column.text()[index := int(unknown.argmax())].as_py()
            message = f"holds the label '{label}', which is not among the classes of the training rows."
            advice = "Map it with 'rename', list it in 'classes', or set 'unknown: wrong' to count such rows as wrong."
            raise column.mistake(index, f"{message}{suggest(label, self.fitted)} {advice}", of_element=True)
        column.note(unknown.sum(), "of an unknown class, and counted wrong")
        column.note((values == MISSING).sum(), "missing, and left out of losses and metrics")
        if column.shape != (1,):  # how TFRecord holds a single label
            values = values.reshape(-1, *(size for size in column.shape if size is not None))
        return values if (lengths := column.lengths()) is None else Ragged(values, lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=tuple(self.fitted))


def _in_order(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else float("inf"), label


def _are_numbers(labels: list[str]) -> bool:
    return len(labels) > 1 and all(_in_order(label)[0] != float("inf") for label in labels)


def _item_width(column: Column) -> int:
    return int(np.prod([size for size in column.shape if size is not None]))


def _commas(column: Column) -> list[bool]:
    """The last item of a fitted column, which only one with decimal commas has."""
    return [True] * column.has_decimal_commas


def _vectors(column: Column, width: int, trained_on_commas: bool = False) -> np.ndarray:
    """A row of `width` numbers for each cell. An empty list is all missing."""
    values, lengths = column.numbers(trained_on_commas), column.lengths()
    sizes = _item_width(column) * (np.ones(1, int) if lengths is None else lengths)
    if (odd := (sizes != width) & (sizes > 0)).any():
        index = int(odd.argmax())
        raise column.mistake(index, f"should hold {width} numbers in each row, and holds {sizes[index]}.")
    if sizes.all():
        return values.reshape(-1, width)
    vectors = np.full((len(sizes), width), np.nan)
    vectors[sizes > 0] = values.reshape(-1, width)
    return vectors


def _dated(column: Column) -> pa.Array:
    return column.raw() if pa.types.is_timestamp(column.type) else column.text()


def _seconds(column: Column, order: Order | None) -> np.ndarray:
    try:
        return as_seconds(_dated(column), order)[:, None]
    except BadCell as bad:
        raise column.mistake(bad.index, str(bad)) from None


def _moments(column: Column, read: Callable[[Column], np.ndarray], width: int) -> tuple[list[float], list[float]]:
    """The mean and deviation of each element, merged chunk by chunk. A constant gets a deviation of 1."""

    def of_chunk(chunk: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        values = read(chunk).reshape(-1, width)
        missing = np.isnan(values)
        has_gaps = missing.any()
        present = len(values) - (missing.sum(0) if has_gaps else np.zeros(width))
        own_mean = (np.where(missing, 0, values) if has_gaps else values).sum(0) / np.maximum(present, 1)
        deviations = np.where(missing, 0, values - own_mean) if has_gaps else values - own_mean
        return present, own_mean, np.square(deviations, out=deviations).sum(0)

    count, mean, squares = np.zeros((3, width))
    for added, own_mean, own_squares in column.map(of_chunk):
        share = added / np.maximum(count + added, 1)
        squares += own_squares + np.square(own_mean - mean) * count * share
        count, mean = count + added, mean + (own_mean - mean) * share
    if not count.all():
        raise Mistake(f"column '{column.name}' holds no value in the training rows.")
    std = np.sqrt(squares / count)
    return mean.tolist(), np.where(std > 1e-13 * np.abs(mean), std, 1.0).tolist()


def _element_names(moments: list[Any]) -> list[str]:
    return [f"{name}.{i}" if mean[1:] else name for name, mean, *_ in moments for i in range(len(mean))]
