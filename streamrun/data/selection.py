"""The keys that say which rows belong to a split."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from streamrun.config.values import Count, NonNegative, OneOrMore, Section, Share

_EDGE = r"(\d{1,18}|\d{1,3}(?:\.\d+)? ?%)"
_RANGE = re.compile(rf"(first|last) +{_EDGE}|{_EDGE}? *: *{_EDGE}?|(\d{{1,18}})", re.IGNORECASE)


def row_range(written: str, size: int) -> range:
    """The rows that `7`, `10:20`, `80%:90%`, `first 100` or `last 10%` stands for. It may reach past `size`."""

    def edge(text: str) -> int:
        return round(float(text[:-1]) * size / 100) if text.endswith("%") else int(text)

    match = _RANGE.fullmatch(written.strip())
    if not match:
        raise ValueError(f"should be rows such as 0:1000, 80%:90%, first 100, last 10% or [3, 5], not '{written}'")
    end, count, start, stop, single = match.groups()
    if single:
        return range(int(single), int(single) + 1)
    if not end:
        return range(edge(start or "0"), edge(stop or "100%"))
    if end.lower() == "first":
        return range(edge(count))
    if count.endswith("%"):  # `last 10%` starts exactly where `first 90%` stops, however the two round
        return range(edge(f"{100 - float(count[:-1]):.10f}%"), size)
    return range(size - int(count), size)


def _a_range(written: str) -> str:
    row_range(written, 0)
    return written


def _not_a_count(written: Any) -> Any:
    if isinstance(written, str) and re.fullmatch(r"[\d.]+ ?%?", written):
        raise ValueError(f"say which rows: 'first {written}', 'last {written}', or a list of row numbers")
    return written


Ranges = Annotated[OneOrMore[Annotated[str, AfterValidator(_a_range)]], BeforeValidator(_not_a_count)]


class Selection(Section):
    """Which of its source's rows a split takes."""

    share: Share | None = None
    where: dict[str, OneOrMore[str]] | None = None
    rows: Ranges | None = None
    limit: Count | None = None

    @property
    def picks(self) -> bool:
        """Whether it names its rows, and so leaves nothing to chance."""
        return bool(self.where) or self.rows is not None

    @model_validator(mode="after")
    def _drawn_or_picked(self) -> "Selection":
        if self.share and self.picks:
            raise ValueError("a share is drawn from train's rows, so it cannot have 'where' or 'rows' too")
        return self


class SplitSettings(Section):
    """How a data set's shares and folds are drawn."""

    stratify: str | None = None
    group: str | None = None
    folds: Annotated[Count, Field(ge=2)] | None = None
    fold: NonNegative | None = None
    seed: Annotated[NonNegative, Field(lt=2**63)] | None = None

    @model_validator(mode="after")
    def _one_of_the_folds(self) -> "SplitSettings":
        if self.folds:
            self.fold = self.fold or 0
        if self.fold is not None and not self.folds:
            raise ValueError("'fold' needs 'folds', the number of them")
        if self.folds and (self.fold or 0) >= self.folds:
            raise ValueError(f"'fold' counts from 0, so the last of {self.folds} is {self.folds - 1}")
        return self
