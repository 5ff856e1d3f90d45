"""Which components a forward pass runs, and on which rows. It is worked out once for each kind of batch."""

import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple, Self

from streamrun.errors import suggest
from streamrun.graph.declaration import ENCODER, EXPORTER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.routing import Spans, rows_in, spans


class Turn(NamedTuple):
    """A component's turn in a forward pass."""

    node: Node
    # For each input, where the component's rows lie in it; empty where it takes them all.
    # None where masks decide that, so that only the batch itself can tell.
    spans: tuple[Spans, ...] | None = None


class Plan:
    """The components between some inputs and outputs, in running order."""

    def __init__(self, graph: Graph, outputs: Sequence[str], inputs: Container[str]) -> None:
        self.graph = graph
        # An encoder's rows are stored whole, so one with a mask needs that mask, and takes a turn to apply it.
        masked = [node for node in graph.needed(outputs) if node.role == ENCODER and node.mask]
        masks = [node.mask for node in masked if node.mask]
        computed = [node for node in graph.needed([*outputs, *masks], inputs) if node.role != ENCODER]
        self.nodes = [node for node in graph.nodes.values() if node in computed or node in masked]
        self.is_routed = len(graph.datasets) > 1 or any(map(_is_routed_by_batch, self.nodes))
        if len(graph.datasets) == 1:  # with several, a stream is absent from a batch that has no rows for it
            for node in graph.needed(outputs, inputs):
                if node.role == ENCODER:
                    raise KeyError(f"these outputs need '{node.name}' among the inputs.")
        self._unrouted_turns = [Turn(node) for node in self.nodes]
        self._routed_turns = functools.lru_cache(maxsize=256)(self._find_turns)

    def turns(self, counts: tuple[int, ...]) -> list[Turn]:
        """`counts` are the batch's rows of each data set. A component that gets no rows has no turn."""
        return self._routed_turns(counts) if self.is_routed else self._unrouted_turns

    def _find_turns(self, counts: tuple[int, ...]) -> list[Turn]:
        turns = []
        for node in self.nodes:
            if _is_routed_by_batch(node):
                turns.append(Turn(node))
            elif rows_in(counts, node.cover.datasets):
                turns.append(Turn(node, tuple(self._spans(node, source, counts) for source in node.sources)))
        return turns

    def _spans(self, node: Node, source: str, counts: tuple[int, ...]) -> Spans:
        has, wants = self.graph.covers[source].datasets, node.cover.datasets
        return spans(counts, has, wants) if rows_in(counts, has) > rows_in(counts, wants) else ()


class Planner:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._plans: dict[Any, Plan] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a model has its own modules, and shares the wiring."""
        return self

    def plan(self, outputs: tuple[str, ...] | None, inputs: tuple[str, ...]) -> Plan:
        """Without `outputs`, the plan computes all that the inputs are enough for."""
        if (outputs, inputs) not in self._plans:
            for name in (*inputs, *(outputs or ())):
                if name not in self.graph.covers:
                    raise KeyError(f"no stream is named '{name}'.{suggest(name, self.graph.specs)}")
            wanted = self._computable(inputs) if outputs is None else outputs
            self._plans[outputs, inputs] = Plan(self.graph, wanted, inputs)
        return self._plans[outputs, inputs]

    def _computable(self, inputs: Sequence[str]) -> list[str]:
        streams = list(inputs)
        for node in self.graph.nodes.values():
            needs = [*node.sources, node.mask] if node.mask else node.sources
            if node.role not in (ENCODER, EXPORTER) and all(name in streams for name in needs):
                streams += node.outputs
        return streams


def _is_routed_by_batch(node: Node) -> bool:
    return bool(node.cover.masks) or node.declaration.covers_any
