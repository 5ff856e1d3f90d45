"""Encoders for the columns of a table."""

import re
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from streamrun.errors import suggest
from streamrun.graph import MISSING, UNKNOWN, Column, Count, Mistake, Ragged, Scale, Spec

__all__ = ["Labels", "Numbers", "Tabular"]


class Tabular:
    """One vector of features from a table's columns.

    Numbers are standardised by the training rows, and a missing one becomes their mean. Categories are one-hot.
    Missing is a category of its own, and one that training never saw is all zeros.

    standardize: False leaves numbers as they are.
    max_categories: A column keeps its most frequent categories, and the rest count as unknown.
    """

    fitted: dict[str, Any]

    def __init__(self, *, standardize: bool = True, max_categories: Count = 1000) -> None:
        self.standardize, self.max_categories = standardize, max_categories

    def fit(self, numeric: list[Column], categorical: list[Column]) -> dict[str, Any]:
        for column in (*numeric, *categorical):
            if None in column.shape or (column.shape and column in categorical):
                raise Mistake(f"needs one value for each row, and column '{column.name}' holds several.")
        return {
            "numeric": [[column.name, *_moments(column)] for column in numeric],
            "categorical": [[column.name, self._categories(column)] for column in categorical],
        }

    def encode(self, numeric: list[Column] = [], categorical: list[Column] = []) -> np.ndarray:  # noqa: B006
        """A category is stored as the place of its 1, and `expand` makes the vector."""
        parts = []
        for column, (_, mean, std) in zip(numeric, self.fitted["numeric"], strict=True):
            values = column.numbers().reshape(-1, len(mean))
            if (missing := np.isnan(values)).any():
                column.note(missing.sum(), "missing, and filled with the training mean")
                values = np.where(missing, mean, values)
            parts.append((values - mean) / std if self.standardize else values)
        start = self._numeric_width
        for column, (_, categories) in zip(categorical, self.fitted["categorical"], strict=True):
            found = pc.index_in(column.text(), pa.array(categories, pa.string()))
            column.note(found.null_count, "of an unknown category")
            parts.append(found.fill_null(len(self._names) - start).to_numpy()[:, None] + start)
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

    def _categories(self, column: Column) -> list[str | None]:
        counts = column.counts()
        ranked = sorted(counts, key=lambda category: (-counts[category], category or ""))
        return sorted(ranked[: self.max_categories], key=lambda category: category or "")

    @cached_property
    def _numeric_width(self) -> int:
        return sum(len(mean) for _, mean, _ in self.fitted["numeric"])

    @cached_property
    def _names(self) -> tuple[str, ...]:
        categories = (f"{name}={value or ''}" for name, values in self.fitted["categorical"] for value in values)
        return (*_element_names(self.fitted["numeric"]), *categories)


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
        return [[column.name, *_moments(column)] for column in columns]

    def encode(self, columns: list[Column]) -> np.ndarray | Ragged:
        parts = []
        for column, (_, mean, std) in zip(columns, self.fitted, strict=True):
            values = column.numbers().reshape(-1, len(mean))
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

    rename: Other spellings of a label, each with the label that it stands for.
    classes: The classes in this order, in place of those found.
    unknown: What a label outside the classes is: an `error`, or a row that metrics count `wrong` and losses leave out.
    """

    fitted: list[str]
    adjustable = ("rename", "unknown")

    def __init__(
        self,
        *,
        rename: dict[str, str] | None = None,
        classes: list[str] | None = None,
        unknown: Literal["error", "wrong"] = "error",
    ) -> None:
        if classes and len(set(classes)) < len(classes):
            raise Mistake("'classes' names a class twice.")
        self.rename, self.classes, self.unknown = rename or {}, classes, unknown

    def fit(self, column: Column) -> list[str]:
        found = self.classes or sorted(
            {self.rename.get(label, label) for label in column.counts() if label}, key=_in_order
        )
        if not found:
            raise Mistake(f"column '{column.name}' holds no label in the training rows.")
        return found

    def encode(self, column: Column) -> np.ndarray | Ragged:
        text = column.text()
        ids = {label: index for index, label in enumerate(self.fitted)}
        coded = text.dictionary_encode()
        known = [ids.get(self.rename.get(label, label), UNKNOWN) for label in coded.dictionary.to_pylist()]
        values = np.array([*known, MISSING])[coded.indices.fill_null(len(known)).to_numpy()]
        if (unknown := values == UNKNOWN).any() and self.unknown == "error":
            label = text[index := int(unknown.argmax())].as_py()
            message = f"holds the label '{label}', which is not among the classes of the training rows."
            advice = "Map it with 'rename', list it in 'classes', or set 'unknown: wrong' to count such rows as wrong."
            raise column.mistake(index, f"{message}{suggest(label, self.fitted)} {advice}", of_element=True)
        column.note(unknown.sum(), "of an unknown class, and counted wrong")
        column.note(text.null_count, "missing, and left out of losses and metrics")
        values = values.reshape(-1, *(size for size in column.shape if size is not None))
        return values if (lengths := column.lengths()) is None else Ragged(values, lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=tuple(self.fitted))


def _in_order(label: str) -> tuple[float, str]:
    return float(label) if re.fullmatch(r"-?\d+(\.\d+)?", label) else float("inf"), label


def _moments(column: Column) -> tuple[list[float], list[float]]:
    """The mean and deviation of each element, merged chunk by chunk. A constant gets a deviation of 1."""
    width = int(np.prod([size for size in column.shape if size is not None]))
    count, mean, squares = np.zeros((3, width))
    for chunk in column.chunks():
        values = chunk.numbers().reshape(-1, width)
        present = ~np.isnan(values)
        added = present.sum(0)
        own_mean = values.sum(0, where=present) / np.maximum(added, 1)
        share = added / np.maximum(count + added, 1)
        squares += np.square(values - own_mean).sum(0, where=present) + np.square(own_mean - mean) * count * share
        count, mean = count + added, mean + (own_mean - mean) * share
    if not count.all():
        raise Mistake(f"column '{column.name}' holds no number in the training rows.")
    std = np.sqrt(squares / count)
    return mean.tolist(), np.where(std > 1e-13 * np.abs(mean), std, 1.0).tolist()


def _element_names(moments: list[Any]) -> list[str]:
    return [f"{name}.{i}" if mean[1:] else name for name, mean, _ in moments for i in range(len(mean))]
