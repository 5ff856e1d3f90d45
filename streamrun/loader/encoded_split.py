"""The encoded streams of one split. A batch is made by gathering rows from them."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from streamrun.data.dataset import Rows
from streamrun.errors import Mistake, Problem, Problems, nearest, shown, suggest
from streamrun.graph import encoding
from streamrun.graph.declaration import ENCODER
from streamrun.graph.encoded_stream import EncodedStream
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import spans
from streamrun.graph.values import Padded
from streamrun.loader import prefetch
from streamrun.loader.batch_sampler import Batch

EXPAND_ONCE_BYTES = 2**26  # larger streams stay compact, and are expanded batch by batch


class Layout(NamedTuple):
    """All that decides a batch's shapes. Batches of one layout can replay one recording."""

    counts: tuple[int, ...]
    times: tuple[int, ...] = ()  # the padded length of each stored sequence


class MicroBatch(NamedTuple):
    """A batch as the host hands it to a step."""

    layout: Layout
    tensors: list[Tensor]  # the rows' positions, and then their values in each stream that stays on the host

    def to(self, device: torch.device, copy: bool = False) -> "MicroBatch":
        return MicroBatch(self.layout, [tensor.to(device, non_blocking=True, copy=copy) for tensor in self.tensors])


class EncodedSplit:
    def __init__(self, graph: Graph, rows: encoding.SplitRows, streams: Iterable[str]) -> None:
        """Encodes what `streams` need, and puts it on the graph's device."""
        self.graph = graph
        self.rows = rows
        self.wanted = list(streams)
        self.sizes = [rows[name].size if name in rows else 0 for name in graph.datasets]
        self.size = sum(self.sizes)
        self.starts = np.cumsum([0, *self.sizes]).tolist()
        self.notes: Counter[str] = Counter()
        self.stored: dict[str, EncodedStream] = {}
        self.computed_once: list[str] = []  # the frozen components whose outputs are stored
        self.bucketed = False  # pads sequences to a few lengths, so that few layouts occur
        self._any_on_host = False  # some stream is too large for the device
        self._prefetcher: prefetch.Prefetcher | None = None
        self._datasets_with_rows = frozenset(index for index, size in enumerate(self.sizes) if size)
        problems = Problems()
        for node in graph.needed(self.wanted):
            if node.role != ENCODER:
                continue
            parts = encoding.covered(graph, node, rows)
            if parts:
                with problems.collect():
                    require_columns(node, parts)
                    encoded = encoding.encode_split(graph, node, parts, self.notes)
                    self.add(node.name, EncodedStream(encoded, node.hooks.expand))
        problems.raise_any()
        self._check_alignment()

    def add(self, name: str, stored: EncodedStream) -> None:
        stored.on_host = not fits(stored.values.nbytes, self.graph.device)
        if not stored.on_host:
            stored.to(self.graph.device)
            expanded_bytes = 4 * len(stored.values) * np.prod(self.graph.specs[name].item_shape)
            if stored.expand and not stored.is_sequence and expanded_bytes <= EXPAND_ONCE_BYTES:
                stored = EncodedStream(stored.expand(stored.values.clone()).contiguous())  # `expand` may work in place
        self.stored[name] = stored
        self.keep_only(self.stored)

    def keep_only(self, names: Container[str]) -> None:
        self.stored = {name: stored for name, stored in self.stored.items() if name in names}
        self._any_on_host = any(stored.on_host for stored in self.stored.values())
        host_bytes = sum(stored.values.nbytes for stored in self.stored.values() if stored.values.is_cpu)
        self._prefetcher = None
        if host_bytes >= prefetch.FROM_BYTES:
            self._prefetcher = prefetch.Prefetcher(self._touch, host_bytes / self.size)

    def prefetch(self, positions: np.ndarray, done: int) -> None:
        """Says which rows an epoch holds, and how many of them have been fed."""
        if self._prefetcher:
            self._prefetcher.ahead(positions, done)

    def in_order(self, batch_size: int) -> Iterator[Batch]:
        """Every row once, in source order. A batch holds rows of one data set."""
        for dataset, size in enumerate(self.sizes):
            for start in range(0, size, batch_size):
                yield self.batch_of(dataset, start, start + batch_size)

    def batch_of(self, dataset: int, start: int, stop: int) -> Batch:
        """A run of rows of one data set."""
        positions = np.arange(start, min(stop, self.sizes[dataset])) + self.starts[dataset]
        counts = [0] * len(self.sizes)
        counts[dataset] = len(positions)
        return Batch(tuple(counts), positions)

    def rows_in(self, batch: Batch) -> Iterator[tuple[str, Rows]]:
        """A batch's rows in their sources, by data set, in the batch's order."""
        for dataset, positions in enumerate(np.split(batch.positions, np.cumsum(batch.counts)[:-1])):
            if len(positions):
                name = self.graph.datasets[dataset]
                yield name, self.rows[name].taking(positions - self.starts[dataset])

    def feed(self, batch: Batch) -> MicroBatch:
        """The host's part of gathering a batch."""
        times = [
            self._padded_length(stored, self._index(name, batch.counts, batch.positions))
            for name, stored in self.stored.items()
            if stored.is_sequence
        ]
        layout, positions = Layout(batch.counts, tuple(times)), torch.from_numpy(batch.positions)
        if self._any_on_host:
            return MicroBatch(layout, [positions, *self._gather_on_host(layout, positions)])
        return MicroBatch(layout, [positions])

    def streams(self, micro_batch: MicroBatch) -> dict[str, Any]:
        """The device's part of gathering a batch. A stream with no rows in the batch is absent."""
        layout, (positions, *from_host) = micro_batch
        streams = {}
        times = iter(layout.times)
        for name, stored in self.stored.items():
            index = self._index(name, layout.counts, positions)
            time = next(times) if stored.is_sequence else 0
            if not index.shape[0]:
                continue
            if stored.on_host:
                # A copy, since `expand` and components may work in place, and a step may be run again.
                values = from_host.pop(0).clone()
                value = Padded(values, from_host.pop(0)) if stored.is_sequence else values
                streams[name] = stored.expanded(value)
            else:
                streams[name] = stored.expanded(stored.gather(index, time))
        return streams

    def _gather_on_host(self, layout: Layout, positions: Tensor) -> list[Tensor]:
        """In pinned memory, so that the copy and the next gather overlap the step."""
        tensors: list[Tensor] = []
        times = iter(layout.times)
        for name, stored in self.stored.items():
            index = self._index(name, layout.counts, positions)
            time = next(times) if stored.is_sequence else 0
            if stored.on_host and index.shape[0]:
                value = stored.gather(index, time)
                tensors += value if isinstance(value, Padded) else [value]
        return [tensor.pin_memory() for tensor in tensors] if self.graph.device.type == "cuda" else tensors

    def _touch(self, positions: np.ndarray) -> None:
        """Reads these rows of the memory-mapped streams, so that the step finds them in memory."""
        ordered = np.sort(positions)
        counts = tuple(np.diff(np.searchsorted(ordered, self.starts)).tolist())
        for name, stored in self.stored.items():
            if stored.values.is_cpu and stored.values.numel():
                prefetch.touch_rows(stored, self._index(name, counts, ordered))

    def _padded_length(self, stored: EncodedStream, index: np.ndarray) -> int:
        longest = stored.longest(index)
        if not self.bucketed:
            return longest
        step = max(8, 2 ** (longest.bit_length() - 2))
        return min(math.ceil(longest / step) * step, stored.max_length)  # a model may have no position past that

    def _index(self, name: str, counts: tuple[int, ...], positions: Any) -> Any:
        """Where a batch's rows lie in a stream that may leave out some data sets."""
        datasets = self.graph.covers[name].datasets
        if datasets >= self._datasets_with_rows:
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
        for node, first, second in self.graph.aligned:
            if first in self.stored and second in self.stored:
                for batch in self.in_order(2**20):
                    if any(batch.counts[dataset] for dataset in node.cover.datasets):
                        self._require_equal_lengths(node, first, second, batch)

    def _require_equal_lengths(self, node: Node, first: str, second: str, batch: Batch) -> None:
        def index(name: str) -> np.ndarray:
            return self._index(name, batch.counts, batch.positions)

        first_lengths = self.stored[first].host_lengths[index(first)]
        second_lengths = self.stored[second].host_lengths[index(second)]
        differ = first_lengths != second_lengths
        for mask in node.cover.masks & self.stored.keys():
            differ &= self.stored[mask].values.cpu().numpy()[index(mask)]
        if differ.any():
            row = differ.argmax()
            _, rows = next(self.rows_in(batch))
            found = f"'{first}' has {first_lengths[row]} items and '{second}' {second_lengths[row]}"
            message = f"needs sequences of one length: {found}."
            raise Mistake(Problem(message, rows.source.place(int(rows.numbers[row])), node.key))


def fits(size: int, device: torch.device) -> bool:
    """Whether so many more bytes leave half of a device's memory for the model. On a CPU, everything fits."""
    if device.type != "cuda":
        return True
    free, total = torch.cuda.mem_get_info(device)
    return size <= max(EXPAND_ONCE_BYTES, free - total / 2)


def require_columns(node: Node, parts: Iterable[Rows]) -> None:
    for part in parts:
        present = part.source.table.column_names
        for name in encoding.columns_read(node):
            if name not in present:
                hint = suggest(name, present) if nearest(name, present) else ""
                file = shown(part.source.locate(0)[0])
                raise Mistake(Problem(f"there is no column '{name}', which '{node.name}' needs.{hint}", file))
