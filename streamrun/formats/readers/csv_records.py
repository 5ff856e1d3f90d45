"""Splits delimited text into records: exactly in Python, and quickly with Arrow where the text is regular.

Python's `csv` has a process-wide limit on a cell's length and no runs of white space. Arrow's parser lets a stray
quote swallow rows, and loses a byte where a block ends inside a quoted CRLF. So it only gets whole, checked records.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.arrow import whole
from streamrun.formats.readers.text_blocks import lines_of

WHITE_SPACE = " "
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
QUOTE_ADVICE = "If quotes are ordinary text in this file, set 'quote: none'."


class Record(NamedTuple):
    start: int
    end: int
    cells: list[str]


class BadRecord(Exception):
    def __init__(self, offset: int, message: str) -> None:
        super().__init__(message)
        self.offset = offset


class Unclosed(BadRecord):
    """The text ends inside quotes. `record` is where that record starts."""

    def __init__(self, offset: int, record: int) -> None:
        super().__init__(offset, f"a quote opens here and never closes. {QUOTE_ADVICE}")
        self.record = record


class Splitter:
    """Splits text of one dialect. `padded` says that spaces follow each separator, and are no part of the cells."""

    def __init__(self, separator: str, quote: str | None, padded: bool = False) -> None:
        self.separator, self.quote, self.padded = separator, quote, padded
        self.in_runs = separator == WHITE_SPACE
        if self.in_runs:
            between, lead, end = r" \t", r"[ \t]*+", r"[ \t]*(?:\r\n?|\n|\Z)"
        else:
            between, lead, end = re.escape(separator), " *+" if padded else "", r"\r\n?|\n|\Z"
        if quote:
            mark = re.escape(quote)
            quoted = rf"{mark}((?:[^{mark}]++|{mark}{mark})*+){mark}"
            bare = rf"(?!{mark})([^{between}\r\n]*+)"
            self._cell = re.compile(rf"{lead}(?:{quoted} *?|{bare})(?:({end})|[{between}])")
            self._quoted = re.compile(lead + quoted)

    def records(self, text: str) -> Iterator[Record]:
        """Every record, blank ones too. This is the exact way, and the one that finds what is wrong."""
        start = 0
        while start < len(text) and (match := LINE.match(text, start)):
            line, end = match[1], match.end()
            if self.quote and self.quote in line:
                cells, end = self._quoted_record(text, start)
            elif self.in_runs:
                cells = [cell for cell in line.replace("\t", " ").split(" ") if cell]
            else:
                cells = line.split(self.separator)
                if self.padded:
                    cells = [cell.lstrip(" ") for cell in cells]
            yield Record(start, end, cells)
            start = end

    def whole_records(self, text: str) -> tuple[int, bool]:
        """The length of the text up to a record that it leaves open, and whether Arrow can parse that much."""
        if not self.quote or self.quote not in text:
            return len(text), True
        length = self._regular_length(text)
        if length is not None:
            return length, True
        try:
            for _ in self.records(text):
                pass
        except Unclosed as unclosed:
            return unclosed.record, False
        except BadRecord:
            pass  # met again when the text is parsed, after any earlier fault
        return len(text), False

    def by_arrow(self, text: str, names: list[str]) -> pa.RecordBatch | None:
        """The cells of text that `whole_records` has passed, or None where a record has another number of them."""
        if self.in_runs:
            cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines_of(text)))
            if pc.not_equal(pc.list_value_length(cells), len(names)).true_count:
                return None
            return pa.record_batch([pc.list_element(cells, index) for index in range(len(names))], names)
        import pyarrow.csv

        # Arrow sees a quote only at the very start of a cell.
        unpad_first = self.padded and self.quote and self.quote in text
        content = (self._unpadded(text) if unpad_first else text).encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(content),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.separator,
                    quote_char=self.quote or False,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.replace(self.separator, "").strip() else "skip",
                ),
                pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        columns = [whole(cells) for cells in table.columns]
        if self.padded and not unpad_first:
            columns = [pc.ascii_ltrim(cells, " ") for cells in columns]
        return pa.record_batch(columns, names)

    def _regular_length(self, text: str) -> int | None:
        """The length of the whole records in text with quotes, if a quick check shows that Arrow can parse them."""
        if self.in_runs:
            return None
        if self.padded:
            quotes = self._regular_quotes(self._unpadded(text).encode())
            return len(text) if quotes.size and quotes.size % 2 == 0 else None
        content = text.encode()
        quotes = self._regular_quotes(content)
        if not quotes.size:
            return len(text) if self._is_well_formed(text) else None
        end, quotes_before = len(content), quotes.size
        while quotes_before % 2:  # `end` lies inside quotes, so go back to the line on which they open
            end = content.rfind(b"\n", 0, quotes[quotes_before - 1]) + 1
            quotes_before = int(np.searchsorted(quotes, end))
        return len(text) - len(content[end:].decode())

    def _unpadded(self, text: str) -> str:
        """Without the spaces that begin a cell, if quotes open and close cells by turns."""
        quote = str(self.quote)
        parts = text.split(quote)
        outside = quote.join(parts[::2]).lstrip(" ")
        for edge in self.separator, "\n", "\r":
            outside = re.sub(f"{re.escape(edge)} +", edge.replace("\\", r"\\"), outside)
        parts[::2] = outside.split(quote)
        return quote.join(parts)

    def _quoted_record(self, text: str, start: int) -> tuple[list[str], int]:
        assert self.quote
        cells, at = [], start
        while match := self._cell.match(text, at):
            quoted, bare, end = match.groups()
            cells.append(bare if quoted is None else quoted.replace(self.quote * 2, self.quote))
            at = match.end()
            if end is not None:
                return cells, at
        if self._quoted.match(text, at):
            raise BadRecord(at, f"a cell starts with a quote here, and goes on after the quote closes. {QUOTE_ADVICE}")
        raise Unclosed(at, start)

    def _is_well_formed(self, text: str) -> bool:
        """Allows a quote within a bare cell, as in 5" pipe. Unlike `_regular_quotes`, it needs whole records."""
        quote, separator = (rf"\x{ord(mark or ''):02x}" for mark in (self.quote, self.separator))
        ends = rf"{separator}\r\n"
        cell = f"(?:{quote}(?:[^{quote}]|{quote}{quote})*{quote}|[^{quote}{ends}][^{ends}]*)?"
        return bool(pc.match_substring_regex(text, f"^(?:{cell}[{ends}])*{cell}$").as_py())

    def _regular_quotes(self, content: bytes) -> np.ndarray:
        """Where the quotes are, if they open and close cells by turns; a doubled one does both. Otherwise nothing."""
        assert self.quote
        codes = np.frombuffer(content, np.uint8)
        quotes = np.flatnonzero(codes == ord(self.quote))
        is_edge = np.zeros(256, bool)
        is_edge[list(f"\r\n{self.separator}{self.quote}".encode())] = True
        neighbours = np.concatenate([quotes[::2] - 1, quotes[1::2] + 1])
        return quotes if is_edge[codes.take(neighbours, mode="clip")].all() else quotes[:0]
