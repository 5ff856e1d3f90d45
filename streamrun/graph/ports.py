"""Ports: what a component accepts, checked on every edge before the run."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from torch import Tensor

from streamrun.config.values import Count
from streamrun.data.column import Column
from streamrun.graph.spec import Spec
from streamrun.graph.values import Padded

Bound = dict[str, tuple[Any, str]]  # a dimension's size, and the stream that gave it


@dataclass(frozen=True)
class Port:
    """An element type, or several as in "int|float", and the names of a row's dimensions.

    `time` is a sequence's, `time?` allows one, and `...` stands for any number of others.
    With `matched`, dimensions of one name must agree across the component's ports; with "time", only lengths.
    """

    element: str = "any"
    dims: str = "time? ..."
    matched: bool | Literal["time"] = True

    def __str__(self) -> str:
        return f"{self.element}[{', '.join(self.dims.split())}]" if self.dims else self.element

    def sizes(self, spec: Spec) -> dict[str, Any] | None:
        """The size of each named dimension, or None if the stream does not fit."""
        if not self._takes_element(spec.element):
            return None
        names, shape = self.dims.split(), list(spec.item_shape)
        time = names.pop(0) if names and names[0] in ("time", "time?") else None
        if time != "time?" and spec.is_sequence != bool(time):
            return None
        sizes: list[Any] = shape
        if "..." in names:
            start = names.index("...")
            stop = len(shape) - (len(names) - start - 1)
            if stop < start:
                return None
            sizes = [*shape[:start], shape[start:stop], *shape[stop:]]
        if len(sizes) != len(names):
            return None
        found: dict[str, Any] = {"time": spec.is_sequence} if time else {}
        return found | dict(zip(names, sizes, strict=True))

    def _takes_element(self, element: str) -> bool:
        accepted = self.element.split("|")
        if element == "text" and "int" in accepted:  # a tensor holds text as ids
            return True
        return "any" in accepted or element in accepted

    def mismatch(self, stream: str, spec: Spec, bound: Bound) -> str | None:
        """Why the stream does not fit, if it does not. Its sizes are added to `bound`, for the later ports."""
        sizes = self.sizes(spec)
        if sizes is None:
            hint = ""
            if spec.is_sequence and "time" not in self.dims:
                hint = " 'pool' makes one vector of a sequence."
            elif len(spec.item_shape) > 1 and self.sizes(spec.but(shape=(1,))) is not None:
                hint = " 'flatten' makes a vector of it."
            return f"takes {self}, and '{stream}' is {spec}.{hint}"
        if self.matched is not True:
            return None
        for name, size in sizes.items():
            other_size, other = bound.setdefault(name, (size, f"'{stream}', which is {spec}"))
            if size != other_size:
                return f"gets '{stream}', which is {spec}, and its '{name}' does not match {other}."
        return None


Features = Annotated[Tensor, Port("float", "time? width", matched=False)]
Floats = Annotated[Tensor, Port("float", matched=False)]
Ids = Annotated[Tensor, Port("int", matched=False)]
Images = Annotated[Tensor, Port("float", "channels height width", matched=False)]
Steps = Annotated[Padded, Port("float", "time width", matched=False)]
Tokens = Annotated[Padded, Port("int", "time", matched=False)]

TAKES_A_STREAMS_SIZE = "a number, or the stream whose size to take"
NAMES_A_COMPONENT = "the name of a component"
READS_NUMBERS = "a column whose text is not needed"

NumberColumn = Annotated[Column, READS_NUMBERS]
Size = Annotated[Count, TAKES_A_STREAMS_SIZE]
Component = Annotated[Any, NAMES_A_COMPONENT]  # a parameter that arrives as that component's built instance
