"""What flows into and out of components, besides plain tensors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch import Tensor

from streamrun.graph.spec import Spec


class Padded(NamedTuple):
    """A batch of sequences. What lies past a row's length is arbitrary, and must not reach a result."""

    values: Tensor  # rows, time, ...
    lengths: Tensor  # rows

    @property
    def mask(self) -> Tensor:
        """True at the real steps: rows, time."""
        return torch.arange(self.values.shape[1], device=self.lengths.device) < self.lengths[:, None]


class Ragged(NamedTuple):
    """Sequences as an encoder returns them: all steps one after another. Tensors or NumPy arrays."""

    values: Any
    lengths: Any


class Partial(NamedTuple):
    """An input of a component that covers every row that any of its inputs does."""

    values: Tensor | Padded
    rows: Tensor  # where they belong among the component's rows
    total: int  # how many rows that is


class Loss(NamedTuple):
    """A batch's share of a loss. Both are summed over batches, and the loss is total.sum() / count."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]


class Score(NamedTuple):
    """A batch's share of a metric. Both are summed over batches, and then divided or given to `finish`."""

    total: Tensor
    count: Tensor | int  # type: ignore[assignment]


class Gathered(NamedTuple):
    """A batch's share of a metric that no sum can hold. The items of a whole split go to `finish`.

    Tensors are joined along their first axis, and lists are joined as lists.
    """

    items: tuple[Any, ...]


@dataclass
class Streams:
    """The rows of one split, as an exporter gets them."""

    name: str  # the exporter's
    split: str
    folder: Path  # where its files belong
    specs: dict[str, Spec]  # by column, without `dataset` and `row`
    batches: Callable[[], Iterator[pa.RecordBatch]]  # each call is a pass in source order, computed as it is read
    say: Callable[[str], None]


Value = Tensor | Padded


def map_rows(function: Callable[[Tensor], Tensor], value: Value) -> Value:
    """Applies a function that picks or moves rows."""
    return Padded(function(value.values), function(value.lengths)) if isinstance(value, Padded) else function(value)


def rows_at(value: Value, index: Tensor | slice) -> Value:
    return map_rows(lambda rows: rows[index], value)


def tensor_of(value: Value) -> Tensor:
    return value.values if isinstance(value, Padded) else value
