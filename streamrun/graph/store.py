"""The encoded streams of one split, from which a batch is a gather."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamrun.config.tree import shown
from streamrun.data.dataset import Rows
from streamrun.data.plan import Batch
from streamrun.errors import Mistake, Problem, Problems, suggest
from streamrun.graph import encoding
from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import spans
from streamrun.graph.values import Padded, Ragged, Value

EXPAND_ONCE_BYTES = 2**26  # larger streams stay compact, and are expanded batch by batch


class Layout(NamedTuple):
    """All that decides a batch's shapes. Batches of one layout can replay one CUDA graph."""

    counts: tuple[int, ...]
    times: tuple[int, ...] = ()  # the padded length of each stored sequence


class Stored:
    """One stream's rows."""

    def __init__(self, encoded: encoding.Encoded, expand: Callable[[Tensor], Tensor] | None = None) -> None:
        self.expand = expand
        self.is_sequence = isinstance(encoded, Ragged)
        if isinstance(encoded, Ragged):
            self.values, self.lengths = encoded
            self.host_lengths = self.lengths.numpy()
            self.starts = self.lengths.cumsum(0) - self.lengths
            if not len(self.values):
                self.values = self.values.new_zeros(1, *self.values.shape[1:])
        else:
            self.values = encoded

    def to(self, device: torch.device) -> None:
        for name in ("values", "lengths", "starts") if self.is_sequence else ("values",):
            setattr(self, name, getattr(self, name).to(device))

    def longest(self, index: np.ndarray) -> int:
        return int(self.host_lengths[index].max(initial=1)) if self.is_sequence else 0

    def gather(self, index: Tensor, time: int) -> Value:
        if not self.is_sequence:
            return self.values.index_select(0, index)
        lengths, steps = self.lengths.index_select(0, index), torch.arange(time, device=index.device)
        real = steps < lengths[:, None]
        places = (self.starts.index_select(0, index)[:, None] + steps) * real
        values = self.values.index_select(0, places.view(-1)).view(*places.shape, *self.values.shape[1:])
        return Padded(values * real.view(*real.shape, *[1] * (values.ndim - 2)), lengths)

    def expanded(self, value: Any) -> Value:
        return value if self.expand is None else self.expand(value)


class Store:
    def __init__(self, graph: Graph, rows: encoding.SplitRows, streams: Iterable[str]) -> None:
        """Encodes what `streams` need, and puts it on the graph's device."""
        self.graph, self.rows = graph, rows
        self.sizes = [rows[name].size if name in rows else 0 for name in graph.datasets]
        self.size = sum(self.sizes)
        self.starts = np.cumsum([0, *self.sizes]).tolist()
        self.notes: Counter[str] = Counter()
        self.stored: dict[str, Stored] = {}
        self.bucketed = False  # pads sequences to a few lengths, so that few layouts occur
        self._everything = frozenset(index for index, size in enumerate(self.sizes) if size)
        problems = Problems()
        for node in graph.needed(streams):
            if node.role == ENCODER and (parts := encoding.covered(graph, node, rows)):
                with problems.collect():
                    require_columns(node, parts)
                    self.add(node.name, Stored(encoding.encode(graph, node, parts, self.notes), node.call))
        problems.raise_any()
        self._check_alignment()

    def add(self, name: str, stored: Stored) -> None:
        stored.to(self.graph.device)
        spec = self.graph.specs[name]
        expanded_bytes = 4 * len(stored.values) * np.prod(spec.item_shape)
        if stored.expand and not stored.is_sequence and expanded_bytes <= EXPAND_ONCE_BYTES:
            stored = Stored(stored.expand(stored.values).contiguous())
        self.stored[name] = stored

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every row once, in source order. A batch holds rows of one data set."""
        for dataset, size in enumerate(self.sizes):
            for start in range(0, size, batch_size):
                positions = np.arange(start, min(size, start + batch_size)) + self.starts[dataset]
                yield Batch(tuple(len(positions) * (other == dataset) for other in range(len(self.sizes))), positions)

    def rows_in(self, batch: Batch) -> Iterator[tuple[str, Rows]]:
        """A batch's rows in their sources, by data set, in the batch's order."""
        for dataset, positions in enumerate(np.split(batch.positions, np.cumsum(batch.counts)[:-1])):
            if len(positions):
                name = self.graph.datasets[dataset]
                yield name, self.rows[name].taking(positions - self.starts[dataset])

    def feed(self, batch: Batch) -> tuple[Layout, list[Tensor]]:
        """The host's part of a batch: its layout, and the tensors that differ between batches of that layout."""
        times = [
            self._padded_length(stored.longest(self._index(name, batch.counts, batch.positions)))
            for name, stored in self.stored.items()
            if stored.is_sequence
        ]
        return Layout(batch.counts, tuple(times)), [torch.from_numpy(batch.positions)]

    def streams(self, layout: Layout, fed: list[Tensor]) -> dict[str, Any]:
        """The device's part. A stream with no rows in the batch is absent."""
        streams = {}
        times = iter(layout.times)
        for name, stored in self.stored.items():
            index, time = self._index(name, layout.counts, fed[0]), next(times) if stored.is_sequence else 0
            if index.shape[0]:
                streams[name] = stored.expanded(stored.gather(index, time))
        return streams

    def _padded_length(self, longest: int) -> int:
        step = max(8, 2 ** (longest.bit_length() - 2)) if self.bucketed else 1
        return int(-(-longest // step) * step)

    def _index(self, name: str, counts: tuple[int, ...], positions: Any) -> Any:
        """Where a batch's rows lie in a stream that may leave out some data sets."""
        datasets = self.graph.covers[name].datasets
        if datasets >= self._everything:
            return positions
        pieces, stored_before = [], 0
        for dataset in sorted(datasets):
            for start, stop in spans(counts, self.graph.wiring.everywhere.datasets, frozenset({dataset})):
                shift = self.starts[dataset] - stored_before
                pieces.append(positions[start:stop] - shift if shift else positions[start:stop])
            stored_before += self.sizes[dataset]
        join: Any = torch.cat if isinstance(positions, Tensor) else np.concatenate
        return pieces[0] if len(pieces) == 1 else join([positions[:0], *pieces])

    def _check_alignment(self) -> None:
        for node, *names in self.graph.aligned:
            if not all(name in self.stored for name in names):
                continue
            for batch in self.in_order(2**20):
                if node.cover.masks or not any(batch.counts[dataset] for dataset in node.cover.datasets):
                    continue
                first, second = (
                    self.stored[n].host_lengths[self._index(n, batch.counts, batch.positions)] for n in names
                )
                for row in np.flatnonzero(first != second)[:1]:
                    _, rows = next(self.rows_in(batch))
                    found = f"'{names[0]}' has {first[row]} items and '{names[1]}' {second[row]}"
                    message = f"needs sequences of one length: {found}."
                    raise Mistake(Problem(message, rows.source.place(int(rows.numbers[row])), node.key))


def require_columns(node: Node, parts: Iterable[Rows]) -> None:
    for part in parts:
        present = part.source.table.column_names
        for name in encoding.columns_read(node):
            if name not in present:
                hint = suggest(name, present) if "mean" in suggest(name, present) else ""
                file = shown(part.source.locate(0)[0])
                raise Mistake(Problem(f"there is no column '{name}', which '{node.name}' needs.{hint}", file))
