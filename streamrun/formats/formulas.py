"""Keeps a spreadsheet from running exported text: a ' goes before it, and comes off when the export is read."""

import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.arrow import holds

_FORMULA = r"^'*(\s*[=+\-@]|[\t\r])"  # text that already has a ' gets another, so that the guard can be undone
_HARMLESS = r"^'*\s*([+\-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+\-]?\d+)?%?|[=+\-@])\s*$"  # a number, or a lone sign


def guarded(text: pa.Array) -> tuple[pa.Array, int]:
    """The cells, and how many got a guard."""
    if not holds(text, "=+-@\t\r"):
        return text, 0
    risky = _is_risky(text)
    if not risky.true_count:
        return text, 0
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text), risky.true_count


def unguarded(text: pa.Array) -> pa.Array:
    if not holds(text, "'"):
        return text
    return pc.if_else(pc.and_(pc.starts_with(text, "'"), _is_risky(text)), pc.utf8_slice_codeunits(text, 1), text)


def _is_risky(text: pa.Array) -> pa.Array:
    return pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
