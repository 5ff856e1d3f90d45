"""From text to sequences of ids."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from streamrun.data import tokenising
from streamrun.data.tokenising import BLANK_TOKEN, END_TOKEN, MARKS, START_TOKEN, UNKNOWN_TOKEN, Pieces
from streamrun.data.word_lists import read_words
from streamrun.graph import Column, Count, FilePath, Mistake, OneOrMore, Padded, Ragged, Spec

__all__ = ["Tokens"]

Ngrams = OneOrMore[Annotated[Count, Field(le=32)]]
Punctuation = Literal["own", "attached", "dropped"]

_PORTION_BYTES = 2**17  # n-grams take a hundred times the room of their text while they are made


class Tokens:
    """A text as a sequence of ids. A token outside the vocabulary is `<unk>`, and an empty cell has no tokens.

    A cell that holds a list is already split: each item is one token.

    unit: What a token is. `bytes` keeps any text exactly, and has a fixed vocabulary.
    ngrams: The lengths of the runs of units that become tokens, such as [1, 2, 3].
    punctuation: Each mark is a token of its `own`, stays `attached` to its word, or is `dropped`.
    stop_words: Words to leave out: a list, or a file with one on each line.
    min_count: How often the training rows must hold a token for it to enter the vocabulary.
    max_vocabulary: Keeps so many of the most frequent tokens, or of the first in the file.
    vocabulary: A file with a token on each line, or one of word vectors, in place of those of the training rows.
    start: Puts `<s>` before each text.
    end: Puts `</s>` after each text.
    max_length: Cuts a sequence to so many ids, `<s>` and `</s>` included.
    spell: Gives each token as so many character ids, for `spelling`. A longer token loses its middle.
    """

    fitted: dict[str, list[str]]

    def __init__(
        self,
        column: Spec,
        *,
        unit: Literal["words", "characters", "bytes"] = "words",
        ngrams: Ngrams = [1],  # noqa: B006
        lowercase: bool = False,
        strip_accents: bool = False,
        punctuation: Punctuation = "own",
        stop_words: list[str] | FilePath | None = None,
        min_count: Count = 1,
        max_vocabulary: Count | None = None,
        vocabulary: FilePath | None = None,
        start: bool = False,
        end: bool = False,
        max_length: Count | None = None,
        spell: Annotated[Count, Field(le=256)] | None = None,
    ) -> None:
        if len(column.shape) > 1:
            raise Mistake(f"needs a text or a list of tokens in each cell, and gets {column}.")
        counting = {"min_count": min_count > 1}
        splitting = {"punctuation": punctuation == "attached"}
        listing = {"max_vocabulary": max_vocabulary, "vocabulary": vocabulary, "ngrams": ngrams != [1]}
        _refuse_idle(vocabulary, "the vocabulary comes from a file", **counting)
        _refuse_idle(column.shape, "the cells are already split", **splitting)
        _refuse_idle(unit != "words", f"the unit is {unit}", stop_words=stop_words, spell=spell, **splitting)
        _refuse_idle(unit == "bytes", "the unit is bytes", **counting, **listing)
        if not ngrams:
            raise Mistake("'ngrams' needs at least one length.")
        if max_length and max_length <= start + end:
            raise Mistake("'max_length' leaves no room beside the start and end tokens.")
        self.unit, self.ngrams, self.punctuation, self.spell = unit, sorted(set(ngrams)), punctuation, spell
        self.lowercase, self.strip_accents, self.stop_words = lowercase, strip_accents, stop_words
        self.min_count, self.max_vocabulary, self.file = min_count, max_vocabulary, vocabulary
        self.start, self.end, self.room = start, end, max_length and max_length - start - end
        prose = punctuation == "own" and not column.shape
        spacing = {"words": "prose" if prose else "spaces", "characters": "none", "bytes": "bytes"}[unit]
        self.spacing = None if spell or self.ngrams != [1] else spacing
        self.marks = [UNKNOWN_TOKEN, *[START_TOKEN] * start, *[END_TOKEN] * end, *[BLANK_TOKEN] * bool(spell)]

    def fit(self, column: Column) -> dict[str, list[str]]:
        """What files hold is kept too, so that a run needs none of them later."""
        stop_words = self.stop_words or []
        stopped = self._normalised(stop_words if isinstance(stop_words, list) else read_words(stop_words))
        if self.stop_words and not stopped:
            raise Mistake(f"{self.stop_words} holds no stop words.")
        if self.unit == "bytes":
            known = [chr(byte) for byte in range(256)]
        elif self.file:
            known = self._listed(self.file, column)
        else:
            known = self._frequent(column, stopped)
        return {"tokens": known, "stop_words": stopped}

    def encode(self, column: Column) -> Ragged:
        ids, lengths = map(np.concatenate, zip(*itertools.starmap(self._encoded, self._portions(column)), strict=True))
        if self.room and (too_long := lengths > self.room).any():
            column.note(too_long.sum(), "longer than max_length, and cut")
            ids, lengths = ids[tokenising.positions(lengths) < self.room], np.minimum(lengths, self.room)
        if self.start:
            ids = np.insert(ids, np.cumsum(lengths) - lengths, self.marks.index(START_TOKEN), axis=0)
        if self.end:
            ids = np.insert(ids, np.cumsum(lengths + self.start), self.marks.index(END_TOKEN), axis=0)
        return Ragged(ids, lengths + self.start + self.end)

    def expand(self, stored: Padded) -> Padded:
        return Padded(stored.values.long(), stored.lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=(*self.marks, *self.fitted["tokens"]), spacing=self.spacing)

    def _normalised(self, tokens: Iterable[str]) -> list[str]:
        return tokenising.normalised(
            pa.array(list(tokens), pa.string()), self.lowercase, self.strip_accents
        ).to_pylist()

    def _portions(self, column: Column) -> Iterator[tuple[pa.Array, np.ndarray | None]]:
        """A few rows' text at a time and, where cells are lists, how many items each has."""
        text, items = (
            tokenising.normalised(column.text().fill_null(""), self.lowercase, self.strip_accents),
            _items(column),
        )
        if self.punctuation == "dropped":
            text = tokenising.without_punctuation(text, " " if self.unit == "words" and items is None else "")
        rows, first = max(1, len(column) * _PORTION_BYTES // max(1, text.nbytes)), 0
        for start in range(0, max(1, len(column)), rows):
            own = None if items is None else items[start : start + rows]
            count = rows if own is None else int(own.sum())
            yield text.slice(first, count), own
            first += count

    def _encoded(self, text: pa.Array, items: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if self.unit == "bytes":
            data, lengths = Pieces(*tokenising.utf8_bytes(text)).regrouped(items)
            return data.astype(np.int16) + len(self.marks), lengths
        tokens, lengths = self._split(text, items, self.fitted["stop_words"])
        is_small = len(self.marks) + len(self.fitted["tokens"]) <= 2**15
        return (self._spelt if self.spell else self._ids)(tokens).astype(np.int16 if is_small else np.int32), lengths

    def _split(self, text: pa.Array, items: np.ndarray | None, stop_words: list[str]) -> Pieces:
        if self.unit == "characters":
            pieces = tokenising.characters(text).regrouped(items)
        elif items is None:
            pieces = tokenising.words(
                tokenising.without_punctuation(text, r" \1 ") if self.punctuation == "own" else text
            )
        else:
            pieces = Pieces(text, items)
            if self.punctuation == "dropped":
                pieces = pieces.kept(pc.binary_length(text).to_numpy() > 0)
        if stop_words:
            pieces = pieces.kept(~pc.is_in(pieces.tokens, pa.array(stop_words)).to_numpy(zero_copy_only=False))
        return pieces if self.ngrams == [1] else tokenising.ngrams(pieces, self.ngrams, " " * (self.unit == "words"))

    def _listed(self, file: FilePath, column: Column) -> list[str]:
        listed = itertools.islice((token for token in read_words(file) if token not in MARKS), self.max_vocabulary)
        known = list(dict.fromkeys(self._normalised(listed)))
        if set(known).isdisjoint(self._counts(column, [])):
            found = f" It begins with '{known[0]:.40}'." if known else ""
            raise Mistake(
                f"{file.name} should have a token on each line, and has none of column '{column.name}'.{found}"
            )
        # A file cannot show these on a line of their own.
        return list(dict.fromkeys([*known, " ", "\n"])) if self.unit == "characters" or self.spell else known

    def _counts(self, column: Column, stop_words: list[str]) -> Counter[str]:
        def count(chunk: Column) -> Counter[str]:
            counts: Counter[str] = Counter()
            for text, items in self._portions(chunk):
                pieces = self._split(text, items, stop_words)
                if self.room:  # a token that is always cut off would never be trained
                    pieces = pieces.kept(tokenising.positions(pieces.lengths) < self.room)
                found = (tokenising.characters(pieces.tokens) if self.spell else pieces).tokens.value_counts()
                counts.update(dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True)))
            return counts

        total: Counter[str] = Counter()
        for counts in column.map(count):
            total.update(counts)
        return total

    def _frequent(self, column: Column, stop_words: list[str]) -> list[str]:
        counts = self._counts(column, stop_words)
        known = [token for token, count in counts.items() if count >= self.min_count and token not in ("", *MARKS)]
        if not known:
            often = f" {self.min_count} times" * (self.min_count > 1)
            raise Mistake(f"no token occurs{often} in the training rows of column '{column.name}'.")
        return sorted(sorted(known), key=counts.__getitem__, reverse=True)[: self.max_vocabulary]

    def _ids(self, tokens: pa.Array) -> np.ndarray:
        found = pc.index_in(tokens, pa.array(self.fitted["tokens"], pa.string()))
        return found.fill_null(-len(self.marks)).to_numpy().astype(np.int64) + len(self.marks)

    def _spelt(self, tokens: pa.Array) -> np.ndarray:
        assert self.spell
        letters, sizes = tokenising.characters(tokens)
        place, excess = tokenising.positions(sizes), np.repeat(np.maximum(sizes - self.spell, 0), sizes)
        head = self.spell // 2
        kept = (place < head) | (place >= head + excess)
        ids = np.full((len(sizes), self.spell), self.marks.index(BLANK_TOKEN))
        ids[np.arange(self.spell) < sizes[:, None]] = self._ids(letters)[kept]
        return ids


def _refuse_idle(applies: object, reason: str, **options: object) -> None:
    for name in (name for name, given in options.items() if applies and given):
        raise Mistake(f"'{name}' has no effect, since {reason}.")


def _items(column: Column) -> np.ndarray | None:
    """How many items each cell has, if the cells are lists."""
    if not column.shape:
        return None
    lengths = column.lengths()
    return np.full(len(column), column.shape[0]) if lengths is None else lengths.astype(np.int64)
