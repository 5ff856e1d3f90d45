"""Which cells are the same class or category, though typed another way."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from streamrun.data.cells import tidy
from streamrun.graph import MISSING, UNKNOWN, Column, Mistake

Lookalikes = Literal["merge", "keep"] | None


def loose(text: str) -> str:
    """A key that lookalikes share: the text without letter case or a final period.

    Lookalikes may mean the same, as "Red" and "red." do, or not, as the genotypes "Aa" and "aa".
    """
    text = _caseless(text)
    return text[:-1] if text.endswith(".") and text[-2:-1].isalpha() else text


def _caseless(text: str) -> str:
    return tidy(text).casefold()


def merged(counts: Mapping[str, int], lookalikes: Lookalikes, column: str) -> Counter[str]:
    """The counts under the most frequent spelling of each value."""
    result: Counter[str] = Counter()
    usual: dict[str, str] = {}
    key_of = tidy if lookalikes == "keep" else loose
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        first = usual.setdefault(key_of(text), text.strip())
        if lookalikes is None and first != text and tidy(first) != tidy(text):
            advice = "Set 'lookalikes: merge' to make them one, or 'lookalikes: keep' to tell them apart."
            raise Mistake(f"column '{column}' holds both '{first}' and '{text.strip()}'. {advice}")
        result[first] += counts[text]
    return result


class Lookup:
    """Finds cells among fitted values. `exact` is for the items of a sequence, where a space may be a class."""

    def __init__(
        self, values: Sequence[str], lookalikes: Lookalikes, rename: Mapping[str, str], exact: bool = False
    ) -> None:
        self.exact = exact
        self._key = {"keep": tidy, "merge": loose, None: _caseless}[lookalikes]
        self.ids = {value: index for index, value in enumerate(values)}
        self.near: dict[str, int] = {}  # by key; UNKNOWN where two values share one
        for value, index in self.ids.items():
            key = self._key(value)
            self.near[key] = UNKNOWN if key in self.near else index
        for spelling, value in rename.items():
            self.ids[spelling] = self.near[self._key(spelling)] = self._find(value)

    def __call__(self, column: Column) -> np.ndarray:
        texts, places = column.coded()
        return self.of(texts).take(places)

    def of(self, texts: Sequence[str | None]) -> np.ndarray:
        """Each text's index, or MISSING or UNKNOWN."""
        return np.array([MISSING if text is None else self._find(text) for text in texts], np.int64)

    def _find(self, text: str) -> int:
        if text in self.ids or self.exact:
            return self.ids.get(text, UNKNOWN)
        key = self._key(text)
        if not key:
            return MISSING
        if text.strip() in self.ids:
            return self.ids[text.strip()]
        return self.near.get(key, UNKNOWN)
