"""Runs encoders: fitted on the training rows, and applied once to a whole split."""

import functools
import json
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from streamrun.data.arrow import leaves
from streamrun.data.column import Column, chunks_of
from streamrun.data.dataset import Rows
from streamrun.graph.calling import arrange, blamed_on
from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.values import Ragged
from streamrun.graph.wiring import column_of

Encoded = Tensor | Ragged
SplitRows = Mapping[str, Rows]  # by data set. One that lacks the split is absent.


class AsTensor:
    """A numeric column that is wired straight to a tensor port."""

    def encode(self, column: Column) -> np.ndarray | Ragged:
        elements = leaves(column.raw())
        values = elements.to_numpy(zero_copy_only=False)
        if elements.null_count or (values.dtype.kind == "f" and not np.isfinite(values).all()):
            index = int(np.argmax(~np.isfinite(values.astype(float))))
            message = "holds a missing or infinite value. 'tabular' and 'numbers' can handle missing ones."
            raise column.mistake(index, message, of_element=True)
        values = values.astype({"f": np.float32, "b": np.bool_}.get(values.dtype.kind, np.int64))
        values = values.reshape(-1, *(size for size in column.shape if size is not None))
        return values if (lengths := column.lengths()) is None else Ragged(values, lengths)


def columns_read(node: Node) -> list[str]:
    return [name for stream in node.sources if (name := column_of(stream))]


def covered(graph: Graph, node: Node, rows: SplitRows) -> list[Rows]:
    return [rows[name] for index, name in enumerate(graph.datasets) if index in node.cover.datasets and name in rows]


def fit(graph: Graph, node: Node, train: SplitRows) -> None:
    """Components that are `like` this one add their columns, and so share its vocabulary."""
    if not hasattr(node.instance, "fit"):
        return
    each = []
    for user in [
        node,
        *(other for other in graph.wiring.nodes.values() if other.sound and other.common.like == node.name),
    ]:
        parts = [part.taking(_selected(graph, user, part)) for part in covered(graph, user, train)]
        each.append([Column(name, parts) for name in columns_read(user)])
    columns = [functools.reduce(operator.add, same) for same in zip(*filter(None, each), strict=False)]
    with blamed_on(node):
        # Through JSON at once, so that a fresh encoder and a loaded one cannot differ.
        node.instance.fitted = json.loads(json.dumps(node.instance.fit(*arrange(node, columns))))


def encode(graph: Graph, node: Node, parts: list[Rows], notes: Counter[str] | None = None) -> Encoded:
    chunks = (chunk for part in parts for chunk in chunks_of(part, columns_read(node)))
    return _joined((_encode_chunk(graph, node, chunk, notes) for chunk in chunks), sum(part.size for part in parts))


def _encode_chunk(graph: Graph, node: Node, rows: Rows, notes: Counter[str] | None) -> Encoded:
    selected = _selected(graph, node, rows)
    with blamed_on(node):
        columns = [Column(name, [rows.taking(selected)], notes) for name in columns_read(node)]
        result = node.instance.encode(*arrange(node, columns))
        if isinstance(result, Ragged):
            return Ragged(_tensor(result.values), _spread(_tensor(result.lengths).long(), selected))
        return _spread(_tensor(result), selected)


def _selected(graph: Graph, node: Node, rows: Rows) -> np.ndarray | slice:
    """The rows that pass an encoder's `when`, where that mask comes straight from a column."""
    mask = graph.producers.get(node.mask or "")
    if mask is None or mask.role != ENCODER:
        return slice(None)
    return np.asarray(encode(graph, mask, [rows]))


def _spread(values: Tensor, selected: np.ndarray | slice) -> Tensor:
    if isinstance(selected, slice):
        return values
    full = values.new_zeros(len(selected), *values.shape[1:])
    full[torch.from_numpy(selected)] = values
    return full


def _tensor(values: Any) -> Tensor:
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.require(values, requirements=["C", "W"]))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _joined(chunks: Iterator[Any], size: int) -> Encoded:
    first = next(chunks)
    if isinstance(first, Ragged):
        parts: Iterable[Any] = zip(first, *chunks, strict=True)
        return Ragged(*map(torch.cat, parts))
    if len(first) == size:
        return first
    result, start = first.new_empty(size, *first.shape[1:]), 0
    while first is not None:
        result[start : start + len(first)] = first
        start, first = start + len(first), next(chunks, None)
    return result
