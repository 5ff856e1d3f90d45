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

from streamrun.data.cells import MISSING_NUMBERS, BadCell, nulled

Order = Literal["day_first", "month_first"]

DAY = 86_400

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_PARTS = r"(?s)^(?P<day>.*?)(?:(?:t|,? +)(?P<clock>\d\d?:\d\d(?::\d\d)?)(?P<fraction>\.\d+)?(?P<rest>.*))?$"
_EPOCH = datetime.date(1970, 1, 1)
_NOT_A_DATE = "should hold a date such as 2024-01-31, and holds {}."


def as_seconds(cells: pa.Array, order: Order | None) -> np.ndarray:
    """Seconds since 1970, NaN where missing. A time with an offset is taken to UTC."""
    if (stamps := _timestamps(cells)) is not None:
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
        if (match := re.search(r"\b(\d\d?)\D+(\d\d?)\D+\d{4}", text)) and max(map(int, match.groups())) > 12:
            return "day_first" if int(match[1]) > 12 else "month_first"
    return None


def _timestamps(cells: pa.Array) -> pa.Array | None:
    """The quick way, for typed columns and ISO 8601."""
    if pa.types.is_timestamp(cells.type):
        return cells
    for zone in None, "UTC":
        with suppress(pa.ArrowInvalid):
            cells[:100].cast(pa.timestamp("us", zone))  # a cast that fails is slow, so let it fail early
            return cells.cast(pa.timestamp("us", zone))
    return None


def _parts(cells: pa.Array) -> list[pa.Array]:
    text = pc.utf8_lower(pc.utf8_trim_whitespace(cells))
    return list(pc.extract_regex(nulled(text, pc.is_in(text, pa.array(MISSING_NUMBERS))), _PARTS).flatten())


def _each(text: pa.Array, parse: Callable[[str], float], cells: pa.Array) -> np.ndarray:
    coded, values = text.dictionary_encode(), []
    for code, part in enumerate(coded.dictionary.to_pylist()):
        try:
            values.append(parse(part))
        except ValueError as error:
            index = pc.index(coded.indices, code).as_py()
            raise BadCell(index, str(error).format(f"{cells[index].as_py()!r:.80}")) from None
    return np.array([*values, np.nan])[coded.indices.fill_null(len(values)).to_numpy()]


def _day(text: str, order: Order | None) -> float:
    text = re.sub(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* +|(?<=\d)(st|nd|rd|th)\b", "", text)
    compact = re.fullmatch(r"([12]\d{3})(\d\d)(\d\d)", text)
    parts = [*compact.groups()] if compact else re.split(r"[-/.,\s]+", text)
    parts += ["1"] * bool(re.fullmatch(r"\d{4}[-/]\d\d", text))
    if len(parts) != 3 or not all(parts):
        raise ValueError(_NOT_A_DATE)
    problem = _NOT_A_DATE
    if len(parts[0]) == 4 and parts[0].isdigit():
        year, month, day = parts
    else:
        day, month, year = parts
        if len(year) == 2 and year.isdigit():
            raise ValueError("holds {}, whose year could be in any century. Write it with four digits.")
        if not (day + month).isdecimal():
            day, month = (day, month) if day.isdigit() else (month, day)
        elif order:
            day, month = (day, month) if order == "day_first" else (month, day)
            problem = f"holds {{}}, which is no date with 'date_order: {order}'."
        elif max(int(day), int(month)) <= 12 and int(day) != int(month):
            raise ValueError(
                "holds {}, which could be either of two days. Set 'date_order' to day_first or month_first."
            )
        else:
            month, day = sorted((day, month), key=int)
    named = [number for number, name in enumerate(_MONTHS, 1) if month[2:] and name.startswith(month)]
    with suppress(ValueError, OverflowError):
        if len(year) == 4:
            return (datetime.date(int(year), named[0] if named else int(month), int(day)) - _EPOCH).days * DAY
    raise ValueError(problem)


@functools.lru_cache(2**17)
def _time(text: str) -> float:
    pattern = r"(\d+):(\d+):?(\d*)\s*(?:([ap])\.?m\.?)?\s*(?:z|utc|gmt)?(?:([-+])(\d\d):?(\d\d)?)?"
    if not (match := re.fullmatch(pattern, text or "0:0")):
        raise ValueError(_NOT_A_DATE)
    hour, minute, second, off_hours, off_minutes = (int(match[group] or 0) for group in (1, 2, 3, 6, 7))
    if hour > (12 if match[4] else 24) or minute > 59 or second > 60:
        raise ValueError(_NOT_A_DATE)
    hour = hour % 12 + 12 * (match[4] == "p") if match[4] else hour
    return 3600 * hour + 60 * minute + second - (3600 * off_hours + 60 * off_minutes) * (-1 if match[5] == "-" else 1)
