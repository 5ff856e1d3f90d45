"""The value types that sections, readers and components declare."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from streamrun.config.tree import Map, Text

T = TypeVar("T")


class Section(BaseModel):
    """A map of the config with fixed keys. `short_form` names the key that a bare value stands for."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)
    short_form: ClassVar[str] = ""

    @model_validator(mode="before")
    @classmethod
    def _long_form(cls, value: Any) -> Any:
        if cls.short_form and isinstance(value, Map) and value.short_form is not None:
            return {cls.short_form: value.short_form} | value
        if cls.short_form and isinstance(value, str | int):
            return {cls.short_form: value}
        return value


def read_whole_number(value: Any) -> Any:
    """Lets a whole number be written as 1e6."""
    is_power = isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value)
    return float(value) if is_power else value


def read_untyped(value: Any) -> Any:
    """Where nothing declares a type, the spelling has to: numbers and switches first, and quoted text stays text."""
    if isinstance(value, dict):
        return {str(key): read_untyped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [read_untyped(item) for item in value]
    if not isinstance(value, Text):
        return value
    if not value.quoted:
        if re.fullmatch(r"[-+]?(0|[1-9]\d{0,30})", value):
            return int(value)
        if re.fullmatch(r"[-+]?((0|[1-9]\d*)\.?\d*[eE][-+]?\d+|\d*\.\d+|\d+\.)", value):
            return float(value)
        if value.is_null:
            return None
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
    return str(value)


def resolve_path(value: Any) -> Any:
    """A relative path starts from where it was written."""
    if not isinstance(value, Text):
        return value
    path = value.origin.folder / os.path.expanduser(value)
    return Path(os.path.normpath(path.parent.resolve() / path.name))


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _share(value: Any) -> Any:
    percent = re.fullmatch(r"(\d+\.?\d*) ?%", value) if isinstance(value, str) else None
    return float(percent[1]) / 100 if percent else value


Whole = Annotated[int, BeforeValidator(read_whole_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(read_whole_number)]
NonNegative = Annotated[int, Field(ge=0), BeforeValidator(read_whole_number)]
Positive = Annotated[float, Field(gt=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1), BeforeValidator(_share)]
FilePath = Annotated[Path, BeforeValidator(resolve_path)]
Untyped = Annotated[Any, BeforeValidator(read_untyped)]
OneOrMore = Annotated[list[T], BeforeValidator(_listed)]


class Ramp(Section):
    """A value that moves in a straight line from `start` to `end` over some steps or epochs, and stays there."""

    start: float
    end: float
    steps: Count | None = None
    epochs: Positive | None = None

    @model_validator(mode="after")
    def _one_length(self) -> "Ramp":
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("give either 'steps' or 'epochs'")
        return self

    def progress(self, step: int, epoch: float) -> float:
        """The share of the way that is done, from 0 to 1."""
        if self.steps:
            return min(1.0, step / self.steps)
        return min(1.0, epoch / (self.epochs or 1))

    def at(self, step: int, epoch: float) -> float:
        return self.start + (self.end - self.start) * self.progress(step, epoch)
