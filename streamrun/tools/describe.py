"""What `validate` says about the data and the graph, beyond that they are sound."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from streamrun.data.tokenising import UNKNOWN_TOKEN
from streamrun.graph.declaration import ENCODER, EXPORTER, LOSS, METRIC, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.values import Padded, rows_at
from streamrun.graph.wiring import column_of
from streamrun.loader.encoded_split import EncodedSplit

_CLASSES_NAMED = 8
_BATCH_ELEMENTS = 2**20


def findings(graph: Graph, stores: dict[str, EncodedSplit], choosing: Sequence[str]) -> list[str]:
    """`choosing` are the streams by which rows are split or drawn."""
    read_by_models = {source for node in graph.having(MODEL) for source in node.sources}
    targets = {source for node in graph.having(LOSS, METRIC) for source in node.sources} - read_by_models
    features = [
        name
        for name in stores["train"].stored
        if name not in targets and all(name in s.stored for s in stores.values())
    ]
    surveys = {split: _Survey(store, features) for split, store in stores.items()}
    lines = []
    for name, counts in surveys["train"].ids.items():
        vocabulary = graph.specs[name].vocabulary or ()
        if UNKNOWN_TOKEN in vocabulary:
            unknown = vocabulary.index(UNKNOWN_TOKEN)
            rates = (
                f"{split} {_share(s.ids[name][unknown], s.ids[name].sum())}"
                for split, s in surveys.items()
                if name in s.ids
            )
            lines.append(f"Unknown tokens in '{name}': {', '.join(rates)}.")
        elif name in targets:
            lines.append(
                f"Classes of '{name}' in train: {_balance(Counter(dict(zip(vocabulary, counts, strict=True))))}."
            )
    for split, survey in surveys.items():
        for dataset, digests in survey.digests.items() if split != "train" and features else ():
            if shared := np.isin(np.concatenate(digests), np.concatenate(surveys["train"].digests[dataset])).sum():
                size = sum(map(len, digests))
                lines.append(
                    f"{split}: {shared:,} of the {size:,} rows of '{dataset}' have the same inputs as a training row."
                )
    weights = {id(weight): weight for node in graph.nodes.values() for weight in node.weights}.values()
    trainable = sum(weight.numel() for weight in weights if weight.requires_grad)
    sizes = f"Weights: {sum(weight.numel() for weight in weights):,}, of which {trainable:,} are trained."
    return [*lines, *_leaks(graph, targets), *_unused(graph, choosing), *[sizes] * bool(weights)]


class _Survey:
    """One pass over a split's encoded streams."""

    def __init__(self, store: EncodedSplit, features: list[str]) -> None:
        graph = store.graph
        self.ids: dict[str, np.ndarray] = {}  # how often each id occurs
        self.digests: dict[str, list[np.ndarray]] = {}  # a number for each row's features, by data set
        width = sum(
            math.prod(graph.specs[name].item_shape) * (stored.host_lengths.max(initial=1) if stored.is_sequence else 1)
            for name, stored in store.stored.items()
        )
        for batch in store.in_order(max(1, int(_BATCH_ELEMENTS / max(width, 1)))):
            layout, fed = store.feed(batch)
            streams = store.streams(layout, [tensor.to(graph.device) for tensor in fed])
            digests = np.zeros(len(batch.positions), np.uint64)
            for name, value in streams.items():
                spec = graph.specs[name]
                if spec.vocabulary and spec.element == "int":
                    mask = streams.get(graph.producers[name].mask or "")
                    own = value if mask is None else rows_at(value, mask)
                    ids = (own.values[own.mask] if isinstance(own, Padded) else own).cpu().numpy().reshape(-1)
                    self.ids[name] = self.ids.get(name, 0) + np.bincount(ids[ids >= 0], minlength=spec.size)
                for number, part in (
                    enumerate(value if isinstance(value, Padded) else [value]) if name in features else ()
                ):
                    digests += _digests(part, 2 * features.index(name) + number)
            self.digests.setdefault(graph.datasets[int(np.argmax(batch.counts))], []).append(digests)


def _digests(rows: Any, seed: int) -> np.ndarray:
    """A random sum of each row's bits. Zeros add nothing, so padding does not change it."""
    bits = (rows.float().view(torch.int32) if rows.is_floating_point() else rows).cpu().numpy().reshape(len(rows), -1)
    factors = np.random.default_rng(seed).bit_generator.random_raw(bits.shape[1])
    digests: np.ndarray = np.einsum("ij,j->i", bits, factors, dtype=np.uint64, casting="unsafe")
    return digests


def _share(part: float, whole: float) -> str:
    return f"{part / max(whole, 1):.1%}"


def _balance(counts: Counter[str]) -> str:
    ranked = [f"{name} {_share(count, counts.total())}" for name, count in counts.most_common()]
    if len(ranked) > _CLASSES_NAMED + 2:
        ranked[_CLASSES_NAMED - 1 : -1] = [f"{len(ranked) - _CLASSES_NAMED:,} more"]
    return ", ".join(ranked)


def _leaks(graph: Graph, targets: set[str]) -> Iterator[str]:
    """A sequence may well be its own target, a step later."""
    for node in graph.having(LOSS):
        target = graph.producers[node.sources[-1]]
        if target.name not in targets or target.role != ENCODER or graph.specs[target.name].is_sequence:
            continue
        for encoder in graph.needed(node.sources[:1]):
            if encoder.role == ENCODER and encoder is not target:
                for column in map(column_of, set(encoder.sources) & set(target.sources)):
                    yield f"'{encoder.name}' gives the model column '{column}', the target of '{node.name}'."


def _unused(graph: Graph, choosing: Sequence[str]) -> Iterator[str]:
    if not graph.nodes:
        return
    ends = [stream for node in graph.having(LOSS, METRIC, EXPORTER) for stream in (*node.sources, *node.cover.masks)]
    ends += choosing
    lent = {name for node in graph.nodes.values() for name in graph.wiring.upstream(node)}
    named = {s for node in graph.nodes.values() for s in (*node.sources, node.mask, f"data.{node.common.by}")}
    columns = [
        name
        for stream in graph.covers
        if stream not in named and stream not in choosing and (name := column_of(stream))
    ]
    used = graph.needed(ends)
    idle = [node.name for node in graph.having(ENCODER, MODEL) if node not in used and node.name not in lent]
    if unused := [*filter(lambda name: not column_of(name), idle), *columns]:
        more = f" and {len(unused) - 20:,} more" * (len(unused) > 20)
        yield f"No component reads: {', '.join(unused[:20])}{more}."
    trained = {id(weight) for node in graph.needed(node.name for node in graph.having(LOSS)) for weight in node.weights}
    for node in graph.nodes.values():
        if any(weight.requires_grad and id(weight) not in trained for weight in node.weights):
            yield f"No loss reaches the weights of '{node.name}', so they stay as they start."
