"""Files with a word on each line: vocabularies, stop words and word vectors."""

import gzip
import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamrun.errors import Mistake, Problem, shown

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_HEADER = re.compile(r"\d+ \d+")  # fastText and word2vec begin with the number of words and their width
_LINES_THAT_TELL = 100


def read_words(path: Path) -> Iterator[str]:
    """Numbers that follow the word on every line, a count or a vector, are left out."""
    lines = (line for _, line in _lines(path))
    first = list(itertools.islice(lines, _LINES_THAT_TELL))
    numbers = min((_numbers_at_end(line) for line in first), default=0)
    return ((line.rsplit(None, numbers) or [line])[0] for line in itertools.chain(first, lines))


def read_vectors(path: Path, words: Sequence[str], width: int) -> tuple[list[int], np.ndarray]:
    """The indices of the words that the file has, and their vectors. Failing the word itself, another case serves."""
    exact, folded = set(words), {word.casefold() for word in words}
    found: dict[str, np.ndarray] = {}
    nearest: dict[str, np.ndarray] = {}
    for index, (number, line) in enumerate(_lines(path)):
        word, *rest = re.split("[ \t]", line, maxsplit=1)
        wanted = word not in found if word in exact else word.casefold() in folded and word.casefold() not in nearest
        if not wanted and index:
            continue
        fields = "".join(rest).split()
        if index and len(fields) > width and not all(map(_NUMBER.fullmatch, fields[:-width])):
            continue  # a few of GloVe's words hold spaces
        if len(fields) != width:
            raise _mistake(
                f"'{word:.40}' has {len(fields)} numbers, and the embedding's size is {width}.", path, number
            )
        for bad in (field for field in fields if not _NUMBER.fullmatch(field) or abs(float(field)) > 1e30):
            raise _mistake(f"the vector of '{word:.40}' holds '{bad:.40}', which is no usable number.", path, number)
        found[word] = np.array(fields, np.float32)
        nearest.setdefault(word.casefold(), found[word])
    indices = [index for index, word in enumerate(words) if word.casefold() in nearest]
    if not indices:
        raise Mistake(f"{shown(path)} has a vector for no token of the vocabulary.")
    return indices, np.stack([found.get(words[index], nearest[words[index].casefold()]) for index in indices])


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            begun = False
            for number, raw in enumerate(stream, 1):
                if not raw.isascii() and re.search("[\udc80-\udcff]", raw):
                    raise _mistake("this is not UTF-8 text. Save the file as UTF-8.", path, number)
                if line := raw.strip(" \t\n"):
                    if begun or not _HEADER.fullmatch(line):
                        yield number, unicodedata.normalize("NFC", line)
                    begun = True
    except (OSError, EOFError, zlib.error) as error:
        raise Mistake(f"{shown(path)} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _numbers_at_end(line: str) -> int:
    return sum(1 for _ in itertools.takewhile(_NUMBER.fullmatch, reversed(line.split()[1:])))


def _mistake(message: str, path: Path, line: int) -> Mistake:
    return Mistake(Problem(message, f"{shown(path)}:{line}"))
