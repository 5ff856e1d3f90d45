"""What `validate` reports about a valid experiment: class balance, unknown tokens, leaks and unused parts."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from streamrun.data.tokenising import UNKNOWN_TOKEN
from streamrun.graph.declaration import ENCODER, EXPORTER, LOSS, METRIC, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.values import Padded, Value, rows_at
from streamrun.graph.wiring import column_of
from streamrun.loader.encoded_split import EncodedSplit

_CLASSES_NAMED = 8
_UNUSED_NAMED = 20
_BATCH_ELEMENTS = 2**20


def findings(graph: Graph, splits: dict[str, EncodedSplit], choosing: Sequence[str]) -> list[str]:
    """The lines of the report. `choosing` are the streams by which rows are split or drawn."""
    read_by_models = {source for node in graph.having(MODEL) for source in node.sources}
    targets = {source for node in graph.having(LOSS, METRIC) for source in node.sources} - read_by_models
    features = [
        name
        for name in splits["train"].stored
        if name not in targets and all(name in data.stored for data in splits.values())
    ]
    statistics = {split: _SplitStatistics(data, features) for split, data in splits.items()}
    lines = list(_vocabularies(graph, statistics, targets))
    if features:
        lines += _duplicates(statistics)
    return [*lines, *_leaks(graph, targets), *_unused(graph, choosing), *_untrained(graph), *_weight_count(graph)]


class _SplitStatistics:
    """Gathered in one pass over a split's encoded streams."""

    def __init__(self, data: EncodedSplit, features: list[str]) -> None:
        graph = data.graph
        self.id_counts: dict[str, np.ndarray] = {}  # how often each id occurs, by stream
        self.row_hashes: dict[str, list[np.ndarray]] = {}  # of each row's features, by data set and batch
        for batch in data.in_order(_batch_size(data)):
            streams = data.streams(data.feed(batch).to(graph.device))
            hashes = np.zeros(len(batch.positions), np.uint64)
            for name, value in streams.items():
                spec = graph.specs[name]
                if spec.vocabulary and spec.element == "int":
                    mask = streams.get(graph.producers[name].mask or "")
                    self._count_ids(name, value if mask is None else rows_at(value, mask), spec.size)
                if name in features:
                    tensors = [value.values, value.lengths] if isinstance(value, Padded) else [value]
                    for number, tensor in enumerate(tensors):
                        hashes += _row_hashes(tensor, seed=2 * features.index(name) + number)
            dataset = graph.datasets[int(np.argmax(batch.counts))]
            self.row_hashes.setdefault(dataset, []).append(hashes)

    def _count_ids(self, name: str, value: Value, size: int) -> None:
        real_steps = value.values[value.mask] if isinstance(value, Padded) else value
        ids = real_steps.cpu().numpy().reshape(-1)
        self.id_counts[name] = self.id_counts.get(name, 0) + np.bincount(ids[ids >= 0], minlength=size)


def _batch_size(data: EncodedSplit) -> int:
    elements_per_row = 0
    for name, stored in data.stored.items():
        longest = stored.host_lengths.max(initial=1) if stored.is_sequence else 1
        elements_per_row += math.prod(data.graph.specs[name].item_shape) * int(longest)
    return max(1, _BATCH_ELEMENTS // max(elements_per_row, 1))


def _row_hashes(rows: torch.Tensor, seed: int) -> np.ndarray:
    """The sum of each row's bit patterns, times random factors. Zeros add nothing, so padding does not change it."""
    if rows.is_floating_point():
        rows = rows.float().view(torch.int32)
    bits = rows.cpu().numpy().reshape(len(rows), -1)
    factors = np.random.default_rng(seed).bit_generator.random_raw(bits.shape[1])
    hashes: np.ndarray = np.einsum("ij,j->i", bits, factors, dtype=np.uint64, casting="unsafe")
    return hashes


def _vocabularies(graph: Graph, statistics: dict[str, _SplitStatistics], targets: set[str]) -> Iterator[str]:
    """The share of unknown tokens in each text, and the class balance of each target."""
    for name, train_counts in statistics["train"].id_counts.items():
        vocabulary = graph.specs[name].vocabulary or ()
        if UNKNOWN_TOKEN in vocabulary:
            unknown = vocabulary.index(UNKNOWN_TOKEN)
            by_split = {split: found.id_counts[name] for split, found in statistics.items() if name in found.id_counts}
            shares = [f"{split} {_share(counts[unknown], counts.sum())}" for split, counts in by_split.items()]
            yield f"Unknown tokens in '{name}': {', '.join(shares)}."
        elif name in targets:
            classes = Counter(dict(zip(vocabulary, train_counts, strict=True)))
            yield f"Classes of '{name}' in train: {_balance(classes)}."


def _duplicates(statistics: dict[str, _SplitStatistics]) -> Iterator[str]:
    """Held-out rows that the model has in effect been trained on."""
    for split, found in statistics.items():
        if split == "train":
            continue
        for dataset, batches in found.row_hashes.items():
            hashes = np.concatenate(batches)
            shared = np.isin(hashes, np.concatenate(statistics["train"].row_hashes[dataset])).sum()
            if shared:
                rows = f"{shared:,} of the {len(hashes):,} rows of '{dataset}'"
                yield f"{split}: {rows} have the same inputs as a training row."


def _share(part: float, whole: float) -> str:
    return f"{part / max(whole, 1):.1%}"


def _balance(counts: Counter[str]) -> str:
    ranked = [f"{name} {_share(count, counts.total())}" for name, count in counts.most_common()]
    if len(ranked) > _CLASSES_NAMED + 2:
        ranked[_CLASSES_NAMED - 1 : -1] = [f"{len(ranked) - _CLASSES_NAMED:,} more"]
    return ", ".join(ranked)


def _leaks(graph: Graph, targets: set[str]) -> Iterator[str]:
    """Targets that are also features. Sequences are exempt, since a language model predicts its own input."""
    for node in graph.having(LOSS):
        target = graph.producers[node.sources[-1]]
        if target.name not in targets or target.role != ENCODER or graph.specs[target.name].is_sequence:
            continue
        for encoder in graph.needed(node.sources[:1]):
            if encoder.role == ENCODER and encoder is not target:
                for column in map(column_of, set(encoder.sources) & set(target.sources)):
                    yield f"'{encoder.name}' gives the model column '{column}', the target of '{node.name}'."


def _unused(graph: Graph, choosing: Sequence[str]) -> Iterator[str]:
    """Columns and components that no loss, metric or exporter depends on."""
    if not graph.nodes:
        return
    ends = [stream for node in graph.having(LOSS, METRIC, EXPORTER) for stream in (*node.sources, *node.cover.masks)]
    needed = graph.needed([*ends, *choosing])
    upstream = {name for node in graph.nodes.values() for name in graph.wiring.upstream(node)}
    unused = [
        node.name
        for node in graph.having(ENCODER, MODEL)
        if node not in needed and node.name not in upstream and not column_of(node.name)
    ]
    read: set[str | None] = set(choosing)
    for node in graph.nodes.values():
        read.update(node.sources, [node.mask, f"data.{node.common.by}"])
    for stream in graph.covers:
        column = column_of(stream)
        if column and stream not in read:
            unused.append(column)
    if unused:
        more = f" and {len(unused) - _UNUSED_NAMED:,} more" if len(unused) > _UNUSED_NAMED else ""
        yield f"No component reads: {', '.join(unused[:_UNUSED_NAMED])}{more}."


def _untrained(graph: Graph) -> Iterator[str]:
    losses = [node.name for node in graph.having(LOSS)]
    trained = {id(weight) for node in graph.needed(losses) for weight in node.weights}
    for node in graph.nodes.values():
        if any(weight.requires_grad and id(weight) not in trained for weight in node.weights):
            yield f"No loss reaches the weights of '{node.name}', so they stay as they start."


def _weight_count(graph: Graph) -> Iterator[str]:
    weights = {weight for node in graph.nodes.values() for weight in node.weights}  # a shared one counts once
    if weights:
        total = sum(weight.numel() for weight in weights)
        trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
        yield f"Weights: {total:,}, of which {trainable:,} are trained."
