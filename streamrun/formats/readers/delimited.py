"""Readers of delimited text. Every cell stays text until a component says what it needs."""

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from streamrun.config.values import NonNegative
from streamrun.errors import Mistake, Problem, mistake_at, shown
from streamrun.files.parallel import in_order
from streamrun.formats.formulas import unguarded
from streamrun.formats.readers.csv_records import LINE, QUOTE_ADVICE, WHITE_SPACE, BadRecord, Record, Splitter
from streamrun.formats.readers.grid import SAMPLE_ROWS, BadRow, Fit, Header, find_header, is_blank, without_totals
from streamrun.formats.readers.text_blocks import LONGEST_ROW, Encoding, blocks

__all__ = ["Csv", "Tsv"]

Character = Annotated[str, Field(min_length=1, max_length=1)]

_NAMED_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": WHITE_SPACE}
_LINES_THAT_TELL = 10  # fewer texts, lacking their label column, may well each hold one comma or space
_FIRST_ROW_ADVICE = (
    "A file with only some of them needs a header. 'separator' says what parts the cells, and "
    "'skip_rows' passes over lines at the top."
)
_FILLED_LINE = re.compile(r"[^\r\n]+")
_SEP_LINE = re.compile(r'"?sep=([ -~\t])"?[,;\t]*(\r\n?|\n)', re.IGNORECASE)


class StrayQuote(Problem):
    """A fault that may only mean that quotes are ordinary text in the file."""


class Csv:
    """A table as delimited text. The header row and the separator are found from the columns that the config uses.

    columns: Names for a file without a header.
    separator: `space` stands for any run of spaces and tabs.
    quote: The quote character, or `none`. By default `"`.
    skip_rows: Lines to pass over at the top.
    totals_row: Whether the last row is one of totals, or a note, to be dropped.
    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions: ClassVar[tuple[str, ...]] = (".csv", ".ssv", ".psv")
    separators = ",;\t|"
    aligned = False
    found_separator: str | None = None  # in the last file that was read
    trained_separator: str | None = None  # for new rows: without a header, lines of prose could pass for a table

    def __init__(
        self,
        *,
        columns: list[str] | None = None,
        separator: Literal["tab", "\\t", "space"] | Character | None = None,
        quote: Literal["none"] | Character | None = None,
        skip_rows: NonNegative = 0,
        totals_row: bool | None = None,
        encoding: Encoding = "utf-8",
    ) -> None:
        self.columns, self.skip_rows, self.totals_row, self.encoding = columns, skip_rows, totals_row, encoding
        self.separator = _NAMED_SEPARATORS.get(separator, separator) if separator else None
        self.quote = None if quote == "none" else quote or '"'
        self.quote_is_guessed = quote is None
        marks = (self.separator or "") + (self.quote or "")
        if not marks.isascii() or len(set(marks)) < len(marks) or "\r" in marks or "\n" in marks:
            raise Mistake("'separator' and 'quote' are two different ASCII characters, and no line ends.")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        table = _Table(self, file, wanted)
        self.found_separator = table.splitter.separator
        is_export = table.header.names[:1] == ["row"] or table.header.names[:2] == ["dataset", "row"]
        batches = in_order(table.batch, table.pieces())
        for batch in without_totals(batches, self.totals_row, table.place):
            if is_export:
                batch = pa.record_batch([unguarded(cells) for cells in batch.columns], batch.schema.names)
            yield batch

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        return _Table(self, file, wanted).place(row)


class Tsv(Csv):
    """A table with tabs between its cells. The options are those of `csv`."""

    extensions = (".tsv", ".tab")
    separators = "\t,;|"


class _Piece(NamedTuple):
    """Whole records."""

    offset: int  # in the file's text
    text: str
    is_regular: bool  # so that Arrow can parse it


class _Guess(NamedTuple):
    fit: Fit
    splitter: Splitter
    header: Record | None


class _Table:
    """One file. Places are offsets into its text, and become lines only for a message."""

    def __init__(self, options: Csv, file: Path, wanted: Sequence[str]) -> None:
        self.options, self.file = options, file
        self.start = 0  # of the text that is still to be read, and in the end of the data
        if options.skip_rows:
            self._skip_lines(options.skip_rows)
        top = next((block for _, block in self._blocks() if block), "")
        separators = options.separator or options.separators + WHITE_SPACE
        sep_line = _SEP_LINE.match(top)
        if sep_line and sep_line[1] != options.quote:
            separators = options.separator or sep_line[1]
            self.start += sep_line.end()
            top = top[sep_line.end() :]
        elif options.columns and len(options.columns) == 1:
            separators = separators[0]  # any separator that the file lacks would fit
        _, self.splitter, header = self._best_guess(top, separators, wanted)
        start, end, cells = header or (0, 0, None)
        try:
            self.header = Header(cells, options.columns, wanted)
        except BadRow as bad:
            raise self._mistake(self.start + start, str(bad)) from None
        self.start += end

    def pieces(self) -> Iterator[_Piece]:
        """The data, a block at a time. A record that is still inside quotes at a block's end waits for the next."""
        start, waiting = self.start, []
        for offset, block in self._blocks():
            if offset - start > LONGEST_ROW:
                break
            waiting.append(block)
            if len(waiting) > 1 and str(self.splitter.quote) not in block:
                continue
            text = "".join(waiting)
            length, is_regular = self.splitter.whole_records(text)
            if length:
                yield _Piece(start, text[:length], is_regular)
            start += length
            waiting = [text[length:]] if length < len(text) else []
        if waiting:
            yield _Piece(start, "".join(waiting), False)

    def batch(self, piece: _Piece) -> pa.RecordBatch:
        is_quick = piece.is_regular and self.header.names and not self.options.aligned
        batch = self.splitter.by_arrow(piece.text, self.header.names) if is_quick else None
        if batch is None or self._may_hide_rows(piece, batch):
            return self.header.batch([cells for _, cells in self._rows(piece)])
        return self.header.data_of(batch)

    def place(self, row: int) -> str:
        for piece in self.pieces():
            count = len(self.batch(piece))
            if row < count:
                offset, _ = next(itertools.islice(self._rows(piece), row, None))
                return f"{shown(self.file)}:{self._line(offset)}"
            row -= count
        return shown(self.file)

    def _skip_lines(self, count: int) -> None:
        for _, block in self._blocks():
            lengths = [len(line[0]) for line in itertools.islice(LINE.finditer(block), count) if line[0]]
            self.start += sum(lengths)
            count -= len(lengths)
            if not count:
                return

    def _best_guess(self, top: str, separators: str, wanted: Sequence[str]) -> _Guess:
        """The separator and the header row that fit the top of the file best."""
        options = self.options
        guesses = [self._guess(top, separator, wanted) for separator in separators if separator != options.quote]
        if len(guesses) > 1 and not (guesses[-1].fit.matches or options.columns):
            guesses.pop()  # spaces alone are no sign of a table
        if isinstance(options, Tsv) and options.columns and top.count("\n") < _LINES_THAT_TELL:
            guesses[1:] = [guess for guess in guesses[1:] if guess.header]  # only a header speaks against tabs
        best = max(guesses, key=lambda guess: guess.fit)
        if not best.header and options.trained_separator and len(separators) > 1:
            return self._guess(top, options.trained_separator, wanted)
        return best

    def _guess(self, top: str, separator: str, wanted: Sequence[str]) -> _Guess:
        guess = self._try_splitter(top, Splitter(separator, self.options.quote), wanted)
        first_line = _FILLED_LINE.search(top, guess.header.start if guess.header else 0)
        if first_line and _is_padded(first_line[0], separator):
            return self._try_splitter(top, Splitter(separator, self.options.quote, padded=True), wanted)
        return guess

    def _try_splitter(self, top: str, splitter: Splitter, wanted: Sequence[str]) -> _Guess:
        sample: list[Record] = []
        with suppress(BadRecord):  # the records before it still tell
            filled = (record for record in splitter.records(top) if not is_blank(record.cells))
            sample.extend(itertools.islice(filled, SAMPLE_ROWS))
        rows = [record.cells for record in sample]
        if splitter.in_runs:
            for cells in rows:
                if cells[0] == "#" and len(cells) == len(rows[-1]) + 1:  # NumPy writes the header as a comment
                    del cells[0]
        index, fit = find_header(rows, wanted, self.options.columns)
        return _Guess(fit, splitter, None if index is None else sample[index])

    def _rows(self, piece: _Piece) -> Iterator[tuple[int, list[str]]]:
        """The offset and the cells of each data row, split in Python."""
        try:
            for record in self.splitter.records(piece.text):
                start, end, cells = record
                if self._doubts_quotes and self._hides_rows(piece.text[start:end]):
                    advice = f"{QUOTE_ADVICE} If the cell is meant, set quote: '\"'."
                    raise BadRecord(start, f"a quote makes one cell of lines that each look like a row. {advice}")
                lacking = len(self.header.names) - len(cells)
                if self.options.totals_row and lacking > 0 and not is_blank(cells) and self._is_last(piece, end):
                    cells += [""] * lacking
                fitted = self.header.fitted(cells, self.options.aligned)
                if fitted is not None:
                    yield piece.offset + start, fitted
        except BadRow as bad:
            raise self._mistake(piece.offset + record.start, f"{bad} {self._advice(piece, record)}") from None
        except BadRecord as bad:
            line = self._line(piece.offset + bad.offset)
            raise Mistake(StrayQuote(str(bad), f"{shown(self.file)}:{line}")) from None

    def _advice(self, piece: _Piece, record: Record) -> str:
        """What to do about a record with the wrong number of cells."""
        trained = self.options.trained_separator
        if trained and self.header.row is None:
            return f"New rows need a header, or all columns with the training file's separator, {trained!r}."
        if len(record.cells) >= len(self.header.names):
            return "A cell that holds the separator needs quotes."
        if self.options.columns and piece.offset + record.start == self.start:
            return _FIRST_ROW_ADVICE
        if self.options.totals_row is None and self._is_last(piece, record.end):
            return "The file may be cut short. If this is a note or a total, 'totals_row: true' drops it."
        return "An empty cell needs its separator."

    def _is_last(self, piece: _Piece, end: int) -> bool:
        """Whether only blank rows follow the record that ends there."""
        rests = (block[max(0, piece.offset + end - offset) :] for offset, block in self._blocks())
        return not any(rest.replace(self.splitter.separator, "").strip() for rest in rests)

    @property
    def _doubts_quotes(self) -> bool:
        """Many files with tabs do not quote, and two stray quotes in one can pass for a long cell."""
        return self.options.quote_is_guessed and self.splitter.separator == "\t" and len(self.header.names) > 1

    def _hides_rows(self, record: str) -> bool:
        lines = [line for line in record.split("\n") if line.strip("\r")]
        return len(lines) > 1 and all(line.count("\t") == len(self.header.names) - 1 for line in lines)

    def _may_hide_rows(self, piece: _Piece, batch: pa.RecordBatch) -> bool:
        is_doubtful = self._doubts_quotes and '"' in piece.text
        return is_doubtful and any(pc.match_substring(cells, "\t").true_count for cells in batch.columns)

    def _blocks(self) -> Iterator[tuple[int, str]]:
        """The text from `start` on, with the offset of each block."""
        offset, start = 0, self.start
        for block in blocks(self.file, self.options.encoding):
            if offset + len(block) > start:
                yield max(offset, start), block[max(0, start - offset) :]
            offset += len(block)

    def _line(self, offset: int) -> int:
        line = 1
        for block in blocks(self.file, self.options.encoding):
            before = block[:offset]
            line += before.count("\n")
            if "\r" in before:
                line += before.count("\r") - before.count("\r\n")
            offset -= len(block)
            if offset <= 0:
                break
        return line

    def _mistake(self, offset: int, message: str) -> Mistake:
        return mistake_at(self.file, self._line(offset), message)


def _is_padded(line: str, separator: str) -> bool:
    """Whether a space follows every separator outside quotes, except perhaps the last."""
    if separator == WHITE_SPACE:
        return False
    unquoted = re.sub(r'"[^"]*"', "x", line)
    gaps = re.findall(f"{re.escape(separator)}( ?)", unquoted)
    return any(gaps) and all(gaps[:-1])
