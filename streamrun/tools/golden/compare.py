"""Finds the first difference between a stream's recorded batch and its present one."""

from typing import NamedTuple

import numpy as np

from streamrun.tools.golden.parts import Parts, digested, intensities, is_image, kind_of
from streamrun.tools.golden.settings import Settings


class Difference(NamedTuple):
    message: str
    rows: tuple[int, ...] = ()  # that differ


def difference(expected: Parts | None, found: Parts | None, settings: Settings) -> Difference | None:
    if expected is None or found is None:
        return None if expected is found else _differs(*("rows" if parts else "no rows" for parts in (expected, found)))
    if "digest" in expected:
        old, new = (str(parts.get("digest", "a loss or a metric")) for parts in (expected, digested(found)))
        return None if old == new else _differs(f"the digest {old[:-52]}", new[:-52] or new)
    if ("values" in expected) != ("values" in found):
        return _differs(*("rows" if "values" in parts else "a loss or a metric" for parts in (expected, found)))
    main = "values" if "values" in found else "total"
    forms = [f"{kind_of(parts[main])}{list(parts[main].shape)}" for parts in (expected, found)]
    if kind_of(expected[main]) != kind_of(found[main]) or len(expected[main]) != len(found[main]):
        return _differs(*forms)
    for part in sorted({*expected, *found} - {main}):
        old_part, new_part = expected.get(part), found.get(part)
        if part in ("missing", "zeros"):  # absent where they would hold only zeros
            old_part, new_part = (parts.get(part, np.zeros(parts[main].shape, int)) for parts in (expected, found))
        if old_part is None or new_part is None or old_part.shape != new_part.shape:
            return _differs(*forms) if forms[0] != forms[1] else Difference(f"only one of the two has '{part}'.")
        if (wrong := _unequal(old_part, new_part, settings)).any():
            at = tuple(np.argwhere(wrong)[0].tolist())
            if part in ("missing", "zeros"):
                return _first(wrong, at, _cell(expected, at), _cell(found, at))
            word = "count" if part == "count" else "length"
            return _first(wrong, at, f"the {word} {old_part[at]}", str(new_part[at]), main == "values")
    if forms[0] != forms[1]:
        return _differs(*forms)
    if settings.has_image_limit and is_image(found):
        return _image_difference(expected[main], found[main], settings)
    if not (wrong := _unequal(expected[main], found[main], settings)).any():
        return None
    at = tuple(np.argwhere(wrong)[0].tolist())
    if main == "total":
        return _first(wrong, at, f"the total {expected[main][at]!s}", str(found[main][at]), has_rows=False)
    return _first(wrong, at, _cell(expected, at), _cell(found, at))


def _unequal(expected: np.ndarray, found: np.ndarray, settings: Settings) -> np.ndarray:
    """Tolerances apply to floats alone: an id that is off by one is another id."""
    if not expected.dtype.kind == found.dtype.kind == "f":
        return np.asarray(expected != found)
    with np.errstate(all="ignore"):
        return ~np.isclose(found, expected.astype(float), settings.rtol or 0, settings.atol or 0, equal_nan=True)


def _image_difference(expected: np.ndarray, found: np.ndarray, settings: Settings) -> Difference | None:
    same = (expected == found) | ((expected != expected) & (found != found))
    with np.errstate(all="ignore"):
        errors = np.where(same, 0, np.abs(intensities(found) - intensities(expected))).reshape(len(found), -1)
    for name, power, limit in (("squared", 2, settings.image_mse), ("absolute", 1, settings.image_mae)):
        means = (errors**power).mean(1)
        if limit is not None and (rows := tuple(np.flatnonzero(~(means <= limit)).tolist())):
            return Difference(f"expected a mean {name} error of at most {limit:g}, found {means[rows[0]]:.4g}.", rows)
    return None


def _differs(expected: str, found: str) -> Difference:
    return Difference(f"expected {expected}, found {found}.")


def _first(wrong: np.ndarray, at: tuple[int, ...], expected: str, found: str, has_rows: bool = True) -> Difference:
    rows = np.flatnonzero(wrong.reshape(len(wrong), -1).any(1)).tolist() if has_rows else []
    return Difference(f"{f'at {list(at[1:])}, ' if at[1:] else ''}expected {expected}, found {found}.", tuple(rows))


def _cell(parts: Parts, at: tuple[int, ...]) -> str:
    if "missing" in parts and parts["missing"][at]:
        return "a missing value"
    if (value := parts["values"][at]).dtype.kind not in "US":
        return str(value)
    text = value.item() + ("\0" if value.dtype.kind == "U" else b"\0") * int(
        parts["zeros"][at] if "zeros" in parts else 0
    )
    return f"{text[:200]!r}{f'... ({len(text):,} long)' if text[200:] else ''}"
