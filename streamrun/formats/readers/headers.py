"""Column names as files have them, matched to those that the config uses."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

_GAPS = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W_])")


def folded(name: str) -> str:
    """Equal for names that differ only in case, or in the spaces, hyphens and underscores between their words.

    NumPy writes its header as a comment, so a leading `# ` makes no difference either.
    """
    return _GAPS.sub("", unicodedata.normalize("NFKC", name).strip().casefold().removeprefix("# "))


def matched(names: Sequence[str], wanted: Iterable[str]) -> list[str]:
    """`names`, with the config's spelling for each column that is the only one to match a name which the file lacks."""
    keys = [folded(name) for name in names]
    counts, exact = Counter(keys), set(names)
    spelling = {folded(name): str(name) for name in wanted if name not in exact}
    used = set(wanted)
    return [
        spelling.get(key, name) if counts[key] == 1 and name not in used else name
        for name, key in zip(names, keys, strict=True)
    ]


def unique(names: Iterable[str]) -> list[str]:
    """A name that comes again gets `#2`, `#3` and so on."""
    found: dict[str, None] = {}
    numbers: dict[str, itertools.count[int]] = {}
    for name in names:
        candidate = name
        while candidate in found:
            candidate = f"{name}#{next(numbers.setdefault(name, itertools.count(2)))}"
        found[candidate] = None
    return list(found)


def flattened(table: pa.Table) -> pa.Table:
    """The fields of a struct become columns named `column.field`."""
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table.rename_columns(unique(table.column_names))
