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

BATCH_SIZE = 32  # fixed, since it affects rounding, and one result should serve every training.batch_size
MAX_BYTES = 2**34
COSTLY_WORK = 1e9  # weights times rows


def compute_once(model: Model, data: EncodedSplit, training: Training) -> None:
    """Stores such components' outputs, and lets go of the streams that only they needed."""
    graph = data.graph
    frozen = [node for node in graph.needed(data.wanted) if _is_worth_storing(data, node)]
    fixed: set[str] = set()
    for node in frozen:
        if _is_fixed(model, data, node, training):
            fixed.update(node.outputs)
    if not fixed:
        return
    rest = graph.needed(data.wanted, fixed)
    used = set(data.wanted)  # the streams that a step still reads
    for node in rest:
        used.update(node.cover.masks)
        if node.role != ENCODER:
            used.update(node.sources)
    nodes = [node for node in frozen if fixed & used & set(node.outputs)]
    for node in nodes:
        _compute_and_store(model, data, node, [stream for stream in node.outputs if stream in used], training)
    data.keep_only(used | {node.name for node in rest})
    data.computed_once = [node.name for node in nodes]


def _is_worth_storing(data: EncodedSplit, node: Node) -> bool:
    graph = data.graph
    if node.role != MODEL or not original(graph, node).common.freeze or not _row_count(data, node):
        return False
    is_lookup = len(node.weights) == 1 and graph.specs[node.sources[0]].element != "float"
    timelines = {graph.specs[stream].timeline for stream in node.outputs} - {None}
    return not is_lookup and timelines <= data.stored.keys() and _output_bytes(data, node) <= MAX_BYTES


def _is_fixed(model: Model, data: EncodedSplit, node: Node, training: Training) -> bool:
    """Whether a row gets the same result on every epoch, whatever else is in its batch. A few rows are tried."""
    graph = data.graph
    if any(_may_change(graph, upstream) for upstream in graph.needed(node.outputs)):
        return False
    dataset = next(index for index in sorted(node.cover.datasets) if data.sizes[index])
    in_float32 = training.model_copy(update={"precision": "float32"})

    def first_row(batch_size: int) -> list[torch.Tensor]:
        batch = data.batch_of(dataset, 0, batch_size)
        streams = forward(model, data, batch, node.outputs, in_float32).streams
        values = (rows_at(streams[name], slice(1)) for name in node.outputs)
        return [(value.values[value.mask] if isinstance(value, Padded) else value).double() for value in values]

    with random_state.preserved(graph.device):
        draws_before = _next_draws(graph.device)
        try:
            model.train()
            together = first_row(batch_size=4)
            model.eval()
            alone = first_row(batch_size=1)
        except ComponentError:  # the step will meet it too, and explain it
            return False
        if _next_draws(graph.device) != draws_before:
            return False
    pairs = zip(together, alone, strict=True)
    return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-2, atol=1e-3) for a, b in pairs)


def _next_draws(device: torch.device) -> list[float]:
    """The next number of each random generator. They change if anything has drawn from one."""
    with random_state.preserved(device):
        return [random.random(), np.random.random(), torch.rand(1).item(), torch.rand(1, device=device).item()]


def _may_change(graph: Graph, node: Node) -> bool:
    own = original(graph, node)
    is_trained = node.module is not None and bool(node.module.state_dict()) and not own.common.freeze
    uses_other_components = any(own.parameters[name] for name in own.declaration.references)
    is_routed = bool(node.cover.masks) or node.declaration.covers_any
    return is_trained or uses_other_components or is_routed or node.keeps_python_state


def _compute_and_store(
    model: Model, data: EncodedSplit, node: Node, streams: Sequence[str], training: Training
) -> None:
    graph, rows = data.graph, _row_count(data, node)
    weight_count = sum(weight.numel() for weight in node.weights)
    large = _output_bytes(data, node) >= LARGE_BYTES or rows * weight_count >= COSTLY_WORK

    def key() -> str:
        keys = [_upstream_key(data, upstream) for upstream in graph.needed(streams)]
        return key_of(keys, streams, training.precision, training.threads, graph.device.type)

    def make(open_part: Open) -> Any:
        packers = [Packer(open_part, str(number)) for number in range(len(streams))]
        with progress.task(f"Computing '{node.name}' for {rows:,} rows", data.size, shown=large) as advance:
            in_fixed_batches = training.model_copy(update={"scoring_batch_size": BATCH_SIZE})
            for batch, routes in run_pass(model, data, streams, in_fixed_batches):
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
        data.add(stream, EncodedStream(unpacked(layouts[number], parts, str(number))))


def _upstream_key(data: EncodedSplit, node: Node) -> Any:
    graph = data.graph
    if node.role == ENCODER:
        return encoding.key(graph, node, encoding.covered(graph, node, data.rows))
    return [component_key(graph, node), sorted(node.cover.datasets)]


def _row_count(data: EncodedSplit, node: Node) -> int:
    return sum(data.sizes[dataset] for dataset in node.cover.datasets)


def _output_bytes(data: EncodedSplit, node: Node) -> int:
    total = 0
    for stream in node.outputs:
        spec = data.graph.specs[stream]
        items = len(data.stored[spec.timeline].values) if spec.timeline else _row_count(data, node)
        total += 4 * items * math.prod(spec.item_shape)
    return total
