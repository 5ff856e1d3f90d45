"""Turns a component into one plain function of its streams' values."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from streamrun.config.signature import Argument
from streamrun.errors import Failure, Mistake, Problems
from streamrun.graph.node import Node
from streamrun.graph.routing import padded_to
from streamrun.graph.spec import Spec
from streamrun.graph.values import Padded, tensor_of
from streamrun.plugins import describe


@contextmanager
def blamed_on(node: Node, doing: str = "") -> Iterator[None]:
    """Before the run, whatever a component raises is a mistake in the config or the data."""
    problems = Problems()
    with problems.collect(node.tree.origin.place, node.key):
        try:
            yield
        except (Mistake, Failure, MemoryError):
            raise
        except Exception as error:
            raise Mistake(f"{node.declaration.name} failed{doing and ' '}{doing}: {describe(error)}") from error
    problems.raise_any()


def arrange(node: Node, values: Sequence[Any]) -> list[Any]:
    """One value for each of `node.sources`, as positional arguments."""
    arguments: list[Any] = []
    given, start = 0, 0
    for name, port in node.declaration.inputs.items():
        own = list(values[start : (start := start + len(node.inputs.get(name, ())))])
        if port.variadic:
            arguments += own
        else:
            arguments.append(own if port.many else own[0] if own else port.default)
        given = len(arguments) if own or port.many else given
    return arguments[:given]


def adapt_inputs(node: Node, specs: Mapping[str, Spec]) -> Callable[..., Any]:
    """A function of the values of `node.sources`. Where nothing needs adapting, it is the component itself."""
    function, ports = node.instance, node.declaration.inputs
    bare = [
        specs[stream].is_sequence and ports[port].takes == {Tensor}
        for port, streams in node.inputs.items()
        for stream in streams
    ]
    if norms := [part for part in (function.modules() if node.module else ()) if _is_batch_norm(part)]:
        function = _tolerating_one_row(function, norms)
    order = list(range(len(bare)))
    if not any(bare) and arrange(node, order) == order:
        return function

    def call(*values: Any) -> Any:
        return function(
            *arrange(node, [value.values if strip else value for value, strip in zip(values, bare, strict=True)])
        )

    return call


def evenly_padded(call: Callable[..., Any], matched: Sequence[bool]) -> Callable[..., Any]:
    """Sequences of equal lengths are padded differently where their streams cover different rows."""

    def evened(*values: Any) -> Any:
        pairs = list(zip(values, matched, strict=True))
        time = max(value.values.shape[1] for value, evens in pairs if evens)
        return call(*(padded_to(value, time) if evens else value for value, evens in pairs))

    return evened


def named_outputs(result: Any) -> dict[str, Any]:
    """A component's result by port. Plain tuples count from 0."""
    if isinstance(result, Tensor | Padded) or not isinstance(result, tuple | list | dict):
        return {"": result}
    named = (
        result
        if isinstance(result, dict)
        else dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    )
    return {str(name): value for name, value in named.items() if isinstance(value, Tensor | Padded)}


def adapt_outputs(call: Callable[..., Any], lenders: dict[str, int | None]) -> Callable[..., Any]:
    """`lenders` has, for each output, the input whose lengths it takes. Several outputs come as a tuple."""
    if lenders == {"": None}:
        return call

    def adapted(*values: Any) -> Any:
        named = named_outputs(call(*values))
        outputs = [named[port] if i is None else Padded(named[port], values[i].lengths) for port, i in lenders.items()]
        return tuple(outputs) if outputs[1:] else outputs[0]

    return adapted


def spec_argument(argument: Argument, node: Node, specs: Mapping[str, Spec]) -> Any:
    own = [specs[stream] for stream in node.inputs.get(argument.name, ())]
    return own if node.declaration.inputs[argument.name].many else own[0] if own else None


def _is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def _tolerating_one_row(function: Callable[..., Any], norms: list[nn.Module]) -> Callable[..., Any]:
    """One row has no variance, so it is normalised with the running statistics."""

    def call(*values: Any) -> Any:
        first = values[0][0] if isinstance(values[0], list) else values[0]
        if not isinstance(first, Tensor | Padded) or tensor_of(first).shape[0] > 1:
            return function(*values)
        resting = [norm.eval() for norm in norms if norm.training]
        try:
            return function(*values)
        finally:
            for norm in resting:
                norm.train()

    return call
