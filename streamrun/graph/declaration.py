"""Reads a component's ports, parameters and outputs from its signatures."""

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Union, get_args, get_origin

from torch import Tensor, nn

from streamrun.config.signature import Argument, Parameters, arguments_of, constructor_arguments, evaluated
from streamrun.config.values import Count
from streamrun.data.column import Column
from streamrun.errors import Mistake
from streamrun.graph.ports import NAMES_A_COMPONENT, READS_NUMBERS, TAKES_A_STREAMS_SIZE, Port
from streamrun.graph.spec import Spec
from streamrun.graph.values import Gathered, Loss, Padded, Partial, Score

ENCODER, MODEL, LOSS, METRIC, EXPORTER = "encoder", "model", "loss", "metric", "exporter"

_SIZE_NAMES = ("size", "out_features", "out_channels", "output_size", "num_classes")
_WIDTH_NAMES = ("in_features", "input_size", "input_dim", "in_dim", "normalized_shape", "d_model", "embed_dim")


def _channels(spec: Spec) -> int:
    return spec.item_shape[0] if spec.item_shape else 1


# Arguments of classes from elsewhere that follow from the stream at the first port.
FROM_UPSTREAM: dict[str, Callable[[Spec], Any]] = {
    **dict.fromkeys(_WIDTH_NAMES, lambda spec: spec.width),
    **dict.fromkeys(("in_channels", "num_channels", "num_features"), _channels),
    "num_embeddings": lambda spec: spec.size,
    "batch_first": lambda spec: True,
}


@dataclass(frozen=True)
class Input:
    name: str
    port: Port
    takes: frozenset[type]  # of Tensor, Padded, Partial and Column
    many: bool
    variadic: bool
    default: Any
    reads_numbers: bool = False

    @property
    def required(self) -> bool:
        return self.default is Argument.empty


_EXPORTER_INPUT = Input(
    "streams", Port(), takes=frozenset({Tensor, Column}), many=True, variadic=False, default=Argument.empty
)


class Declaration:
    """A class with `forward` (or a function) works on tensors, one with `encode` on columns, one with `write` exports.

    A class may have both `encode` and `forward`, with the same ports. What it is wired to then decides.
    """

    def __init__(self, name: str, target: Any) -> None:
        self.name, self.target = name, target
        self.is_class = inspect.isclass(target)
        self.encodes = self.is_class and hasattr(target, "encode") and _takes_columns(target.encode)
        self.function = _tensor_function(target)
        self.exports = self.is_class and hasattr(target, "write") and not (self.function or self.encodes)
        if not (self.function or self.encodes or self.exports):
            if hasattr(target, "encode"):
                raise Mistake(f"'{name}' needs its columns annotated, as in: def encode(self, column: Column).")
            raise Mistake(f"'{name}' is not a component: it has no forward, encode or write method.")
        if self.exports:
            arguments = []
            self.inputs = {"streams": _EXPORTER_INPUT}
        else:
            arguments = _arguments(self.function or target.encode)
            self.inputs = {argument.name: _input(argument) for argument in arguments if _is_port(argument)}
        if self.is_class:
            settable = constructor_arguments(target)
        else:
            settable = [argument for argument in arguments if not _is_port(argument)]
        self.spec_arguments = [argument for argument in settable if _is_spec(argument, self.inputs)]
        settable = [argument for argument in settable if argument not in self.spec_arguments]
        self.sizes = [argument.name for argument in settable if _is_size(argument)]
        self.references = [argument.name for argument in settable if NAMES_A_COMPONENT in _parts(argument.annotation)]
        self.parameters = Parameters(name, map(self._as_written, settable), target.__doc__ or "")
        self.returns = _returns(self.function) if self.function else None

    @property
    def role(self) -> str:
        """As far as annotations tell. The dry run has the last word."""
        if not self.function:
            return EXPORTER if self.exports else ENCODER
        if self.returns is Loss:
            return LOSS
        return METRIC if self.returns in (Score, Gathered) else MODEL

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the outputs, where there are several."""
        if self.role != MODEL or self.returns is Padded:
            return ()
        return getattr(self.returns, "_fields", ())

    @property
    def covers_any(self) -> bool:
        """Whether it runs on the rows that any input covers, rather than all."""
        return self.exports or any(Partial in port.takes for port in self.inputs.values())

    def _as_written(self, argument: Argument) -> Argument:
        """Sizes and components are names in a config."""
        if argument.name in self.references:
            return argument.replace(annotation=str | None if argument.default is None else str)
        if argument.name in self.sizes:
            return argument.replace(annotation=Count | str | None if argument.default is None else Count | str)
        return argument


def _tensor_function(target: Any) -> Callable[..., Any] | None:
    if not inspect.isclass(target):
        return target
    forward = getattr(target, "forward", None)
    if forward is not None:
        return None if forward is nn.Module.forward else forward
    for base in target.__mro__:  # `target.__call__` would find the metaclass's, which constructs
        if "__call__" in vars(base):
            return vars(base)["__call__"]
    return None


def _arguments(function: Callable[..., Any]) -> list[Argument]:
    try:
        return arguments_of(function)
    except ValueError:  # torch's compiled functions have no signature
        return [Argument("inputs", Argument.VAR_POSITIONAL), Argument("options", Argument.VAR_KEYWORD)]


def _returns(function: Callable[..., Any]) -> Any:
    annotation = evaluated(getattr(function, "__annotations__", {}).get("return"), function)
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _parts(annotation: Any) -> list[Any]:
    """An annotation, and all the types and marks nested in it."""
    parts = [annotation]
    if get_origin(annotation) in (Annotated, Union, types.UnionType, list):
        for inner in get_args(annotation):
            parts += _parts(inner)
    return parts


def _takes(annotation: Any) -> frozenset[type]:
    return frozenset(kind for kind in (Tensor, Padded, Partial, Column) if kind in _parts(annotation))


def _takes_columns(function: Callable[..., Any]) -> bool:
    return any(Column in _takes(argument.annotation) for argument in _arguments(function))


def _is_port(argument: Argument) -> bool:
    if argument.kind in (Argument.KEYWORD_ONLY, Argument.VAR_KEYWORD) or Spec in _parts(argument.annotation):
        return False
    if _takes(argument.annotation):
        return True
    return _is_untyped(argument) and argument.default in (Argument.empty, None)


def _is_untyped(argument: Argument) -> bool:
    """An annotation that is still a string could not be evaluated."""
    return argument.annotation is Argument.empty or isinstance(argument.annotation, str)


def _is_spec(argument: Argument, inputs: dict[str, Input]) -> bool:
    if Spec in _parts(argument.annotation):
        if argument.name not in inputs:
            raise Mistake(f"its Spec '{argument.name}' needs a port of that name. Its ports are: {', '.join(inputs)}.")
        return True
    return argument.name in inputs and _is_untyped(argument)


def _is_size(argument: Argument) -> bool:
    if TAKES_A_STREAMS_SIZE in _parts(argument.annotation):
        return True
    return argument.name in _SIZE_NAMES and argument.annotation in (int, Count, Argument.empty)


def _input(argument: Argument) -> Input:
    parts = _parts(argument.annotation)
    takes = _takes(argument.annotation) or frozenset({Tensor})
    unstated = Port(dims="time ..." if takes == {Padded} else "time? ...", matched=False)
    port = next((part for part in parts if isinstance(part, Port)), unstated)
    variadic = argument.kind is Argument.VAR_POSITIONAL
    many = variadic or any(get_origin(part) is list for part in parts)
    return Input(argument.name, port, takes, many, variadic, argument.default, READS_NUMBERS in parts)
