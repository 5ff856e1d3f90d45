"""Adapters, which turn a component into one plain function of its streams' values."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from streamrun.config.signature import Argument
from streamrun.errors import Failure, Mistake, Problems
from streamrun.graph.node import Adapter, Call, Node
from streamrun.graph.routing import padded_to
from streamrun.graph.spec import Spec
from streamrun.graph.values import Padded, tensor_of
from streamrun.plugins import describe

_BATCH_NORMS = (
    nn.BatchNorm1d,
    nn.BatchNorm2d,
    nn.BatchNorm3d,
    nn.LazyBatchNorm1d,
    nn.LazyBatchNorm2d,
    nn.LazyBatchNorm3d,
    nn.SyncBatchNorm,
)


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
            failed = f"failed {doing}" if doing else "failed"
            raise Mistake(f"{node.declaration.name} {failed}: {describe(error)}") from error
    problems.raise_any()


def arrange(node: Node, values: Sequence[Any]) -> list[Any]:
    """One value for each of `node.sources`, as positional arguments. Optional ports at the end are left out."""
    arguments: list[Any] = []
    remaining, given = list(values), 0
    for name, port in node.declaration.inputs.items():
        count = len(node.inputs.get(name, ()))
        own, remaining = remaining[:count], remaining[count:]
        if port.variadic:
            arguments += own
        elif port.many:
            arguments.append(own)
        else:
            arguments.append(own[0] if own else port.default)
        if own or port.many:
            given = len(arguments)
    return arguments[:given]


def input_adapters(node: Node, specs: Mapping[str, Spec]) -> list[Adapter]:
    """What makes a component take the values of `node.sources`. Most need nothing."""
    adapters: list[Adapter] = []
    if node.module is not None and _batch_norms(node.module):
        adapters.append(_tolerating_one_row)
    ports = node.declaration.inputs
    drops_lengths = [
        specs[stream].is_sequence and ports[port].takes == {Tensor}
        for port, streams in node.inputs.items()
        for stream in streams
    ]
    order = list(range(len(node.sources)))
    if any(drops_lengths) or arrange(node, order) != order:
        adapters.append(partial(_arranging, node, drops_lengths))
    return adapters


def _arranging(node: Node, drops_lengths: Sequence[bool], call: Call) -> Call:
    def arranged(*values: Any) -> Any:
        taken = [value.values if drops else value for value, drops in zip(values, drops_lengths, strict=True)]
        return call(*arrange(node, taken))

    return arranged


def evenly_padded(matched: Sequence[bool], call: Call) -> Call:
    """Sequences of equal lengths are padded differently where their streams cover different rows."""

    def evened(*values: Any) -> Any:
        pairs = list(zip(values, matched, strict=True))
        time = max(value.values.shape[1] for value, is_matched in pairs if is_matched)
        return call(*(padded_to(value, time) if is_matched else value for value, is_matched in pairs))

    return evened


def named_outputs(result: Any) -> dict[str, Any]:
    """A component's result by port. Plain tuples count from 0."""
    if isinstance(result, Tensor | Padded) or not isinstance(result, tuple | list | dict):
        return {"": result}
    if not isinstance(result, dict):
        names = getattr(result, "_fields", range(len(result)))
        result = dict(zip(names, result, strict=True))
    return {str(name): value for name, value in result.items() if isinstance(value, Tensor | Padded)}


def as_streams(lengths_from: Mapping[str, int | None], call: Call) -> Call:
    """`lengths_from` has, for each output, the input whose lengths it takes. Several outputs come as a tuple."""

    def adapted(*values: Any) -> Any:
        named = named_outputs(call(*values))
        outputs = [
            named[port] if index is None else Padded(named[port], values[index].lengths)
            for port, index in lengths_from.items()
        ]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    return adapted


def spec_argument(argument: Argument, node: Node, specs: Mapping[str, Spec]) -> Any:
    own = [specs[stream] for stream in node.inputs.get(argument.name, ())]
    if node.declaration.inputs[argument.name].many:
        return own
    return own[0] if own else None


def _batch_norms(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, _BATCH_NORMS)]


def _tolerating_one_row(module: Any) -> Call:
    """One row has no variance, so batch norm takes its running statistics for it."""

    def call(*values: Any) -> Any:
        first = values[0][0] if isinstance(values[0], list) else values[0]
        if not module.training or not isinstance(first, Tensor | Padded) or tensor_of(first).shape[0] > 1:
            return module(*values)
        resting = [norm.eval() for norm in _batch_norms(module) if norm.training]
        try:
            return module(*values)
        finally:
            for norm in resting:
                norm.train()

    return call
