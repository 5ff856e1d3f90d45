"""The part of a graph that some streams need, as a function of one batch."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import Routes, RowSubset, Spans, cut, rows_in, spans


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
        self._turns = lru_cache(maxsize=256)(self._plan_turns)

    def blocker(self) -> str | None:
        """Why a CUDA graph cannot replay this, naming the component."""
        for node in self.nodes:
            if reason := "runs on the rows that a mask picks" if node.cover.masks else node.blocker:
                return f"'{node.name}' {reason}"
        return None

    def run(self, streams: dict[str, Any], counts: tuple[int, ...]) -> Routes:
        """Adds to the stored `streams` all that is computed from them. A stream with no rows stays absent."""
        routes = Routes(counts, streams, self.graph.covers, self.graph.device)
        for node, pieces in self._turns(counts) if streams else ():
            values: Any
            if pieces == ():
                values = [streams[name] for name in node.sources]
            elif pieces:
                values = [
                    cut(streams[s], own) if own else streams[s] for s, own in zip(node.sources, pieces, strict=True)
                ]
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

    def _plan_turns(self, counts: tuple[int, ...]) -> list[tuple[Node, tuple[Spans, ...] | None]]:
        """The components that run on a batch with these counts, each with the spans of its rows in every input.

        An input that is taken whole has no spans, and neither has a component whose inputs all are. Where only the
        batch itself can tell, there is None.
        """
        turns: list[tuple[Node, tuple[Spans, ...] | None]] = []
        for node in self.nodes:
            if not self.routed:
                turns.append((node, ()))
            elif node.cover.masks or node.declaration.covers_any:
                turns.append((node, None))
            elif size := rows_in(counts, node.cover.datasets):
                among = (self.graph.covers[name].datasets for name in node.sources)
                pieces = tuple(
                    spans(counts, own, node.cover.datasets) if rows_in(counts, own) > size else () for own in among
                )
                turns.append((node, pieces if any(pieces) else ()))
        return turns

    def _apply_mask(self, node: Node, routes: Routes) -> None:
        whole = routes.streams.pop(node.name, None)
        if routes.size(node.cover):
            routes.streams[node.name] = routes.narrow(whole, RowSubset(node.cover.datasets), node.cover)
