"""What is known about a stream before any batch runs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from streamrun.data.cells import is_text
from streamrun.errors import Mistake
from streamrun.formats.arrow import shape_of

MISSING = -100  # the id of a label that is not there: losses and metrics leave the row out
UNKNOWN = -1  # the id of a label that training never saw: metrics count it wrong, losses leave it out


class Scale(NamedTuple):
    """A stream holds (value - mean) / std. Scores and exports turn it back."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class Spec:
    element: str  # float, int, bool or text. In a tensor, text is held as ids into the vocabulary.
    shape: tuple[int | None, ...] = ()  # of one row. A sequence starts with None.
    vocabulary: tuple[str, ...] | None = None  # what ids stand for, or what a float's elements score
    scale: Scale | None = None
    names: tuple[str, ...] | None = None  # of a vector's elements, for export headers
    timeline: str | None = None  # the stream whose lengths a sequence has
    spacing: str | None = None  # how tokens make a text: with `spaces`, as `prose`, with `none` between, or as `bytes`
    joined: bool = False  # a sequence of tokens is exported as one text
    prepared_for: str | None = None  # the pretrained model that takes these ids or pixels, as JSON
    ending: str | None = None  # the last function, where it tells the values' range: linear, softmax, relu, ...

    @property
    def is_sequence(self) -> bool:
        return self.shape[:1] == (None,)

    @property
    def item_shape(self) -> tuple[int, ...]:
        """The shape of a row or, in a sequence, of one step."""
        return tuple(size for size in self.shape if size is not None)

    @property
    def is_probability(self) -> bool:
        return self.ending in ("sigmoid", "softmax")

    @property
    def width(self) -> int:
        return self.item_shape[-1] if self.item_shape else 1

    @property
    def size(self) -> int:
        """What `size: this stream` means."""
        return self.width if self.vocabulary is None else len(self.vocabulary)

    def require_scores(self) -> None:
        if self.is_probability:
            raise Mistake(
                f"gets probabilities, and would squash them again. Give it the scores before the {self.ending}."
            )

    def but(self, **changes: Any) -> "Spec":
        return replace(self, **changes)

    def meaning_from(self, other: "Spec") -> "Spec":
        return self.but(vocabulary=other.vocabulary, scale=other.scale, names=other.names, spacing=other.spacing)

    def __str__(self) -> str:
        if not self.shape:
            return self.element
        sizes = ", ".join(str(size or "time") for size in self.shape)
        return f"{self.element}[{sizes}]"

    @classmethod
    def of_column(cls, kind: pa.DataType) -> "Spec":
        shape, leaf = shape_of(kind)
        tests = {
            "float": pa.types.is_floating,
            "int": pa.types.is_integer,
            "bool": pa.types.is_boolean,
            "text": is_text,
        }
        for element, test in tests.items():
            if test(leaf):
                return cls(element, shape)
        return cls(str(leaf), shape)

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Spec":
        fields: dict[str, Any] = {key: tuple(item) if isinstance(item, list) else item for key, item in saved.items()}
        spec = cls(**fields)
        return spec.but(scale=Scale(*map(tuple, spec.scale))) if spec.scale else spec
