"""What a component may offer besides `forward`, `encode` or `write`, and the one place that finds out what it does.

No protocol has to be inherited from. A method counts only if it takes its protocol's arguments, so a model from
elsewhere may have an `initialise` or a `describe` of its own.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa
from torch import nn

from streamrun.data.column import Column
from streamrun.graph.spec import Spec
from streamrun.graph.values import Value


class AnyComponent(Protocol):
    adjustable: Sequence[str]  # the parameters that may still be overridden on a trained run
    fills_padding: bool  # its output's padding holds values that were asked for, so golden files keep them

    def initialise(self) -> None:
        """Runs after the constructor, except where the weights will come from a checkpoint."""

    def describe(self, spec: Spec) -> Spec:
        """Amends the first output's `Spec`."""


class Encoder(Protocol):
    fitted: Any  # set to what `fit` returned, also when a run is opened
    refit: bool  # the result of `fit` is never cached
    costly: bool | Callable[..., bool]  # worth caching, however few rows there are

    def fit(self, *columns: Column) -> Any:
        """Learns from the training rows, and returns anything that JSON can hold."""

    def files(self, *columns: Column) -> Iterable[Path]:
        """The files that `encode` reads for these cells."""

    def expand(self, stored: Value) -> Value:
        """Runs on each batch, so that the stored form can be compact."""


class LossOrMetric(Protocol):
    compares_rows: bool  # its result depends on which rows share a batch
    higher_is_better: bool | None

    def finish(self, *sums: Any) -> float | None:
        """Makes the reported number from the sums, or from the gathered items."""

    def tables(self, *sums: Any) -> Mapping[str, pa.Table]:
        """Tables by name, such as a confusion matrix."""


class Exporter(Protocol):
    splits: Sequence[str] | None
    dialect: Any  # it writes one table in this `Dialect`, which `export-streams` may send elsewhere

    def file(self, name: str, split: str) -> str:
        """Where it will write, so that two exports never overwrite each other."""


class Hooks:
    """The optional parts of a component. A method that it lacks is None, and an attribute has its default."""

    def __init__(self, component: Any = None) -> None:
        self._component = component

        self.adjustable: Sequence[str] | None = getattr(component, "adjustable", None)
        self.fills_padding: bool = getattr(component, "fills_padding", False)
        self.initialise = self._method(AnyComponent.initialise)
        self.describe = self._method(AnyComponent.describe)

        self.refit: bool = getattr(component, "refit", False)
        self.costly: bool | Callable[..., bool] = getattr(component, "costly", False)
        self.fit = self._method(Encoder.fit)
        self.files = self._method(Encoder.files)
        self.expand = self._method(Encoder.expand)

        self.compares_rows: bool = getattr(component, "compares_rows", False)
        self.higher_is_better: bool | None = getattr(component, "higher_is_better", None)
        self.finish = self._method(LossOrMetric.finish)
        self.tables = self._method(LossOrMetric.tables)

        self.splits: Sequence[str] | None = getattr(component, "splits", None)
        self.writes_table = hasattr(component, "dialect")
        self.file = self._method(Exporter.file)

    @property
    def fitted(self) -> Any:
        return getattr(self._component, "fitted", None)

    def _method(self, declared: Callable[..., Any]) -> Callable[..., Any] | None:
        method: Callable[..., Any] | None = getattr(self._component, declared.__name__, None)
        if not callable(method) or isinstance(method, nn.Module):
            return None
        _self, *arguments = inspect.signature(declared).parameters.values()
        takes_any_number = any(argument.kind is argument.VAR_POSITIONAL for argument in arguments)
        signature = inspect.signature(method)
        bind = signature.bind_partial if takes_any_number else signature.bind
        try:
            bind(*arguments)
        except TypeError:
            return None
        return method
