"""Files with a word on each line: vocabularies, stop words and word vectors."""

import itertools
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamrun.errors import Mistake, Problem, mistake_at, reason_of, shown
from streamrun.formats.readers.text_blocks import numbered_lines

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_HEADER = re.compile(r"\d+ \d+")  # fastText and word2vec begin with the number of words and their width
_LINES_THAT_TELL = 100


def read_words(path: Path) -> Iterator[str]:
    """Each line's word. Numbers that follow the word on every line, a count or a vector, are left out."""
    lines = (line for _, line in _lines(path))
    first = list(itertools.islice(lines, _LINES_THAT_TELL))
    numbers = min((_numbers_at_end(line) for line in first), default=0)
    for line in itertools.chain(first, lines):
        fields = line.rsplit(None, numbers)
        yield fields[0] if fields else line  # the word may itself be a kind of space


def read_vectors(path: Path, words: Sequence[str], width: int) -> tuple[list[int], np.ndarray]:
    """The indices of the words that the file has, and their vectors. Failing the word itself, another case serves."""
    exact, folded = set(words), {word.casefold() for word in words}
    found: dict[str, np.ndarray] = {}
    in_any_case: dict[str, np.ndarray] = {}
    for index, (number, line) in enumerate(_lines(path)):
        word, *rest = re.split("[ \t]", line, maxsplit=1)
        if word in exact:
            is_wanted = word not in found
        else:
            is_wanted = word.casefold() in folded and word.casefold() not in in_any_case
        is_first = index == 0  # always checked, to show a file of another width
        if not is_wanted and not is_first:
            continue
        fields = "".join(rest).split()
        if not is_first and len(fields) > width and not all(map(_NUMBER.fullmatch, fields[:-width])):
            continue  # a few of GloVe's words hold spaces
        found[word] = _vector(word, fields, width, path, number)
        in_any_case.setdefault(word.casefold(), found[word])
    indices = [index for index, word in enumerate(words) if word.casefold() in in_any_case]
    if not indices:
        raise Mistake(f"{shown(path)} has a vector for no token of the vocabulary.")
    return indices, np.stack([found.get(words[index], in_any_case[words[index].casefold()]) for index in indices])


def _vector(word: str, fields: list[str], width: int, path: Path, line: int) -> np.ndarray:
    if len(fields) != width:
        raise mistake_at(path, line, f"'{word:.40}' has {len(fields)} numbers, and the embedding's size is {width}.")
    for field in fields:
        if not _NUMBER.fullmatch(field) or abs(float(field)) > 1e30:
            raise mistake_at(path, line, f"the vector of '{word:.40}' holds '{field:.40}', which is no usable number.")
    return np.array(fields, np.float32)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor a header, with their numbers."""
    is_first = True
    try:
        for number, raw in numbered_lines(path, "utf-8"):
            line = raw.strip(" \t\r")
            if not line:
                continue
            if not (is_first and _HEADER.fullmatch(line)):
                yield number, unicodedata.normalize("NFC", line)
            is_first = False
    except Mistake as mistake:  # its advice is about a reader's options, which these files do not have
        raise Mistake(Problem("this is not UTF-8 text. Save the file as UTF-8.", mistake.problems[0].place)) from None
    except (OSError, EOFError, zlib.error) as error:
        raise Mistake(f"{shown(path)} cannot be read: {reason_of(error)}.") from None


def _numbers_at_end(line: str) -> int:
    return sum(1 for _ in itertools.takewhile(_NUMBER.fullmatch, reversed(line.split()[1:])))
