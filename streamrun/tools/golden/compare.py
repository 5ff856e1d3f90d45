"""Finds the first difference between a stream's recorded batch and its present one."""

from typing import NamedTuple

import numpy as np

from streamrun.tools.golden.parts import Parts, digested, intensities, is_image, kind_of
from streamrun.tools.golden.settings import Settings

_HIDDEN_DIGITS = 52  # a message shows the first 12 of a digest's 64
_LONGEST_TEXT = 200


class Difference(NamedTuple):
    message: str
    rows: tuple[int, ...] = ()  # the rows that differ; empty if the batch differs as a whole


def difference(expected: Parts | None, found: Parts | None, settings: Settings) -> Difference | None:
    """None stands for a stream that has no rows in the batch."""
    if expected is None and found is None:
        return None
    if expected is None:
        return _differs("no rows", "rows")
    if found is None:
        return _differs("rows", "no rows")
    if "digest" in expected:
        return _digest_difference(str(expected["digest"]), digested(found))
    if _holds(expected) != _holds(found):
        return _differs(_holds(expected), _holds(found))

    main = "values" if "values" in found else "total"
    old, new = expected[main], found[main]
    other_form = _differs(_form(old), _form(new)) if _form(old) != _form(new) else None
    if kind_of(old) != kind_of(new) or len(old) != len(new):
        return other_form
    # Lengths come before shapes, since they can name the row that made a padded batch wider.
    for part in sorted({*expected, *found} - {main}):
        old_part, new_part = _part(expected, part, old.shape), _part(found, part, new.shape)
        if old_part is None or new_part is None or old_part.shape != new_part.shape:
            return other_form or Difference(f"only one of the two has '{part}'.")
        wrong = _unequal(old_part, new_part, settings)
        if wrong.any():
            return _first_difference(expected, found, part, wrong)
    if other_form:
        return other_form
    if settings.has_image_limit and is_image(found):
        return _image_difference(old, new, settings)
    wrong = _unequal(old, new, settings)
    return _first_difference(expected, found, main, wrong) if wrong.any() else None


def _holds(parts: Parts) -> str:
    return "rows" if "values" in parts else "a loss or a metric"


def _form(array: np.ndarray) -> str:
    return f"{kind_of(array)}{list(array.shape)}"


def _part(parts: Parts, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    if name in ("missing", "zeros") and name not in parts:  # these are left out where they would hold only zeros
        return np.zeros(shape, int)
    return parts.get(name)


def _digest_difference(expected: str, found: Parts) -> Difference | None:
    shown = f"the digest {expected[:-_HIDDEN_DIGITS]}"
    if "digest" not in found:
        return _differs(shown, _holds(found))
    digest = str(found["digest"])
    return None if digest == expected else _differs(shown, digest[:-_HIDDEN_DIGITS])


def _unequal(expected: np.ndarray, found: np.ndarray, settings: Settings) -> np.ndarray:
    """Tolerances apply to floats alone: an id that is off by one is another id."""
    if not expected.dtype.kind == found.dtype.kind == "f":
        return np.asarray(expected != found)
    with np.errstate(all="ignore"):
        return ~np.isclose(found, expected.astype(float), settings.rtol or 0, settings.atol or 0, equal_nan=True)


def _image_difference(expected: np.ndarray, found: np.ndarray, settings: Settings) -> Difference | None:
    same = (expected == found) | (np.isnan(expected) & np.isnan(found))
    with np.errstate(all="ignore"):
        errors = np.where(same, 0, np.abs(intensities(found) - intensities(expected))).reshape(len(found), -1)
    for name, power, limit in (("squared", 2, settings.image_mse), ("absolute", 1, settings.image_mae)):
        if limit is None:
            continue
        means = (errors**power).mean(1)
        rows = tuple(np.flatnonzero(~(means <= limit)).tolist())  # NaN is beyond any limit
        if rows:
            return Difference(f"expected a mean {name} error of at most {limit:g}, found {means[rows[0]]:.4g}.", rows)
    return None


def _differs(expected: str, found: str) -> Difference:
    return Difference(f"expected {expected}, found {found}.")


def _first_difference(expected: Parts, found: Parts, part: str, wrong: np.ndarray) -> Difference:
    """`wrong` marks the elements of `part` that differ."""
    at = tuple(np.argwhere(wrong)[0].tolist())
    if part in ("values", "missing", "zeros"):
        old, new = _cell(expected, at), _cell(found, at)
    else:
        noun = part if part in ("total", "count") else "length"
        old, new = f"the {noun} {expected[part][at]!s}", str(found[part][at])
    place = f"at {list(at[1:])}, " if len(at) > 1 else ""
    rows = np.flatnonzero(wrong.reshape(len(wrong), -1).any(1)).tolist() if "values" in found else []
    return Difference(f"{place}expected {old}, found {new}.", tuple(rows))


def _cell(parts: Parts, at: tuple[int, ...]) -> str:
    if "missing" in parts and parts["missing"][at]:
        return "a missing value"
    value = parts["values"][at]
    if value.dtype.kind not in "US":
        return str(value)
    text = value.item()
    if "zeros" in parts:
        zero = "\0" if isinstance(text, str) else b"\0"
        text += zero * int(parts["zeros"][at])
    if len(text) > _LONGEST_TEXT:
        return f"{text[:_LONGEST_TEXT]!r}... ({len(text):,} long)"
    return repr(text)
