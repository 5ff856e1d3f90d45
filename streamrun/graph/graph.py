"""A built graph: its components in running order, and what is known of every stream."""

from collections.abc import Container, Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from streamrun.errors import Mistake
from streamrun.graph.declaration import ENCODER, EXPORTER
from streamrun.graph.node import Node
from streamrun.graph.spec import Spec
from streamrun.graph.wiring import Wiring, column_of


class Graph:
    def __init__(self, wiring: Wiring) -> None:
        self.wiring, self.datasets, self.covers = wiring, wiring.datasets, wiring.covers
        self.nodes: dict[str, Node] = {}  # a column that is used as a tensor has one too, named like its stream
        self.specs: dict[str, Spec] = {}
        self.producers: dict[str, Node] = {}
        self.aligned: list[tuple[Node, str, str]] = []  # sequences that a component needs to be equally long
        self.device = torch.device("cpu")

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
            if stream not in given and (node := self.producers.get(stream)) and node not in found:
                found.add(node)
                pending += [*([] if node.role == ENCODER else node.sources), *node.cover.masks]
        return [node for node in self.nodes.values() if node in found]

    def modules(self) -> dict[str, nn.Module]:
        """Each module once, under the name of the component that made it."""
        own = (node for node in self.nodes.values() if not node.common.like)
        return {node.name: node.module for node in own if node.module is not None}

    def to(self, device: torch.device) -> None:
        self.device = device
        for module in self.modules().values():
            module.to(device)

    def set_training(self, training: bool) -> None:
        for module in self.modules().values():
            module.train(training)
        for name, module in self.modules().items():
            if self.nodes[name].common.freeze:
                module.eval()

    def weights(self) -> dict[str, Tensor]:
        """Parameters and buffers, as `component.name`."""
        modules = self.modules().items()
        return {key: value for name, module in modules for key, value in module.state_dict(prefix=f"{name}.").items()}

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, module in self.modules().items():
            own = {key.partition(".")[2]: value for key, value in weights.items() if key.partition(".")[0] == name}
            try:
                module.load_state_dict(own)
            except RuntimeError as error:
                detail = " ".join(str(error).split()[6:])
                raise Mistake(self.nodes[name].problem(f"the saved weights do not fit: {detail}")) from None

    def fitted(self) -> dict[str, Any]:
        """All that the graph took from the data: with it, the same graph can be built without any."""
        return {
            "columns": {
                dataset: {name: asdict(spec) for name, spec in (columns or {}).items()}
                for dataset, columns in self.wiring.columns.items()
            },
            "encoders": {
                node.name: {"fitted": getattr(node.instance, "fitted", None), "spec": vars(self.specs[node.name])}
                for node in self.having(ENCODER)
            },
            "wiring": {name: node.outline() for name, node in self.nodes.items() if node.role != EXPORTER},
        }
