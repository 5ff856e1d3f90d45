"""Reads text and timestamps as moments in time.

A column has few different days and times of day, so each is parsed once.
"""

import datetime
import functools
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.data.cells import MISSING_NUMBERS, BadCell, cast_or_none, nulled

Order = Literal["day_first", "month_first"]

DAY = 86_400

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_PARTS = r"(?s)^(?P<day>.*?)(?:(?:t|,? +)(?P<clock>\d\d?:\d\d(?::\d\d)?)(?P<fraction>\.\d+)?(?P<rest>.*))?$"
_TIME = re.compile(
    r"(?P<hour>\d+):(?P<minute>\d+):?(?P<second>\d*)\s*(?:(?P<half>[ap])\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_EPOCH = datetime.date(1970, 1, 1)
_NOT_A_DATE = "should hold a date such as 2024-01-31, and holds {}."


def as_seconds(cells: pa.Array, order: Order | None) -> np.ndarray:
    """Seconds since 1970, NaN where missing. A time with an offset is taken to UTC."""
    stamps = _timestamps(cells)
    if stamps is not None:
        per_second = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[stamps.type.unit]
        return stamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False) / per_second
    day, clock, fraction, rest = _parts(cells)
    seconds = pc.binary_join_element_wise("0", fraction, "").cast(pa.float64()).to_numpy(zero_copy_only=False)
    time = pc.binary_join_element_wise(clock, rest, "")
    return seconds + _each(day, lambda text: _day(text, order), cells) + _each(time, _time, cells)


def shown_order(cells: pa.Array) -> Order | None:
    """The order of day and month in the first cell that allows only one."""
    if _timestamps(cells) is not None:
        return None
    for text in _parts(cells)[0].drop_null().unique().to_pylist():
        match = re.search(r"\b(\d\d?)\D+(\d\d?)\D+\d{4}", text)
        if match and max(int(match[1]), int(match[2])) > 12:
            return "day_first" if int(match[1]) > 12 else "month_first"
    return None


def _timestamps(cells: pa.Array) -> pa.Array | None:
    """The quick way, for typed columns and ISO 8601."""
    if pa.types.is_timestamp(cells.type):
        return cells
    for zone in None, "UTC":
        stamps = cast_or_none(cells, pa.timestamp("us", zone))
        if stamps is not None:
            return stamps
    return None


def _parts(cells: pa.Array) -> list[pa.Array]:
    """Four arrays of text: the day, the time on the clock, the fraction of a second, and what follows."""
    text = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    return list(pc.extract_regex(nulled(text, pc.is_in(text, pa.array(MISSING_NUMBERS))), _PARTS).flatten())


def _each(text: pa.Array, parse: Callable[[str], float], cells: pa.Array) -> np.ndarray:
    """Parses each different text once. `parse` raises a ValueError whose message has {} where the cell belongs."""
    coded = text.dictionary_encode()
    values = []
    for code, part in enumerate(coded.dictionary.to_pylist()):
        try:
            values.append(parse(part))
        except ValueError as error:
            index = pc.index(coded.indices, code).as_py()
            raise BadCell(index, str(error).format(f"{cells[index].as_py()!r:.80}")) from None
    return np.array([*values, np.nan])[coded.indices.fill_null(len(values)).to_numpy()]


def _day(text: str, order: Order | None) -> float:
    """Seconds from 1970 to the start of a day."""
    parts = _day_parts(text)
    problem = _NOT_A_DATE
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    else:
        first, second, year = parts
        if len(year) == 2 and year.isdigit():
            raise ValueError("holds {}, whose year could be in any century. Write it with four digits.")
        day, month = _day_and_month(first, second, order)
        if order and (first + second).isdecimal():
            problem = f"holds {{}}, which is no date with 'date_order: {order}'."
    with suppress(ValueError, OverflowError):
        if len(year) == 4:
            return (datetime.date(int(year), _month_number(month), int(day)) - _EPOCH).days * DAY
    raise ValueError(problem)


def _day_parts(text: str) -> list[str]:
    """Year, month and day in the order in which they are written, without a weekday or the "th" of 4th."""
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +|(?<=\d)(st|nd|rd|th)\b", "", text)
    compact = re.fullmatch(r"([12]\d{3})(\d\d)(\d\d)", text)
    parts = list(compact.groups()) if compact else re.split(r"[-/.,\s]+", text)
    if re.fullmatch(r"\d{4}[-/]\d\d", text):  # a month stands for its first day
        parts.append("1")
    if len(parts) != 3 or not all(parts):
        raise ValueError(_NOT_A_DATE)
    return parts


def _day_and_month(first: str, second: str, order: Order | None) -> tuple[str, str]:
    if not (first + second).isdecimal():  # the month is a name
        is_day_first = first.isdigit()
    elif order:
        is_day_first = order == "day_first"
    elif max(int(first), int(second)) <= 12 and int(first) != int(second):
        raise ValueError("holds {}, which could be either of two days. Set 'date_order' to day_first or month_first.")
    else:
        is_day_first = int(first) >= int(second)
    return (first, second) if is_day_first else (second, first)


def _month_number(month: str) -> int:
    """From a number, or from three or more letters of a name."""
    for number, name in enumerate(_MONTHS, 1):
        if len(month) >= 3 and name.startswith(month):
            return number
    return int(month)


@functools.lru_cache(2**17)
def _time(text: str) -> float:
    """Seconds from midnight UTC."""
    match = _TIME.fullmatch(text or "0:0")
    if not match:
        raise ValueError(_NOT_A_DATE)
    hour, minute, second = int(match["hour"]), int(match["minute"]), int(match["second"] or 0)
    if hour > (12 if match["half"] else 24) or minute > 59 or second > 60:
        raise ValueError(_NOT_A_DATE)
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] == "p" else 0)
    offset = 3600 * int(match["zone_hours"] or 0) + 60 * int(match["zone_minutes"] or 0)
    if match["sign"] == "-":
        offset = -offset
    return 3600 * hour + 60 * minute + second - offset
