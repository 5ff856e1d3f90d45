"""Computes a frozen component once for a split, where its inputs are the same on every epoch."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from streamrun.config.training import Training
from streamrun.engine.evaluate import forward, run_pass
from streamrun.files import progress
from streamrun.files.cache import key_of
from streamrun.files.cached_arrays import LARGE_BYTES, Open, cached_arrays
from streamrun.graph import encoding, random_state
from streamrun.graph.cache_keys import component_key, original
from streamrun.graph.declaration import ENCODER, MODEL
from streamrun.graph.encoded_stream import EncodedStream
from streamrun.graph.graph import Graph
from streamrun.graph.model import ComponentError, Model
from streamrun.graph.node import Node
from streamrun.graph.packing import Packer, unpacked
from streamrun.graph.values import Padded, Ragged, rows_at
from streamrun.loader.encoded_split import EncodedSplit

BATCH_SIZE = 32  # fixed, since it changes the bits, and one result should serve every training.batch_size
MAX_BYTES = 2**34
COSTLY_WORK = 1e9  # weights times rows


def compute_once(model: Model, store: EncodedSplit, training: Training) -> None:
    """Stores such components' outputs, and lets go of the streams that only they needed."""
    graph = store.graph
    frozen = [node for node in graph.needed(store.wanted) if _is_worth_storing(store, node)]
    fixed = {stream for node in frozen if _is_fixed(model, store, node, training) for stream in node.outputs}
    if not fixed:
        return
    rest = graph.needed(store.wanted, fixed)
    used = {*store.wanted, *(stream for node in rest if node.role != ENCODER for stream in node.sources)}
    used |= {mask for node in rest for mask in node.cover.masks}
    nodes = [node for node in frozen if fixed & used & set(node.outputs)]
    for node in nodes:
        _store(model, store, node, [stream for stream in node.outputs if stream in used], training)
    store.keep_only(used | {node.name for node in rest})
    store.computed_once = [node.name for node in nodes]


def _is_worth_storing(store: EncodedSplit, node: Node) -> bool:
    graph = store.graph
    if node.role != MODEL or not original(graph, node).common.freeze or not _rows(store, node):
        return False
    is_lookup = len(node.weights) == 1 and graph.specs[node.sources[0]].element != "float"
    timelines = {graph.specs[stream].timeline for stream in node.outputs} - {None}
    return not is_lookup and timelines <= store.stored.keys() and _bytes(store, node) <= MAX_BYTES


def _is_fixed(model: Model, store: EncodedSplit, node: Node, training: Training) -> bool:
    """Whether a row gets the same result on every epoch, whatever its batch mates. A few rows are tried."""
    graph = store.graph
    if any(_may_change(graph, step) for step in graph.needed(node.outputs)):
        return False
    dataset = next(index for index in sorted(node.cover.datasets) if store.sizes[index])
    in_float32 = training.model_copy(update={"precision": "float32"})

    def first_row(among: int) -> list[torch.Tensor]:
        batch = store.batch_of(dataset, 0, among)
        streams = forward(model, store, batch, node.outputs, in_float32).streams
        values = (rows_at(streams[name], slice(1)) for name in node.outputs)
        return [(value.values[value.mask] if isinstance(value, Padded) else value).double() for value in values]

    with random_state.preserved(graph.device):
        draws_before = _next_draws(graph.device)
        try:
            model.train()
            together = first_row(among=4)
            model.eval()
            alone = first_row(among=1)
        except ComponentError:  # the step will meet it too, and explain it
            return False
        if _next_draws(graph.device) != draws_before:
            return False
    pairs = zip(together, alone, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in pairs)


def _next_draws(device: torch.device) -> list[float]:
    """They change if anything has drawn from any generator."""
    with random_state.preserved(device):
        return [random.random(), np.random.random(), torch.rand(1).item(), torch.rand(1, device=device).item()]


def _may_change(graph: Graph, step: Node) -> bool:
    own = original(graph, step)
    is_trained = step.module is not None and bool(step.module.state_dict()) and not own.common.freeze
    uses_other_components = any(own.parameters[name] for name in own.declaration.references)
    is_routed = bool(step.cover.masks) or step.declaration.covers_any
    return is_trained or uses_other_components or is_routed or step.keeps_python_state


def _store(model: Model, store: EncodedSplit, node: Node, streams: Sequence[str], training: Training) -> None:
    graph, rows = store.graph, _rows(store, node)
    large = _bytes(store, node) >= LARGE_BYTES or rows * sum(w.numel() for w in node.weights) >= COSTLY_WORK

    def key() -> str:
        upstream = [
            encoding.key(graph, step, encoding.covered(graph, step, store.rows))
            if step.role == ENCODER
            else [component_key(graph, step), sorted(step.cover.datasets)]
            for step in graph.needed(streams)
        ]
        return key_of(upstream, streams, training.precision, training.threads, graph.device.type)

    def make(open_part: Open) -> Any:
        packers = [Packer(open_part, str(number)) for number in range(len(streams))]
        with progress.task(f"Computing '{node.name}' for {rows:,} rows", store.size, shown=large) as advance:
            in_fixed_batches = training.model_copy(update={"scoring_batch_size": BATCH_SIZE})
            for batch, routes in run_pass(model, store, streams, in_fixed_batches):
                for stream, packer in zip(streams, packers, strict=True):
                    value = routes.streams.get(stream)
                    if isinstance(value, Padded):
                        packer.add(Ragged(value.values[value.mask].cpu(), value.lengths.cpu()))
                    elif value is not None:
                        packer.add(value.cpu())
                advance(len(batch.positions))
        return [packer.layouts for packer in packers]

    layouts, parts = cached_arrays("frozen", key, make, large)
    for number, stream in enumerate(streams):
        store.add(stream, EncodedStream(unpacked(layouts[number], parts, str(number))))


def _rows(store: EncodedSplit, node: Node) -> int:
    return sum(store.sizes[dataset] for dataset in node.cover.datasets)


def _bytes(store: EncodedSplit, node: Node) -> int:
    specs = [store.graph.specs[stream] for stream in node.outputs]
    items = (len(store.stored[spec.timeline].values) if spec.timeline else _rows(store, node) for spec in specs)
    return sum(4 * count * math.prod(spec.item_shape) for count, spec in zip(items, specs, strict=True))
