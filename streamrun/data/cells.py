"""Reads cells as text or as numbers."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING_NUMBERS = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", "-"]

_NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"


class BadCell(Exception):
    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def as_text(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    if pa.types.is_floating(cells.type):
        cells = _nulled(cells, pc.is_nan(cells))
    try:
        text = cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise BadCell(0, f"should hold text, and holds {cells.type}.") from None
    return _nulled(text, pc.is_in(text, pa.array(["", *missing])))


def decimal_mark(table: pa.Table, name: str) -> str | None:
    return "."


def as_numbers(cells: pa.Array, missing: Sequence[str], mark: str | None = ".") -> np.ndarray:
    try:
        parsed = (as_text(cells, missing) if missing else cells).cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = pc.utf8_lower(pc.utf8_trim_whitespace(as_text(cells, missing)))
        text = _nulled(text, pc.is_in(text, pa.array(MISSING_NUMBERS)))
        if (index := pc.index(pc.match_substring_regex(text, _NUMBER), False).as_py()) >= 0:
            raise BadCell(index, f"should hold a number, and holds {cells[index].as_py()!r:.80}.") from None
        parsed = text.cast(pa.float64())
    values: np.ndarray = parsed.to_numpy(zero_copy_only=False)
    if (too_large := np.abs(values) > np.finfo(np.float32).max).any():
        index = int(too_large.argmax())
        raise BadCell(index, f"should hold a finite number, and holds {cells[index].as_py()!r:.80}.")
    return values


def _nulled(cells: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, None, cells) if where.true_count else cells
