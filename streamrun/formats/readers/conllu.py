"""The reader of Universal Dependencies treebanks."""

import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.errors import mistake_at, shown
from streamrun.formats.arrow import as_sequences
from streamrun.formats.readers.text_blocks import Encoding, numbered_lines

__all__ = ["Conllu"]

_FIELDS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
_ANNOTATIONS = ("upos", "xpos", "head", "deprel")  # where `_` can only mean "not given"
_COMMENTS = ("sent_id", "text")


class _Sentence(NamedTuple):
    line: int  # of its first word
    words: list[str]
    comments: dict[str, str]


class Conllu:
    """A treebank: a row for each sentence, without range ids and empty nodes.

    `id`, `form`, `lemma`, `upos`, `xpos`, `feats`, `head`, `deprel`, `deps` and `misc` are lists with an item for each
    word. `_` is missing in `upos`, `xpos`, `head` and `deprel`. `sent_id` and `text` come from the comments.

    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions = (".conllu",)

    def __init__(self, *, encoding: Encoding = "utf-8") -> None:
        self.encoding = encoding

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        sentences = self._sentences(file)
        while batch := list(itertools.islice(sentences, 4096)):
            fields = pc.split_pattern(pa.array([word for sentence in batch for word in sentence.words]), "\t")
            lengths = np.array([len(sentence.words) for sentence in batch])
            columns = {}
            for index, name in enumerate(_FIELDS):
                cells = pc.list_element(fields, index)
                if name in _ANNOTATIONS:
                    cells = pc.if_else(pc.equal(cells, "_"), None, cells)
                columns[name] = as_sequences(cells, lengths)
            for name in _COMMENTS:
                columns[name] = pa.array([sentence.comments.get(name) for sentence in batch], pa.string())
            yield pa.record_batch(columns)

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        sentence = next(itertools.islice(self._sentences(file), row, None))
        return f"{shown(file)}:{sentence.line}"

    def _sentences(self, file: Path) -> Iterator[_Sentence]:
        start = 0
        words: list[str] = []
        comments: dict[str, str] = {}
        for number, line in numbered_lines(file, self.encoding):
            if not line or line.isspace():
                if words:
                    yield _Sentence(start, words, comments)
                words, comments = [], {}
                continue
            if line[0] == "#":
                key, _, value = line[1:].partition("=")
                comments[key.strip()] = value.strip()
                continue
            count = line.count("\t") + 1
            if count != len(_FIELDS):
                raise mistake_at(file, number, f"a word has 10 fields between tabs, and this line has {count}.")
            word_id = line.partition("\t")[0]
            if word_id == str(len(words) + 1):
                if not words:
                    start = number
                words.append(line)
            elif not re.fullmatch(r"\d+[-.]\d+", word_id):  # neither a range nor an empty node
                hint = " A blank line ends a sentence." if word_id == "1" else ""
                raise mistake_at(file, number, f"the id should be {len(words) + 1}, and is {word_id!r:.40}.{hint}")
        if words:
            yield _Sentence(start, words, comments)
