"""A built graph: its components in running order, and what is known of every stream."""

from collections.abc import Container, Iterable
from dataclasses import asdict
from typing import Any

import torch

from streamrun.graph.declaration import ENCODER, EXPORTER
from streamrun.graph.node import Node
from streamrun.graph.routing import Routes
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, column_of


class Graph:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.datasets, self.covers = wiring, wiring.datasets, wiring.covers
        self.nodes: dict[str, Node] = {}  # a column that is used as a tensor has one too, named like its stream
        self.specs: dict[str, Spec] = {}
        self.producers: dict[str, Node] = {}
        self.aligned: list[tuple[Node, str, str]] = []  # sequences that a component needs to be equally long
        self.device = torch.device("cpu")  # where its streams lie

    def having(self, *roles: str) -> list[Node]:
        return [node for node in self.nodes.values() if node.role in roles]

    def column_spec(self, stream: str) -> Spec:
        name = column_of(stream) or ""
        return next(columns[name] for columns in self.wiring.columns.values() if columns and name in columns)

    def needed(self, streams: Iterable[str], given: Container[str] = ()) -> list[Node]:
        """The components behind these streams, in running order. The search stops at the `given` streams."""
        found: set[Node] = set()
        pending = list(streams)
        while pending:
            stream = pending.pop()
            node = self.producers.get(stream)
            if node is None or node in found or stream in given:
                continue
            found.add(node)
            pending += node.cover.masks
            if node.role != ENCODER:
                pending += node.sources
        return [node for node in self.nodes.values() if node in found]

    def routes(self, streams: dict[str, Any], counts: tuple[int, ...]) -> Routes:
        """For finding out which of a batch's rows its streams cover."""
        return Routes(counts, streams, self.covers, self.device)

    def fitted(self) -> dict[str, Any]:
        """All that the graph took from the data: with it, the same graph can be built without any."""
        return {
            "columns": {
                dataset: {name: asdict(spec) for name, spec in (columns or {}).items()}
                for dataset, columns in self.wiring.columns.items()
            },
            "encoders": {
                node.name: {"fitted": node.hooks.fitted, "spec": vars(self.specs[node.name])}
                for node in self.having(ENCODER)
            },
            "wiring": {name: node.outline() for name, node in self.nodes.items() if node.role != EXPORTER},
        }
