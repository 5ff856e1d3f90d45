"""Parses a sweep's `key=a,b` arguments into fixed settings, those to compare, and those to average over."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from streamrun.config.layers import COMMAND_LINE
from streamrun.errors import Mistake, Problems

MAX_TRIALS = 10_000

Point = dict[str, str]  # values as they are typed, by key

_NUMBER = r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_PIECES = r"""(?:(?<=[,\[{:\s])|^)(?:"(?:\\.|[^"\\])*"|'(?:''|[^'])*')|(?s:.)"""  # a quoted value, or a character


class Span(NamedTuple):
    """`low..high` or `low..high:log`, both ends included."""

    low: float
    high: float
    log: bool

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


@dataclass
class Space:
    fixed: Point = field(default_factory=dict)
    axes: dict[str, list[str] | Span] = field(default_factory=dict)
    repeats: dict[str, list[str]] = field(default_factory=dict)  # seeds and folds

    def grid(self) -> list[Point]:
        return product({key: values for key, values in self.axes.items() if not isinstance(values, Span)})

    def samples(self) -> list[Point]:
        """A few points that between them hold every listed value and both ends of every span."""
        choices = {}
        for key, axis in self.axes.items():
            choices[key] = [str(axis.low), str(axis.high)] if isinstance(axis, Span) else axis
        first = {key: values[0] for key, values in choices.items()}
        points = [first]
        for key, values in choices.items():
            points += [first | {key: value} for value in values[1:]]
        return points


def read_space(words: Sequence[str], searches: bool) -> Space:
    space, problems, seen = Space(), Problems(), set()
    for word in words:
        key, equals, text = word.partition("=")
        with problems.collect(COMMAND_LINE, key):
            if not equals:
                raise Mistake("a setting is written key=a,b with no spaces, as in training.optimizer.lr=1e-3,1e-2.")
            if key in seen:
                raise Mistake("is given twice.")
            seen.add(key)
            is_repeat = re.fullmatch(r"seed|data\.[^.]+\.fold", key)
            span = _span(text)
            if span and searches and not is_repeat:
                space.axes[key] = span
                continue
            values = _whole_numbers(span) if span else split_values(text)
            if len(values) == 1:
                space.fixed[key] = values[0]
            elif is_repeat:
                space.repeats[key] = values
            else:
                space.axes[key] = values
    problems.raise_any()
    return space


def split_values(text: str) -> list[str]:
    """Splits at the commas outside brackets and quotes."""
    values, depth = [""], 0
    for piece in re.findall(_PIECES, text):
        if piece in ("[", "{"):
            depth += 1
        elif piece in ("]", "}"):
            depth -= 1
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    if len(values) > 1:
        values = [value.strip() for value in values]
        if "" in values:
            raise Mistake("has an empty value. Write the values with commas and no spaces, and null for none.")
        if len(set(values)) < len(values):
            raise Mistake(f"lists '{max(values, key=values.count)}' twice.")
    return values


def product(axes: dict[str, list[str]]) -> list[Point]:
    check_size(math.prod(map(len, axes.values())))
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def check_size(trials: int) -> None:
    if trials > MAX_TRIALS:
        raise Mistake(f"that makes {trials:,} trials, and a sweep may have {MAX_TRIALS:,}. --search tries a sample.")


def as_words(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def spelled(point: Point) -> str:
    return " ".join(as_words(point))


def _span(text: str) -> Span | None:
    match = re.fullmatch(rf"({_NUMBER})\.\.({_NUMBER})(:log)?", text)
    if not match:
        return None
    span = Span(_number(match[1]), _number(match[2]), log=bool(match[3]))
    if not -math.inf < span.low < span.high < math.inf or (span.log and span.low <= 0):
        raise Mistake("a range goes from a lower number to a higher one, and with ':log' both are above 0.")
    return span


def _number(text: str) -> float:
    return int(text) if re.fullmatch(r"[-+]?\d{1,18}", text) else float(text)


def _whole_numbers(span: Span) -> list[str]:
    if span.log or not span.is_whole:
        raise Mistake("a grid cannot hold all of this range. List values, or add --search tpe --trials N.")
    check_size(int(span.high - span.low) + 1)
    return [str(number) for number in range(int(span.low), int(span.high) + 1)]
