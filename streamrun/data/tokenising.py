"""Splits whole columns of text into tokens, and joins tokens again."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.arrow import as_sequences

UNKNOWN_TOKEN, START_TOKEN, END_TOKEN, BLANK_TOKEN = MARKS = ("<unk>", "<s>", "</s>", "<blank>")

_PUNCTUATION = r"([^\pL\pN\pM\s])"
_PROSE = [  # where the spaces around punctuation go away again
    (r"(\d) ([.,:]) (\d)", r"\1\2\3"),
    (r" (['\x{2019}-]) ", r"\1"),
    (r" ([.,!?;:%…)\]}])", r"\1"),
    (r"([(\[{¿¡]) ", r"\1"),
]


class Pieces(NamedTuple):
    """The tokens of all rows, one after another, and how many each row has."""

    tokens: pa.Array
    lengths: np.ndarray

    def kept(self, keep: np.ndarray) -> "Pieces":
        return Pieces(self.tokens.filter(keep), row_sums(keep, self.lengths))

    def regrouped(self, lengths: np.ndarray | None) -> "Pieces":
        """Each run of that many rows becomes one."""
        return self if lengths is None else Pieces(self.tokens, row_sums(self.lengths, lengths))


def row_sums(values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    totals = np.concatenate([[0], np.cumsum(values, dtype=np.int64)])
    return np.diff(totals[np.cumsum(lengths)], prepend=0)


def positions(lengths: np.ndarray) -> np.ndarray:
    """Each token's place in its row."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def normalised(text: pa.Array, lowercase: bool, strip_accents: bool) -> pa.Array:
    """An accent typed as a character of its own gives the same token as the accented letter."""
    if lowercase:
        text = pc.utf8_lower(text)
    if not pc.string_is_ascii(text).false_count:
        return text
    if strip_accents:  # not the marks of other scripts, which are vowels
        text = pc.replace_substring_regex(pc.utf8_normalize(text, "NFD"), r"[\x{300}-\x{36f}]", "")
    return pc.utf8_normalize(text, "NFC")


def without_punctuation(text: pa.Array, instead: str) -> pa.Array:
    return pc.replace_substring_regex(text, _PUNCTUATION, instead)


def words(text: pa.Array) -> Pieces:
    """What lies between white space."""
    lists = pc.utf8_split_whitespace(text)
    found = Pieces(lists.flatten(), pc.list_value_length(lists).to_numpy().astype(np.int64))
    return found.kept(pc.binary_length(found.tokens).to_numpy() > 0)


def utf8_bytes(text: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all rows, and how many each row has."""
    if not len(text):
        return np.empty(0, np.uint8), np.empty(0, np.int64)
    text = text.cast(pa.large_string())
    _, offsets, data = text.buffers()
    edges = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], np.diff(edges)


def characters(text: pa.Array) -> Pieces:
    data, sizes = utf8_bytes(text)
    begins = data & 0xC0 != 0x80  # every byte of UTF-8 that does not continue a character
    offsets = np.append(np.flatnonzero(begins), len(data))
    tokens = pa.LargeStringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))
    return Pieces(tokens.cast(pa.string()), row_sums(begins, sizes))


def ngrams(pieces: Pieces, sizes: list[int], between: str) -> Pieces:
    """Runs of tokens of each size, in the order in which they begin."""
    tokens, lengths = pieces
    left = np.repeat(lengths, lengths) - positions(lengths)
    padded = pa.concat_arrays([tokens, pa.array([""] * max(sizes), tokens.type)])
    shifted = [padded.slice(shift, len(tokens)) for shift in range(max(sizes))]
    runs = [pc.binary_join_element_wise(*shifted[:size], between) for size in sizes]
    fits = left[:, None] >= np.array(sizes)
    begin, kind = np.nonzero(fits)
    return Pieces(pa.concat_arrays(runs).take(kind * len(tokens) + begin), row_sums(fits.sum(1), lengths))


def joined(lists: pa.Array, spacing: str | None) -> pa.Array:
    """One text for each list of tokens, without start and end tokens. See `Spec.spacing`."""
    pieces = Pieces(lists.flatten(), pc.list_value_length(lists).to_numpy())
    pieces = pieces.kept(~pc.is_in(pieces.tokens, pa.array([START_TOKEN, END_TOKEN])).to_numpy(zero_copy_only=False))
    text = pc.binary_join(as_sequences(*pieces), " " if spacing in ("spaces", "prose") else "")
    if spacing == "bytes":
        return pa.array([item.encode("latin-1").decode(errors="replace") for item in text.to_pylist()], pa.string())
    if spacing == "prose":
        for pattern, instead in _PROSE:
            text = pc.replace_substring_regex(text, pattern, instead)
    return text
