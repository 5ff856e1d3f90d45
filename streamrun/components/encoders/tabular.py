"""Encoders for the columns of a table."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from streamrun.components.encoders.spellings import Lookalikes, Lookup, merged
from streamrun.components.encoders.statistics import ColumnStatistics, moments
from streamrun.data.cells import MISSING_NUMBERS, BadCell
from streamrun.data.dates import DAY, Order, as_seconds, shown_order
from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Column, Count, Mistake, NumberColumn, Ragged, Scale, Spec

__all__ = ["Labels", "Numbers", "Tabular"]

_CYCLES = {"year": 365.2425 * DAY, "week": 7 * DAY, "day": DAY}
_DATE_FEATURES = ("time", "year_sin", "week_sin", "day_sin", "year_cos", "week_cos", "day_cos")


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
        self.standardize, self.max_categories = standardize, max_categories
        self.lookalikes, self.date_order = lookalikes, date_order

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
        parts = [*self._encode_numbers(numeric), *self._encode_dates(dates), *self._encode_categories(categorical)]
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
            width *= _list_length(column)
        return ColumnStatistics.fit(column, lambda chunk: _vectors(chunk, width), width).as_saved()

    def _fit_dates(self, column: Column) -> list[Any]:
        order = self.date_order or _shown_date_order(column)
        mean, std = moments(column, lambda chunk: _seconds(chunk, order), 1)
        return [column.name, mean, std, order]

    def _categories(self, column: Column) -> list[str]:
        """Sorted, so that the empty one, which stands for missing, comes first."""
        found = {text or "": count for text, count in column.counts().items()}
        counts = merged(found, self.lookalikes, column.name)
        by_frequency = sorted(counts, key=lambda category: (-counts[category], category))
        return sorted(by_frequency[: self.max_categories])

    def _encode_numbers(self, columns: list[Column]) -> Iterator[np.ndarray]:
        for column, fitted in zip(columns, self._statistics, strict=True):
            values = _vectors(column, fitted.width, fitted.has_decimal_commas)
            missing = np.isnan(values)
            if missing.any():
                column.note(missing.sum(), "missing, and filled with the training mean")
                values = np.where(missing, fitted.mean, values)
            yield (values - fitted.mean) / fitted.std if self.standardize else values

    def _encode_dates(self, columns: list[Column]) -> Iterator[np.ndarray]:
        for column, (_, mean, std, order) in zip(columns, self.fitted["dates"], strict=True):
            seconds = _seconds(column, self.date_order or order)
            column.note(np.isnan(seconds).sum(), "missing, and filled with the training mean")
            angles = 2 * np.pi * (seconds / list(_CYCLES.values()) % 1)
            yield np.nan_to_num((seconds - mean) / std)
            yield np.nan_to_num(np.sin(angles))
            yield np.nan_to_num(np.cos(angles))

    def _encode_categories(self, columns: list[Column]) -> Iterator[np.ndarray]:
        start, spare = self._numeric_width, len(self._names)
        for column, lookup, (_, categories) in zip(columns, self._lookups, self.fitted["categorical"], strict=True):
            ids = lookup(column)
            ids[ids == MISSING] = 0 if categories[0] == "" else UNKNOWN
            unknown = ids == UNKNOWN
            column.note(unknown.sum(), "of an unknown category")
            yield np.where(unknown, spare, ids + start)[:, None]
            start += len(categories)

    @cached_property
    def _statistics(self) -> list[ColumnStatistics]:
        return [ColumnStatistics(*saved) for saved in self.fitted["numeric"]]

    @cached_property
    def _lookups(self) -> list[Lookup]:
        return [Lookup(categories, self.lookalikes, {}) for _, categories in self.fitted["categorical"]]

    @cached_property
    def _numeric_width(self) -> int:
        numbers = sum(fitted.width for fitted in self._statistics)
        return numbers + len(self.fitted["dates"]) * len(_DATE_FEATURES)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        numbers = (name for fitted in self._statistics for name in fitted.element_names)
        dates = (f"{name}.{feature}" for name, *_ in self.fitted["dates"] for feature in _DATE_FEATURES)
        categories = (f"{name}={value}" for name, values in self.fitted["categorical"] for value in values)
        return (*numbers, *dates, *categories)


class Numbers:
    """Numeric targets, standardised by the training rows. Scores and exports are in the columns' own units.

    Losses and metrics leave out a missing value.

    standardize: False leaves the values as they are.
    """

    fitted: list[Any]

    def __init__(self, *, standardize: bool = True) -> None:
        self.standardize = standardize

    def fit(self, columns: list[Column]) -> list[Any]:
        if len(columns) > 1 and any(None in column.shape for column in columns):
            raise Mistake("takes a column of sequences on its own.")
        return [ColumnStatistics.fit(column, Column.numbers, _item_width(column)).as_saved() for column in columns]

    def encode(self, columns: list[NumberColumn]) -> np.ndarray | Ragged:
        parts = []
        for column, fitted in zip(columns, self._statistics, strict=True):
            values = column.numbers(fitted.has_decimal_commas).reshape(-1, fitted.width)
            column.note(np.isnan(values).sum(), "missing, and left out of losses and metrics")
            parts.append((values - fitted.mean) / fitted.std if self.standardize else values)
        values = np.concatenate(parts, axis=1, dtype=np.float32)
        lengths = columns[0].lengths()
        return values if lengths is None else Ragged(values, lengths)

    def describe(self, spec: Spec) -> Spec:
        names = tuple(name for fitted in self._statistics for name in fitted.element_names)
        mean = tuple(value for fitted in self._statistics for value in fitted.mean)
        std = tuple(value for fitted in self._statistics for value in fitted.std)
        return spec.but(names=names, scale=Scale(mean, std) if self.standardize else None)

    @property
    def _statistics(self) -> list[ColumnStatistics]:
        return [ColumnStatistics(*saved) for saved in self.fitted]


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
                counts[self._renamed(label)] += count
        labels = counts if None in column.shape else merged(counts, self.lookalikes, column.name)
        found = sorted((label for label in labels if label), key=_numeric_order)
        present = [label for label in found if label.lower() not in MISSING_NUMBERS]
        if _are_numbers(present):
            found = present
        if not found:
            raise Mistake(f"column '{column.name}' holds no label in the training rows.")
        return found

    def encode(self, column: Column) -> np.ndarray | Ragged:
        values = Lookup(self.fitted, self.lookalikes, self.rename, exact=None in column.shape)(column)
        if (values == UNKNOWN).any() and _are_numbers(self.fitted):
            cells = pc.utf8_lower(pc.utf8_trim_whitespace(column.text()))
            means_missing = pc.is_in(cells, pa.array(MISSING_NUMBERS)).to_numpy(zero_copy_only=False)
            values = np.where(means_missing, MISSING, values)
        unknown = values == UNKNOWN
        if self.unknown == "error" and unknown.any():
            index = int(unknown.argmax())
            label = column.text()[index].as_py()
            message = f"holds the label '{label}', which is not among the classes of the training rows."
            advice = "Map it with 'rename', list it in 'classes', or set 'unknown: wrong' to count such rows as wrong."
            raise column.mistake(index, f"{message}{suggest(label, self.fitted)} {advice}", of_element=True)
        column.note(unknown.sum(), "of an unknown class, and counted wrong")
        column.note((values == MISSING).sum(), "missing, and left out of losses and metrics")
        if column.shape != (1,):  # how TFRecord holds a single label
            values = values.reshape(-1, *(size for size in column.shape if size is not None))
        lengths = column.lengths()
        return values if lengths is None else Ragged(values, lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=tuple(self.fitted))

    def _renamed(self, label: str) -> str:
        if label in self.rename:
            return self.rename[label]
        return self.rename.get(label.strip(), label)


def _is_number(label: str) -> bool:
    return re.fullmatch(r"-?\d+(\.\d+)?", label) is not None


def _numeric_order(label: str) -> tuple[float, str]:
    """A sort key: numbers by their value, and then all other labels."""
    value = float(label) if _is_number(label) else float("inf")
    return value, label


def _are_numbers(labels: list[str]) -> bool:
    return len(labels) > 1 and all(map(_is_number, labels))


def _item_width(column: Column) -> int:
    return int(np.prod([size for size in column.shape if size is not None]))


def _list_length(column: Column) -> int:
    """The length of the longest list in the first chunk that has one which is not empty."""
    for chunk in column.chunks():
        longest = int(np.max(np.asarray(chunk.lengths())))
        if longest:
            return longest
    return 1


def _vectors(column: Column, width: int, trained_on_commas: bool = False) -> np.ndarray:
    """A row of `width` numbers for each cell. An empty list is all missing."""
    values, lengths = column.numbers(trained_on_commas), column.lengths()
    sizes = _item_width(column) * (np.ones(1, int) if lengths is None else lengths)
    has_other_size = (sizes != width) & (sizes > 0)
    if has_other_size.any():
        index = int(has_other_size.argmax())
        raise column.mistake(index, f"should hold {width} numbers in each row, and holds {sizes[index]}.")
    if sizes.all():
        return values.reshape(-1, width)
    vectors = np.full((len(sizes), width), np.nan)
    vectors[sizes > 0] = values.reshape(-1, width)
    return vectors


def _date_cells(column: Column) -> pa.Array:
    return column.raw() if pa.types.is_timestamp(column.type) else column.text()


def _shown_date_order(column: Column) -> Order | None:
    """Whether the day or the month comes first, if any date settles that."""
    for chunk in column.chunks():
        if order := shown_order(_date_cells(chunk)):
            return order
    return None


def _seconds(column: Column, order: Order | None) -> np.ndarray:
    try:
        return as_seconds(_date_cells(column), order)[:, None]
    except BadCell as bad:
        raise column.mistake(bad.index, str(bad)) from None
