"""What a column holds, judged from its cells."""

import re
from collections import Counter
from enum import StrEnum

import numpy as np
import pyarrow as pa

from streamrun.data.cells import BadCell, is_text
from streamrun.data.column import Column
from streamrun.data.dates import as_seconds
from streamrun.errors import Mistake
from streamrun.formats.arrow import is_binary, shape_of

_IMAGE = re.compile(r"\.(jpe?g|png|bmp|gif|tiff?|webp)$", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|key|index|idx|row|no|nr|number)$|^(id[\W_]|unnamed|$))|[a-z]I[dD]$")
_AMOUNT_NAME = re.compile(r"rating|score|quality|stars|count|grade|age\b|years|amount|price", re.IGNORECASE)


class Kind(StrEnum):
    NUMBER = "numeric"
    CATEGORY = "categorical"
    DATE = "dates"
    TEXT = "free text"
    IMAGE = "images"
    # The rest are left out.
    ID = "it looks like an id"
    CONSTANT = "it has only one value"
    TARGET = "it gives away the target"
    OTHER = "no encoder is an obvious fit"


def is_numeric(column: Column) -> bool:
    try:
        return not np.isnan(column.numbers()).all()
    except Mistake:
        return False


def kind_of(column: Column, target: Column) -> Kind:
    shape, leaf = shape_of(column.type)
    if is_binary(leaf) or (len(shape) > 1 and None not in shape):
        return Kind.IMAGE
    if shape and is_text(leaf):
        return Kind.TEXT
    if shape and None not in shape:
        return Kind.NUMBER
    if shape or pa.types.is_nested(leaf):
        return Kind.OTHER
    counts = column.counts()
    values = [value for value in counts if value is not None]
    if len(counts) < 2:
        return Kind.CONSTANT
    if all(_IMAGE.search(value) for value in values):
        return Kind.IMAGE
    if len(counts) * 5 <= len(column) and _mirrors(column, target, len(counts)):
        return Kind.TARGET
    distinct = len(values) / (len(column) - counts[None])
    named_as_id = bool(_ID_NAME.search(column.name))
    if all(re.fullmatch(r"(19|20)\d{6}", value) for value in values) and _is_date(column):
        return Kind.DATE
    if is_numeric(column) and not any(re.fullmatch(r"0\d+", value) for value in values):
        numbers = column.numbers()
        counts_up = len(column) >= 20 and bool((np.diff(numbers) == 1).all())
        is_whole = not np.nan_to_num(numbers % 1).any()
        return Kind.ID if counts_up or (is_whole and named_as_id and distinct > 0.3) else Kind.NUMBER
    if _is_date(column):
        return Kind.DATE
    if _look_like_sentences(values) and (distinct > 0.2 or len(values) > 200):
        return Kind.TEXT
    _refuse_stray_text(column, counts)
    return Kind.ID if len(values) > 10 and distinct > (0.3 if named_as_id else 0.7) else Kind.CATEGORY


def is_regression(target: Column) -> bool:
    """Numbers are classes where there are two, or where they count up from 0 or 1 and are not named as an amount."""
    if not is_numeric(target):
        _refuse_stray_text(target, target.counts())
        return False
    numbers = target.numbers()
    found = np.unique(numbers[~np.isnan(numbers)])
    counts_up = found[0] in (0, 1) and (np.diff(found) == 1).all() and len(found) <= min(1000, len(target) / 5)
    if target.shape:
        return True
    return len(found) > 2 and (not counts_up or bool(_AMOUNT_NAME.search(target.name)))


def _look_like_sentences(values: list[str]) -> bool:
    """They have several words or, for scripts that are written without spaces, many characters."""
    words = np.mean([len(value.split()) for value in values[:2000]])
    length = np.mean([len(value) for value in values[:2000]])
    return bool(words >= 2.5 or (length >= 12 and not "".join(values[:20]).isascii()))


def _refuse_stray_text(column: Column, counts: Counter[str | None]) -> None:
    """A few words among many different numbers are typing mistakes, and would turn every number into a category."""
    numbers = [value for value in counts if value and re.fullmatch(r"[-+]?([1-9]\d*|0)([.,]\d+)?", value.strip())]
    if len(numbers) > 20 and len(numbers) >= 0.9 * len(counts) and not _ID_NAME.search(column.name):
        column.numbers()  # raises, with the line of the first


def _is_date(column: Column) -> bool:
    for order in ("day_first", "month_first"):
        try:
            return not np.isnan(as_seconds(column.text() if is_text(column.type) else column.raw(), order)).all()
        except (BadCell, pa.ArrowException):
            continue
    return False


def _mirrors(column: Column, target: Column, distinct: int) -> bool:
    """Whether the column's `distinct` values stand one for one for the target's."""
    if target.shape or len(target.counts()) != distinct:
        return False
    pairs = pa.table([column.text(), target.text()], names=["own", "target"]).group_by(["own", "target"]).aggregate([])
    return len(pairs) == distinct
