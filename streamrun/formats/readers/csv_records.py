"""Splits delimited text into records: exactly in Python, and quickly with Arrow where the text is regular.

Python's `csv` has a process-wide limit on a cell's length and no runs of white space. Arrow's parser lets a stray
quote swallow rows, and loses a byte where a block ends inside a quoted CRLF. So it only gets whole, checked records.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.formats.readers.text_blocks import lines_of

WHITE_SPACE = " "
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
QUOTE_ADVICE = "If quotes are ordinary text in this file, set 'quote: none'."

_NARROW = 100  # columns. With more, a block has too few rows to be worth a call for each.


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
    """`padded` says that spaces follow each separator, and are no part of the cells."""

    def __init__(self, separator: str, quote: str | None, padded: bool = False) -> None:
        self.separator, self.quote, self.padded = separator, quote, padded
        self.in_runs = separator == WHITE_SPACE
        between, mark = r" \t" if self.in_runs else re.escape(separator), re.escape(quote or "")
        lead = r"[ \t]*+" if self.in_runs else " *+" * padded
        end = r"[ \t]*(?:\r\n?|\n|\Z)" if self.in_runs else r"\r\n?|\n|\Z"
        self._cell = re.compile(
            rf"{lead}(?:{mark}((?:[^{mark}]++|{mark}{mark})*+){mark} *?|(?!{mark})([^{between}\r\n]*+))"
            rf"(?:({end})|[{between}])"
            if quote
            else ""
        )
        self._quoted = re.compile(rf"{lead}{mark}(?:[^{mark}]++|{mark}{mark})*+{mark}" if quote else "")

    def records(self, text: str) -> Iterator[tuple[int, int, list[str]]]:
        """Each record's start, end and cells."""
        start = 0
        while start < len(text) and (match := LINE.match(text, start)):
            line, end = match[1], match.end()
            if self.quote and self.quote in line:
                cells, end = self._quoted_record(text, start)
            elif self.in_runs:
                cells = [cell for cell in line.replace("\t", " ").split(" ") if cell]
            else:
                cells = line.split(self.separator)
                cells = [cell.lstrip(" ") for cell in cells] if self.padded else cells
            yield start, end, cells
            start = end

    def whole_records(self, text: str) -> tuple[int, bool]:
        """The length of the text up to a record that it leaves open, and whether Arrow can parse that much."""
        if not self.quote or self.quote not in text:
            return len(text), True
        if self.padded and (quotes := self._regular_quotes(self._unpadded(text).encode())).size and not quotes.size % 2:
            return len(text), True
        if not self.in_runs and not self.padded and (quotes := self._regular_quotes(content := text.encode())).size:
            if quotes.size % 2 == 0:
                return len(text), True
            end = content.rfind(b"\n", 0, quotes[-1]) + 1
            while (before := int(np.searchsorted(quotes, end))) % 2:
                end = content.rfind(b"\n", 0, quotes[before - 1]) + 1
            return len(text) - len(content[end:].decode()), True
        if self._is_well_formed(text):
            return len(text), True
        try:
            for _ in self.records(text):
                pass
        except Unclosed as unclosed:
            return unclosed.record, False
        except BadRecord:
            pass  # met again when the text is parsed, after any earlier fault
        return len(text), False

    def by_arrow(self, text: str, names: list[str]) -> pa.RecordBatch | None:
        """None where a record has another number of cells."""
        if self.in_runs:
            cells = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(lines_of(text)))
            if pc.not_equal(pc.list_value_length(cells), len(names)).true_count:
                return None
            return pa.record_batch([pc.list_element(cells, index) for index in range(len(names))], names)
        unpad_first = self.padded and self.quote and self.quote in text
        content = (self._unpadded(text) if unpad_first else text).encode()
        is_plain = len(names) <= _NARROW and not (self.quote and self.quote in text)
        if is_plain and (columns := _unquoted_cells(content, self.separator, len(names))):
            return pa.record_batch([pc.ascii_ltrim(cells, " ") if self.padded else cells for cells in columns], names)
        import pyarrow.csv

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
        columns = [cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in table.columns]
        if self.padded and not unpad_first:
            columns = [pc.ascii_ltrim(cells, " ") for cells in columns]
        return pa.record_batch(columns, names)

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
        """Slower than `_regular_quotes`, but it allows a quote within a bare cell, as in 5" pipe."""
        if self.in_runs or self.padded:
            return False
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


def _unquoted_cells(content: bytes, separator: str, width: int) -> list[pa.Array] | None:
    """Each column, in two thirds of the time of Arrow's parser, if all lines are as wide and end alike."""
    codes, has_returns = np.frombuffer(content, np.uint8), b"\r" in content
    is_end = codes == ord("\n")
    lines = np.count_nonzero(is_end)
    is_end |= codes == ord(separator)
    ends = np.flatnonzero(is_end)
    line_ends = ends[width - 1 :: width]
    if not content.endswith(b"\n") or len(ends) != lines * width or (codes[line_ends] != ord("\n")).any():
        return None
    # Cells and what lies between them are the elements of one array, by turns.
    offsets = np.zeros(2 * len(ends) + 1, np.int32)
    offsets[1::2] = ends
    np.add(offsets[1::2], 1, out=offsets[2::2])
    if has_returns:
        if np.count_nonzero(codes == ord("\r")) != lines or (codes[line_ends - 1] != ord("\r")).any():
            return None
        offsets[2 * width - 1 :: 2 * width] -= 1
    both = pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(content))
    return [both.take(np.arange(2 * column, len(both), 2 * width, dtype=np.int32)) for column in range(width)]
