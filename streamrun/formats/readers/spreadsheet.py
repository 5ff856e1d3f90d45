"""The reader of spreadsheets. Cells become text, as those of a CSV are, since a column may mix types."""

import datetime
import itertools
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree import ElementTree

import pyarrow as pa

from streamrun.config.values import NonNegative
from streamrun.errors import Mistake, Problem, import_extra, mistake_at, shown, suggest
from streamrun.files.paths import open_bytes
from streamrun.formats.readers.grid import SAMPLE_ROWS, BadRow, Header, find_header, is_blank, without_totals

__all__ = ["Xlsx"]

Row = tuple[int, list[str]]  # its number in the sheet, and its cells

# A sheet is loaded as a rectangle, so one stray cell far out would take all memory.
MOST_CELLS = 2**22  # or so many for each filled one, if that is more:
CELLS_PER_FILLED = 100

_FILLED = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^>]*+(?<!/)>(?!</c>)')


class _Candidate(NamedTuple):
    """A sheet that could be the one that is meant."""

    matches: int
    sheet: Any
    header_number: int  # 0 where it has no header
    header_cells: list[str] | None


class Xlsx:
    """A sheet of an Excel or OpenDocument workbook, loaded whole. Needs the extra `xlsx`.

    sheet: Its name. By default the one that has the columns which the config uses.
    columns: Names for a sheet without a header.
    skip_rows: Rows to pass over at the top.
    totals_row: Whether the last row is one of totals, to be dropped.
    """

    extensions = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")

    def __init__(
        self,
        *,
        sheet: str | None = None,
        columns: list[str] | None = None,
        skip_rows: NonNegative = 0,
        totals_row: bool | None = None,
    ) -> None:
        self.sheet, self.columns, self.skip_rows, self.totals_row = sheet, columns, skip_rows, totals_row

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        _, header, rows = self._table(file, wanted)
        return without_totals(_batches(header, rows), self.totals_row, lambda row: self.place(file, row, wanted))

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        name, _, rows = self._table(file, wanted)
        number, _ = next(itertools.islice(rows, row, None))
        return _place(file, name, number)

    def _table(self, file: Path, wanted: Sequence[str]) -> tuple[str, Header, Iterator[Row]]:
        """The sheet's name, its header, and its data rows."""
        _, sheet, header_number, header_cells = self._choose_sheet(file, wanted)
        try:
            header = Header(header_cells, self.columns, wanted)
        except BadRow as bad:
            raise Mistake(Problem(str(bad), _place(file, sheet.name, header_number))) from None

        def data() -> Iterator[Row]:
            for number, cells in self._rows(sheet):
                if number <= header_number:
                    continue
                try:
                    fitted = header.fitted(cells)
                except BadRow as bad:
                    raise Mistake(Problem(str(bad), _place(file, sheet.name, number))) from None
                if fitted:
                    yield number, fitted

        return sheet.name, header, data()

    def _choose_sheet(self, file: Path, wanted: Sequence[str]) -> _Candidate:
        candidates = []
        for sheet in self._sheets(file):
            sample = list(itertools.islice(self._rows(sheet), SAMPLE_ROWS))
            if sample:
                index, fit = find_header([cells for _, cells in sample], wanted, self.columns)
                number, cells = (0, None) if index is None else sample[index]
                candidates.append(_Candidate(fit.matches, sheet, number, cells))
        if not candidates:
            raise mistake_at(file, None, "holds no rows.")
        best = max(candidates, key=lambda candidate: candidate.matches)
        equals = [candidate.sheet.name for candidate in candidates if candidate.matches == best.matches]
        if len(equals) > 1:
            raise mistake_at(file, None, f"several sheets could be meant. Set 'sheet' to one of: {', '.join(equals)}.")
        return best

    def _sheets(self, file: Path) -> list[Any]:
        calamine = import_extra("python_calamine", "xlsx")
        try:
            with open_bytes(file) as stream:
                book = calamine.CalamineWorkbook.from_filelike(stream)
            if self.sheet is not None and self.sheet not in book.sheet_names:
                raise mistake_at(file, None, f"has no sheet '{self.sheet}'.{suggest(self.sheet, book.sheet_names)}")
            visible = [one.name for one in book.sheets_metadata if one.visible == calamine.SheetVisibleEnum.Visible]
            names = [self.sheet] if self.sheet else visible
            _refuse_strays(file, names)
            return [_loaded(book, name, calamine) for name in names]
        except calamine.CalamineError as error:
            raise mistake_at(file, None, f"cannot be read as a workbook: {error}.") from None

    def _rows(self, sheet: Any) -> Iterator[Row]:
        """The filled rows. A merged cell's value stands in every row that it covers."""
        if not sheet.start:  # an empty sheet
            return
        merged = _merged_from_above(sheet)
        above: list[str] = []
        for number, values in enumerate(sheet.iter_rows(), 1):
            cells = [_text(value) for value in values]
            if number <= self.skip_rows or is_blank(cells):
                continue
            if above:
                for column in merged.get(number, ()):
                    cells[column] = above[column]
            above = cells
            yield number, cells


def _batches(header: Header, rows: Iterator[Row]) -> Iterator[pa.RecordBatch]:
    while some := list(itertools.islice(rows, 8192)):
        yield header.batch([cells for _, cells in some])


def _merged_from_above(sheet: Any) -> dict[int, list[int]]:
    """By a row's number, the columns in which a merged cell reaches down into it."""
    (_, first_column), (last_row, last_column) = sheet.start, sheet.end
    merged: dict[int, list[int]] = {}
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        if first_column <= left <= last_column:
            for row in range(top + 1, min(bottom, last_row) + 1):
                merged.setdefault(row + 1, []).append(left - first_column)
    return merged


def _refuse_strays(file: Path, names: list[str]) -> None:
    # The other kinds of workbook have no such parts, and the loader words what is wrong with a broken one.
    with (
        suppress(zipfile.BadZipFile, KeyError, SyntaxError),
        open_bytes(file) as stream,
        zipfile.ZipFile(stream) as book,
    ):
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        parts = {link.attrib["Id"]: link.attrib["Target"].removeprefix("/xl/") for link in links}
        for sheet in ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet"):
            attributes = {key.rpartition("}")[2]: value for key, value in sheet.items()}  # without their namespaces
            if attributes["name"] not in names:
                continue
            corner = _far_corner(book.open(f"xl/{parts[attributes['id']]}"))
            if corner:
                message = f"its cells reach to {corner}, and nearly all are empty. Delete the stray ones far out."
                raise Mistake(Problem(message, f"{shown(file)}[{attributes['name']}]"))


def _far_corner(sheet: IO[bytes]) -> str | None:
    """The last filled column and row, if they span too many cells. A sheet's stated size counts empty formats too."""
    filled = bottom = 0
    columns = {b"A"}
    block = b""
    while more := sheet.read(2**20):
        block = block[-256:] + more  # a tag may lie across the edge
        cells = _FILLED.findall(block)
        if cells:
            filled += len(cells)
            bottom = max(bottom, int(cells[-1][1]))
            columns.update(column for column, _ in cells)
    last = max(columns, key=lambda letters: (len(letters), letters)).decode()
    width = sum((ord(letter) - 64) * 26**place for place, letter in enumerate(reversed(last)))
    return f"{last}{bottom}" if width * bottom > max(MOST_CELLS, CELLS_PER_FILLED * filled) else None


def _loaded(book: Any, name: str, calamine: Any) -> Any:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value.is_integer() and abs(value) < 1e16 else repr(value)
    if isinstance(value, bool):
        return "true" if value else "false"
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def _place(file: Path, sheet: str, number: int) -> str:
    return f"{shown(file)}[{sheet}]:{number}"
