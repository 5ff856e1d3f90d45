"""Reads cells as text, or as numbers the way people write them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.arrow import holds, leaves, shape_of, text_bytes, text_offsets

MISSING_NUMBERS = ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "\\n", "?", "-", "--", "."]
SAMPLE = 1000  # cells that show a column's decimal mark

_USUAL_MISSING = [*MISSING_NUMBERS, *map(str.upper, MISSING_NUMBERS), "None"]
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_CURRENCIES = "$€£¥₹₩₽"

# Numbers with a decimal point, and with a decimal comma. Only the like of 1,234 and 1.234 means two things.
_POINT = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|[1-9]\d{0,2}(,\d{2,3})*,\d{3}(\.\d*)?|inf|infinity)$"
_COMMA = r"^[-+]?((\d+(,\d+)?|,\d+)(e[-+]?\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?|inf|infinity)$"
_SPACED = r"^[-+]?\d{1,3}(_\d{3})+([.,]\d+)?$"
_GAPS = " '\u00a0\u2009\u202f\u2019"  # what may stand between groups of three digits
_GAP = f"[{_GAPS}]"
_MINUS_SIGN = "\u2212"
_UNIT = rf"^([-+(]?)[{_CURRENCIES}]{_GAP}*(.+)$|^(.*\d\)?){_GAP}*[{_CURRENCIES}%](\)?)$"


class BadCell(Exception):
    """A cell that cannot be read as the type that is needed. `Column.mistake` finds its file and line."""

    def __init__(self, index: int, message: str) -> None:
        super().__init__(message)
        self.index = index


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def as_text(cells: pa.Array, missing: Sequence[str]) -> pa.Array:
    """The cells as text, null where they are empty or one of the `missing` words."""
    if pa.types.is_floating(cells.type):
        cells = nulled(cells, pc.is_nan(cells))
    try:
        text = cells if cells.type == pa.string() else cells.cast(pa.string())
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        raise BadCell(0, f"should hold text, and holds {cells.type}.") from None
    if missing:
        text = nulled(text, pc.is_in(pc.ascii_trim(text, " "), pa.array([word.strip(" ") for word in missing])))
    has_empty = len(text) and not np.diff(text_offsets(text)).all()
    return nulled(text, pc.equal(pc.binary_length(text), 0)) if has_empty else text


def tidy(text: str) -> str:
    """Without stray spaces, with letters in one form, and with 1.0 as 1. White space alone comes out empty."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text).translate(_FULL_WIDTH)
    text = " ".join(text.split())
    if text.endswith("0") and re.fullmatch(r"-?\d+\.0+", text):
        return text.partition(".")[0]
    return text


def tidy_cells(text: pa.Array) -> pa.Array:
    """Each cell as `tidy` gives it, and null where it is blank."""
    coded = text.dictionary_encode()
    return pa.array([tidy(value) or None for value in coded.dictionary.to_pylist()], pa.string()).take(coded.indices)


def as_numbers(cells: pa.Array, missing: Sequence[str], mark: str | None = ".") -> np.ndarray:
    """The cells as float64, NaN where missing. Without a decimal `mark`, each cell has to show its own."""
    if _is_number(cells.type):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    elif pa.types.is_temporal(cells.type):
        raise BadCell(0, f"should hold a number, and holds {cells.type}. 'tabular' takes dates at its port 'dates'.")
    else:
        values = _parsed(as_text(cells, missing), mark).to_numpy(zero_copy_only=False)
    missing_numbers = [float(word) for word in missing if re.fullmatch(r"-?(\d+\.?\d*|inf)", word)]
    if missing_numbers:  # -999 stands for -999.0 too
        precision = np.float32 if cells.type == pa.float32() else np.float64
        with np.errstate(over="ignore"):
            values = np.where(np.isin(values, np.array(missing_numbers, precision)), np.nan, values)
    too_large = np.abs(values) > np.finfo(np.float32).max
    if too_large.any():
        index = int(too_large.argmax())
        raise BadCell(index, f"should hold a finite number, and holds {cells[index].as_py()!r:.80}.")
    return values


def decimal_mark(chunks: Iterable[pa.Array], neighbours: pa.Table, unshown: str | None = ".") -> str | None:
    """The decimal mark that a column's first numbers show or, failing that, those of the other columns.

    It is None if they leave it in doubt, and `unshown` if nothing speaks for either mark.
    """
    own = _marked_cells(chunks)
    if not len(own):
        return unshown
    points, commas = _evidence(own)
    if not len(points) and not len(commas):
        points, commas = _evidence(_first_numbers(neighbours))
    if len(points) and len(commas):
        return None
    if len(commas):
        # 1.234 among decimal commas may be a slip of the hand, unless the like of 1.234,5 shows what points are for.
        has_unexplained_points = holds(own, ".") and not holds(commas, ".")
        return None if has_unexplained_points else ","
    if len(points):
        return "."
    return None if holds(own, ",") else unshown


def are_plain(text: pa.Array) -> bool:
    """Whether the cells are free of commas and units, whose meaning depends on the rest of the column."""
    codes = np.frombuffer(text_bytes(text), np.int8)  # signed, so that bytes beyond ASCII are small too
    return codes.min(initial=127) > ord(",") or not holds(text, f",%{_CURRENCIES}")


def shows_commas(table: pa.Table) -> bool:
    """Whether any column of numbers begins with decimal commas."""
    return len(_evidence(_first_numbers(table))[1]) > 0


def nulled(cells: pa.Array, where: pa.Array) -> pa.Array:
    return pc.if_else(where, None, cells) if where.true_count else cells


def cast_or_none(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """The cells as that type, or None if one of them does not fit it."""
    try:
        cells[:SAMPLE].cast(kind)  # a cast that fails is slow, so let it fail early
        return cells.cast(kind)
    except pa.ArrowInvalid:
        return None


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean
    return any(test(kind) for test in tests)


def _parsed(text: pa.Array, mark: str | None) -> pa.Array:
    values = _parsed_by_arrow(text, mark)
    if values is not None:
        return values
    bare = _bare(text)
    as_point, as_comma = _matches(bare, _POINT), _matches(bare, _COMMA)
    in_doubt = pc.and_(pc.and_(as_point, as_comma), _matches(bare, "[.,]"))
    if mark is None:
        readable = pc.and_not(pc.or_(as_point, as_comma), in_doubt)
    else:
        readable = as_point if mark == "." else as_comma
    index = pc.index(readable, False).as_py()
    if index >= 0:
        cell = f"{text[index].as_py()!r:.80}"
        if in_doubt[index].as_py():
            advice = 'Set \'decimal\' to "." or "," in the data set.'
            raise BadCell(index, f"holds {cell}, whose mark could be for decimals or for thousands. {advice}")
        if as_point[index].as_py() or as_comma[index].as_py():
            raise BadCell(index, f"holds {cell}, but its decimal mark is '{mark}'. Correct the cell, or set 'decimal'.")
        raise BadCell(index, f"should hold a number, and holds {cell}.")
    by_point = pc.replace_substring(bare, ",", "")
    by_comma = pc.replace_substring(pc.replace_substring(bare, ".", ""), ",", ".")
    values = (by_comma if mark == "," else pc.if_else(as_point, by_point, by_comma)).cast(pa.float64())
    return pc.divide(values, 100.0) if _unit(text, values) == "%" else values


def _parsed_by_arrow(text: pa.Array, mark: str | None) -> pa.Array | None:
    """The quick way, for bare numbers and the usual words for a missing one. None if a cell needs more."""
    if mark != ".":
        if holds(text, "." if mark == "," else ".,"):
            return None
        text = pc.replace_substring(text, ",", ".")
    values = cast_or_none(text, pa.float64())
    if values is not None:
        return values
    text = pc.ascii_trim_whitespace(text)
    return cast_or_none(nulled(text, pc.is_in(text, pa.array(_USUAL_MISSING))), pa.float64())


def _unit(text: pa.Array, values: pa.Array) -> str | None:
    """The one sign that the numbers carry. Among percentages, a bare 7 could be 7% or 700%."""
    signed = {sign: pc.match_substring(text, sign) for sign in _CURRENCIES + "%" if holds(text, sign)}
    if not signed:
        return None
    unit = max(signed, key=lambda sign: signed[sign].true_count)
    misfits = [cells for sign, cells in signed.items() if sign != unit]
    if unit == "%":
        misfits.append(pc.and_not(pc.not_equal(values, 0), signed[unit]))
    for is_misfit in misfits:
        index = pc.index(is_misfit, True).as_py()
        if index >= 0:
            raise BadCell(index, f"holds {text[index].as_py()!r:.80} among numbers in {unit}. Give them one unit.")
    return unit


def _bare(text: pa.Array) -> pa.Array:
    """In lower case, null where missing, and without what both notations share: spaces, units, words for 0 and 1."""
    text = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    if holds(text, _CURRENCIES + "%("):
        text = pc.replace_substring_regex(text, _UNIT, r"\1\2\3\4")
        text = pc.replace_substring_regex(text, r"^\((.*\d)\)$", r"-\1")  # as accountants write a negative
    text = nulled(text, pc.is_in(text, pa.array(MISSING_NUMBERS)))
    truths = pc.index_in(text, pa.array(list(_TRUTHS)))
    if truths.null_count < len(text):
        text = pc.coalesce(pa.array(list(_TRUTHS.values())).take(truths), text)
    if holds(text, _GAPS + _MINUS_SIGN):
        text = pc.replace_substring(text, _MINUS_SIGN, "-")
        gaps = pc.replace_substring_regex(text, _GAP, "_")
        text = pc.if_else(_matches(gaps, _SPACED), pc.replace_substring(gaps, "_", ""), text)
    return text


def _first_numbers(table: pa.Table) -> pa.Array:
    """The first cells of each text column that begins with nothing but numbers."""
    found = [pa.array([], pa.string())]
    for column in table.columns[:100]:
        if is_text(column.type):
            sample = _bare(column[:SAMPLE].combine_chunks().cast(pa.string()))
            is_number = pc.or_(_matches(sample, _POINT), _matches(sample, _COMMA))
            if not is_number.false_count:
                found.append(sample)
    return pa.concat_arrays(found)


def _marked_cells(chunks: Iterable[pa.Array]) -> pa.Array:
    """The first cells with a point or a comma."""
    found = pa.array([], pa.string())
    for chunk in chunks:
        if not is_text(shape_of(chunk.type)[1]):
            break
        text = leaves(chunk).cast(pa.string())
        if not holds(text, ".,"):
            continue
        for start in range(0, len(text), 4 * SAMPLE):
            part = text[start : start + 4 * SAMPLE]
            found = pa.concat_arrays([found, part.filter(_matches(part, r"[.,]\d"))])
            if len(found) >= SAMPLE:
                return _bare(found[:SAMPLE])
    return _bare(found)


def _evidence(bare: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The cells that only a decimal point explains, and those that only a decimal comma does."""
    as_point, as_comma = _matches(bare, _POINT), _matches(bare, _COMMA)
    return bare.filter(pc.and_not(as_point, as_comma)), bare.filter(pc.and_not(as_comma, as_point))


def _matches(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern)
