"""The graph as an `nn.Module`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from torch import nn

from streamrun.errors import Mistake, suggest
from streamrun.graph.declaration import ENCODER
from streamrun.graph.graph import Graph
from streamrun.graph.node import Node
from streamrun.graph.planning import Planner, Turn
from streamrun.graph.routing import Routes, RowSubset, cut
from streamrun.graph.values import tensor_of


class ComponentError(Exception):
    """A component raised during the run. The exception is the cause."""

    def __init__(self, name: str) -> None:
        super().__init__(f"in the component '{name}'")
        self.name = name


class Model(nn.Module):
    """Each component that is a module is a child under its own name, so a weight's key is `component.weight`."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._planner = Planner(graph)
        for node in graph.nodes.values():
            if node.module is not None and not node.common.like:
                # `add_module` would refuse a name that one of our methods has, such as `half` or `train`.
                self._modules[node.name] = node.module
        self.eval()

    def __getitem__(self, name: str) -> nn.Module:
        module = self._component(self._planner.graph.nodes[name]) if name in self._planner.graph.nodes else None
        if not isinstance(module, nn.Module):
            raise KeyError(f"no component that is a module is named '{name}'.{suggest(name, self._modules)}")
        return module

    def __setitem__(self, name: str, module: nn.Module) -> None:
        if name not in self._modules:
            raise KeyError(f"no component with a module of its own is named '{name}'.{suggest(name, self._modules)}")
        self._modules[name] = module

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "training":  # the mode, also where a component has this name
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def forward(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None, counts: tuple[int, ...] | None = None
    ) -> dict[str, Any]:
        """Returns the inputs and every stream that it computed on the way to `outputs`, by name.

        `inputs` are encoded streams. Without `outputs`, it computes all that they are enough for. With several data
        sets, `counts` says how many rows are of each, in the config's order. A stream that covers none is absent.
        """
        if not isinstance(inputs, Mapping) or isinstance(outputs, str):
            raise TypeError('give a dict of streams and a list of names, as in model({"pixels": x}, ["logits"]).')
        streams = dict(inputs)
        if not streams:
            return streams
        plan = self._planner.plan(None if outputs is None else tuple(outputs), tuple(inputs))
        routes = self._routes(streams, counts) if plan.is_routed else None
        for turn in plan.turns(routes.counts if routes else ()):
            node = turn.node
            if routes and node.role == ENCODER:
                _apply_mask(node, routes)
                continue
            values = _routed_inputs(turn, routes) if routes else [streams[name] for name in node.sources]
            if values is not None:
                streams.update(node.by_stream(self.run_component(node, values)))
        return streams

    def run_component(self, node: Node, values: Sequence[Any]) -> Any:
        try:
            return node.adapted(self._component(node))(*values)
        except Exception as error:
            raise ComponentError(node.name) from error

    def train(self, mode: bool = True) -> Self:
        """Frozen components stay in evaluation mode."""
        super().train(mode)
        for name in self:
            if self._planner.graph.nodes[name].common.freeze:
                self[name].eval()
        return self

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Like `load_state_dict`. It ignores other components' weights, and a misfit is a mistake in the config."""
        for name in self:
            prefix = f"{name}."
            own = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
            if misfit := load_or_explain(self[name], own):
                raise Mistake(self._planner.graph.nodes[name].problem(f"the saved weights do not fit: {misfit}"))

    def _component(self, node: Node) -> Any:
        """Looked up on each call, so that a copy of the model, or a module put in another's place, takes effect."""
        return self._modules.get(node.common.like or node.name, node.instance)

    def _routes(self, streams: dict[str, Any], counts: tuple[int, ...] | None) -> Routes:
        graph, first = self._planner.graph, tensor_of(next(iter(streams.values())))
        if counts is None and len(graph.datasets) > 1:
            raise ValueError(f"give 'counts', the number of rows of each data set: {', '.join(graph.datasets)}.")
        return Routes(counts or (len(first),), streams, graph.covers, first.device)


def load_or_explain(module: nn.Module, weights: Mapping[str, Any]) -> str | None:
    """Loads a state dict. Returns why it does not fit, if it does not."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        _heading, *reasons = str(error).splitlines()
        return " ".join(reason.strip() for reason in reasons) or str(error)
    return None


def _routed_inputs(turn: Turn, routes: Routes) -> Sequence[Any] | None:
    """A component's inputs, cut to the rows that it runs on. None if the batch has no such rows."""
    node = turn.node
    if turn.spans is not None:
        wholes = [routes.streams[name] for name in node.sources]
        return [cut(whole, spans) if spans else whole for whole, spans in zip(wholes, turn.spans, strict=True)]
    if node.declaration.covers_any:
        return routes.any_rows(node.name, node.sources, node.cover)
    return routes.shared_rows(node.sources, node.cover)


def _apply_mask(encoder: Node, routes: Routes) -> None:
    whole = routes.streams.pop(encoder.name, None)
    if routes.size(encoder.cover):
        routes.streams[encoder.name] = routes.narrow(whole, RowSubset(encoder.cover.datasets), encoder.cover)
