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
        if vocabulary:
            _refuse_unused("the vocabulary comes from a file", min_count=min_count > 1)
        if column.shape:
            _refuse_unused("the cells are already split", punctuation=punctuation == "attached")
        if unit != "words":
            _refuse_unused(
                f"the unit is {unit}", stop_words=stop_words, spell=spell, punctuation=punctuation == "attached"
            )
        if unit == "bytes":
            _refuse_unused(
                "the unit is bytes",
                min_count=min_count > 1,
                max_vocabulary=max_vocabulary,
                vocabulary=vocabulary,
                ngrams=ngrams != [1],
            )
        if not ngrams:
            raise Mistake("'ngrams' needs at least one length.")
        if max_length and max_length <= start + end:
            raise Mistake("'max_length' leaves no room beside the start and end tokens.")
        self.unit, self.ngrams, self.punctuation, self.spell = unit, sorted(set(ngrams)), punctuation, spell
        self.lowercase, self.strip_accents, self.stop_words = lowercase, strip_accents, stop_words
        self.min_count, self.max_vocabulary, self.file = min_count, max_vocabulary, vocabulary
        self.start, self.end = start, end
        self.room = max_length - start - end if max_length else None  # for the text's own tokens
        self.marks = [UNKNOWN_TOKEN]
        if start:
            self.marks.append(START_TOKEN)
        if end:
            self.marks.append(END_TOKEN)
        if spell:
            self.marks.append(BLANK_TOKEN)
        self.spacing = self._spacing(already_split=bool(column.shape))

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
        portions = [self._encoded(text, items) for text, items in self._portions(column)]
        ids = np.concatenate([ids for ids, _ in portions])
        lengths = np.concatenate([lengths for _, lengths in portions])
        if self.room and (lengths > self.room).any():
            column.note((lengths > self.room).sum(), "longer than max_length, and cut")
            ids = ids[tokenising.positions(lengths) < self.room]
            lengths = np.minimum(lengths, self.room)
        if self.start:
            ids = np.insert(ids, np.cumsum(lengths) - lengths, self.marks.index(START_TOKEN), axis=0)
        if self.end:
            ids = np.insert(ids, np.cumsum(lengths + self.start), self.marks.index(END_TOKEN), axis=0)
        return Ragged(ids, lengths + self.start + self.end)

    def expand(self, stored: Padded) -> Padded:
        return Padded(stored.values.long(), stored.lengths)

    def describe(self, spec: Spec) -> Spec:
        return spec.but(vocabulary=(*self.marks, *self.fitted["tokens"]), spacing=self.spacing)

    def _spacing(self, already_split: bool) -> str | None:
        """How the tokens make a text again, if they can. See `Spec.spacing`."""
        if self.spell or self.ngrams != [1]:
            return None
        if self.unit == "bytes":
            return "bytes"
        if self.unit == "characters":
            return "none"
        return "prose" if self.punctuation == "own" and not already_split else "spaces"

    def _normalised(self, tokens: Iterable[str]) -> list[str]:
        array = pa.array(list(tokens), pa.string())
        return tokenising.normalised(array, self.lowercase, self.strip_accents).to_pylist()

    def _portions(self, column: Column) -> Iterator[tuple[pa.Array, np.ndarray | None]]:
        """A few rows' text at a time and, where cells are lists, how many items each has."""
        text = tokenising.normalised(column.text().fill_null(""), self.lowercase, self.strip_accents)
        items = _items(column)
        if self.punctuation == "dropped":
            text = tokenising.without_punctuation(text, " " if self.unit == "words" and items is None else "")
        rows_per_portion = max(1, len(column) * _PORTION_BYTES // max(1, text.nbytes))
        offset = 0
        for start in range(0, max(1, len(column)), rows_per_portion):
            portion_items = None if items is None else items[start : start + rows_per_portion]
            count = rows_per_portion if portion_items is None else int(portion_items.sum())
            yield text.slice(offset, count), portion_items
            offset += count

    def _encoded(self, text: pa.Array, items: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        if self.unit == "bytes":
            data, lengths = Pieces(*tokenising.utf8_bytes(text)).regrouped(items)
            return data.astype(np.int16) + len(self.marks), lengths
        tokens, lengths = self._split(text, items, self.fitted["stop_words"])
        is_small = len(self.marks) + len(self.fitted["tokens"]) <= 2**15
        ids = self._spelt(tokens) if self.spell else self._ids(tokens)
        return ids.astype(np.int16 if is_small else np.int32), lengths

    def _split(self, text: pa.Array, items: np.ndarray | None, stop_words: list[str]) -> Pieces:
        if self.unit == "characters":
            pieces = tokenising.characters(text).regrouped(items)
        elif items is None:
            if self.punctuation == "own":
                text = tokenising.without_punctuation(text, r" \1 ")  # puts each mark back between spaces
            pieces = tokenising.words(text)
        else:
            pieces = Pieces(text, items)
            if self.punctuation == "dropped":
                pieces = pieces.kept(pc.binary_length(text).to_numpy() > 0)
        if stop_words:
            pieces = pieces.kept(~pc.is_in(pieces.tokens, pa.array(stop_words)).to_numpy(zero_copy_only=False))
        if self.ngrams != [1]:
            pieces = tokenising.ngrams(pieces, self.ngrams, " " if self.unit == "words" else "")
        return pieces

    def _listed(self, file: FilePath, column: Column) -> list[str]:
        tokens = (token for token in read_words(file) if token not in MARKS)
        listed = itertools.islice(tokens, self.max_vocabulary)
        known = list(dict.fromkeys(self._normalised(listed)))
        if set(known).isdisjoint(self._counts(column, [])):
            found = f" It begins with '{known[0]:.40}'." if known else ""
            raise Mistake(
                f"{file.name} should have a token on each line, and has none of column '{column.name}'.{found}"
            )
        if self.unit == "characters" or self.spell:
            # A file cannot show these on a line of their own.
            known += [character for character in (" ", "\n") if character not in known]
        return known

    def _counts(self, column: Column, stop_words: list[str]) -> Counter[str]:
        def count(chunk: Column) -> Counter[str]:
            counts: Counter[str] = Counter()
            for text, items in self._portions(chunk):
                pieces = self._split(text, items, stop_words)
                if self.room:  # a token that is always cut off would never be trained
                    pieces = pieces.kept(tokenising.positions(pieces.lengths) < self.room)
                if self.spell:
                    pieces = tokenising.characters(pieces.tokens)
                distinct, occurrences = pieces.tokens.value_counts().flatten()
                counts.update(dict(zip(distinct.to_pylist(), occurrences.to_pylist(), strict=True)))
            return counts

        total: Counter[str] = Counter()
        for counts in column.map(count):
            total.update(counts)
        return total

    def _frequent(self, column: Column, stop_words: list[str]) -> list[str]:
        counts = self._counts(column, stop_words)
        known = [token for token, count in counts.items() if count >= self.min_count and token not in ("", *MARKS)]
        if not known:
            often = f" {self.min_count} times" if self.min_count > 1 else ""
            raise Mistake(f"no token occurs{often} in the training rows of column '{column.name}'.")
        known.sort(key=lambda token: (-counts[token], token))
        return known[: self.max_vocabulary]

    def _ids(self, tokens: pa.Array) -> np.ndarray:
        """The marks come before the vocabulary, and a token outside it gets 0, which is `<unk>`."""
        found = pc.index_in(tokens, pa.array(self.fitted["tokens"], pa.string()))
        return found.fill_null(-len(self.marks)).to_numpy().astype(np.int64) + len(self.marks)

    def _spelt(self, tokens: pa.Array) -> np.ndarray:
        """The character ids of each token: filled up with `<blank>` or, if it is too long, without its middle."""
        assert self.spell
        letters, sizes = tokenising.characters(tokens)
        place = tokenising.positions(sizes)
        excess = np.repeat(np.maximum(sizes - self.spell, 0), sizes)
        head = self.spell // 2
        kept = (place < head) | (place >= head + excess)
        ids = np.full((len(sizes), self.spell), self.marks.index(BLANK_TOKEN))
        ids[np.arange(self.spell) < sizes[:, None]] = self._ids(letters)[kept]
        return ids


def _refuse_unused(reason: str, **options: object) -> None:
    """Refuses the first of the options that is set."""
    for name, is_set in options.items():
        if is_set:
            raise Mistake(f"'{name}' has no effect, since {reason}.")


def _items(column: Column) -> np.ndarray | None:
    """How many items each cell has, if the cells are lists."""
    if not column.shape:
        return None
    lengths = column.lengths()
    return np.full(len(column), column.shape[0]) if lengths is None else lengths.astype(np.int64)
