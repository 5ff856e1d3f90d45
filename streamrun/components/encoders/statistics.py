"""What `tabular` and `numbers` learn of a numeric column from the training rows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from streamrun.graph import Column, Mistake


class ColumnStatistics(NamedTuple):
    """The mean and standard deviation of each element of a column's cells."""

    name: str
    mean: list[float]
    std: list[float]
    has_decimal_commas: bool = False

    @classmethod
    def fit(cls, column: Column, read: Callable[[Column], np.ndarray], width: int) -> "ColumnStatistics":
        mean, std = moments(column, read, width)
        return cls(column.name, mean, std, column.has_decimal_commas)

    def as_saved(self) -> list[Any]:
        """As a run keeps it: the last field only if it is true."""
        if self.has_decimal_commas:
            return [self.name, self.mean, self.std, True]
        return [self.name, self.mean, self.std]

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def element_names(self) -> list[str]:
        if self.width == 1:
            return [self.name]
        return [f"{self.name}.{index}" for index in range(self.width)]


def moments(column: Column, read: Callable[[Column], np.ndarray], width: int) -> tuple[list[float], list[float]]:
    """The mean and deviation of each element, merged chunk by chunk. A constant gets a deviation of 1."""
    count, mean, squares = np.zeros((3, width))
    chunks = column.map(lambda chunk: _chunk_moments(read(chunk).reshape(-1, width)))
    for chunk_count, chunk_mean, chunk_squares in chunks:
        share = chunk_count / np.maximum(count + chunk_count, 1)
        squares += chunk_squares + np.square(chunk_mean - mean) * count * share
        mean += (chunk_mean - mean) * share
        count += chunk_count
    if not count.all():
        raise Mistake(f"column '{column.name}' holds no value in the training rows.")
    std = np.sqrt(squares / count)
    return mean.tolist(), np.where(std > 1e-13 * np.abs(mean), std, 1.0).tolist()


def _chunk_moments(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each element: how many values are present, their mean, and the sum of their squared deviations."""
    missing = np.isnan(values)
    count = np.full(values.shape[1], float(len(values)))
    if missing.any():
        count -= missing.sum(0)
        values = np.where(missing, 0, values)
    mean = values.sum(0) / np.maximum(count, 1)
    deviations = values - mean
    deviations[missing] = 0
    return count, mean, np.square(deviations, out=deviations).sum(0)
