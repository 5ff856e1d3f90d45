"""The part of a graph that some streams need, as a function of one batch."""

from collections.abc import Container, Iterable
from typing import Any

from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import Cover, Routes


class ComponentError(Exception):
    """A component raised during the run. The exception is the cause."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.name)
        self.node = node


class Program:
    def __init__(self, graph: Graph, streams: Iterable[str], given: Container[str] = ()) -> None:
        """`given` are the streams that a store provides."""
        self.graph = graph
        streams = list(streams)
        # An encoder's rows are stored whole, so one with a mask needs that, and takes a turn here to apply it.
        masks = [node.mask for node in graph.needed(streams) if node.role == ENCODER and node.mask]
        computed = {node for node in graph.needed([*streams, *masks], given) if node.role != ENCODER}
        self.nodes = [
            node for node in graph.needed(streams) if node in computed or (node.role == ENCODER and node.mask)
        ]
        self.routed = len(graph.datasets) > 1 or any(n.cover.masks or n.declaration.covers_any for n in self.nodes)

    def blocker(self) -> str | None:
        """Why a CUDA graph cannot replay this, naming the component."""
        for node in self.nodes:
            if reason := "runs on the rows that a mask picks" if node.cover.masks else node.blocker:
                return f"'{node.name}' {reason}"
        return None

    def run(self, streams: dict[str, Any], counts: tuple[int, ...]) -> Routes:
        """Adds to the stored `streams` all that is computed from them. A stream with no rows stays absent."""
        routes = Routes(counts, streams, self.graph.covers, self.graph.device)
        for node in self.nodes if streams else ():
            values: Any
            if not self.routed:
                values = [streams[name] for name in node.sources]
            elif node.role == ENCODER:
                self._apply_mask(node, routes)
                continue
            elif node.declaration.covers_any:
                values = routes.any_rows(node.name, node.sources, node.cover)
            else:
                values = routes.shared_rows(node.sources, node.cover)
            if values is None:
                continue
            try:
                result = node.call(*values)  # type: ignore[misc]
            except Exception as error:
                raise ComponentError(node) from error
            if len(node.outputs) == 1:
                streams[node.name] = result
            else:
                streams.update(zip(node.outputs, result, strict=True))
        return routes

    def _apply_mask(self, node: Node, routes: Routes) -> None:
        whole = routes.streams.pop(node.name, None)
        if routes.size(node.cover):
            routes.streams[node.name] = routes.narrow(whole, Cover(node.cover.datasets), node.cover)
