"""The job of `validate` on a config: build the experiment, encode its data, and list its streams."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from streamrun.config.layers import Overrides
from streamrun.engine.device import torch_settings
from streamrun.engine.distributed import Distributed
from streamrun.graph.declaration import ENCODER, LOSS, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import RowSubset
from streamrun.graph.wiring import column_of
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import Setup, prepare
from streamrun.jobs.splits import data_notes, encode_splits
from streamrun.tools.describe import findings


@dataclass
class ValidConfig:
    graph: Graph
    trains: bool  # it has a loss, or a weight that is not frozen
    header: list[str]
    streams: list[list[str]]  # a row under `header` for each
    notes: list[str]


def validate_config(config: Path, overrides: Overrides) -> ValidConfig:
    """Raises a `Mistake` for whatever would stop `train` before its first step."""
    setup = prepare(config, overrides)
    graph = setup.graph
    trains = bool(graph.having(LOSS)) or _has_trainable_weights(graph)
    with torch_settings(setup.experiment.training, graph.device):
        splits = assemble(setup, Distributed(), to_check=True).splits if trains else encode_splits(setup)
        choosing = [f"data.{column}" for dataset in setup.datasets.values() for column in dataset.config.columns]
        choosing += map(graph.wiring.resolve, setup.experiment.training.streams_named())
        notes = [*data_notes(splits), *findings(graph, splits, choosing)]
    header = ["stream", "made by", "type", f"rows ({' / '.join(setup.splits)})", "weights", "inputs"]
    return ValidConfig(graph, trains, header, [*_column_rows(setup), *_component_rows(setup)], notes)


def _has_trainable_weights(graph: Graph) -> bool:
    return any(weight.requires_grad for node in graph.nodes.values() for weight in node.weights)


def _column_rows(setup: Setup) -> Iterator[list[str]]:
    graph = setup.graph
    for stream, cover in graph.covers.items():
        if column := column_of(stream):
            name = stream if column in graph.nodes else column
            yield [name, "data", str(graph.column_spec(stream)), _row_counts(setup, cover), "", ""]


def _component_rows(setup: Setup) -> Iterator[list[str]]:
    for node in setup.graph.nodes.values():
        if column_of(node.name):
            continue
        row_counts = _row_counts(setup, node.cover)
        for stream in node.outputs or [node.name]:
            weights = _weight_count(node) if stream == node.name else ""
            yield [stream, node.declaration.name, _type(setup.graph, node, stream), row_counts, weights, _inputs(node)]


def _type(graph: Graph, node: Node, stream: str) -> str:
    if node.role not in (ENCODER, MODEL):
        return node.role
    spec = graph.specs[stream]
    if spec.vocabulary and spec.element != "float":
        return f"{spec} of {spec.size:,}"
    return str(spec)


def _row_counts(setup: Setup, cover: RowSubset) -> str:
    """How many rows of each split a stream covers."""
    datasets = [name for index, name in enumerate(setup.graph.datasets) if index in cover.datasets]
    sizes = [sum(rows.size for name, rows in setup.rows(split).items() if name in datasets) for split in setup.splits]
    text = " / ".join(f"{size:,}" for size in sizes)
    if len(setup.datasets) > 1:
        text += f" of {', '.join(datasets)}"
    if cover.masks:
        masks = sorted(mask.removesuffix(".#rows") for mask in cover.masks)
        return f"up to {text}, by {', '.join(masks)}"
    return text


def _weight_count(node: Node) -> str:
    count = sum(weight.numel() for weight in node.weights)
    if node.common.like or not count:
        return ""
    return f"{count:,} frozen" if node.common.freeze else f"{count:,}"


def _inputs(node: Node) -> str:
    names = [column_of(stream) or stream for stream in node.sources]
    if len(names) > 6:
        names = [*names[:4], f"and {len(names) - 4} more"]
    return ", ".join(names)
