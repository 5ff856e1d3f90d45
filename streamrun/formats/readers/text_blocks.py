"""What the readers of text share: a file's text, a block of whole lines at a time."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator

from streamrun.errors import mistake_at
from streamrun.files.paths import open_bytes

BLOCK = 2**22  # characters
LONGEST_ROW = 2**29

_SIGNATURES = [  # a file's first bytes, its format, and what to tell the user
    (b"PAR1\x15", "Parquet", "a Parquet file. Set 'format: parquet'."),
    (b"ARROW1\0\0", "Arrow", "an Arrow file. Set 'format: arrow'."),
    (b"\x93NUMPY", "npy", "a NumPy array. Set 'format: npy'."),
    (b"PK\3\4", "zip", "a zip archive, as xlsx and npz files are. Set 'format' to the one that it is, or unpack it."),
    (b"\xd0\xcf\x11\xe0", "xls", "an Excel workbook. Set 'format: xlsx'."),
    (b"\x1f\x8b", "gzip", "compressed with gzip. End its name in '.gz'."),
]


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is not an encoding. Usual ones are utf-8, cp1252, latin-1 and utf-16") from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


def refuse_other_formats(file: Path, expected: str) -> None:
    """Says what the file is, if its first bytes tell and that is not the `expected` format."""
    with open_bytes(file) as stream:
        start = stream.read(8)
    for signature, kind, description in _SIGNATURES:
        if start.startswith(signature) and kind != expected:
            raise mistake_at(file, None, f"this is not {expected}: it is {description}")


def blocks(file: Path, encoding: str) -> Iterator[str]:
    """The text as it stands, without a byte-order mark. Each block but the last ends with a line feed."""
    refuse_other_formats(file, "text")
    with io.TextIOWrapper(open_bytes(file), encoding, newline="\n") as text:
        try:
            block = text.read(BLOCK).removeprefix("\ufeff")
            if "\0" in block[:16]:  # UTF-16, most likely
                raise UnicodeError
            while block:
                rest = text.readline(LONGEST_ROW)
                if len(rest) == LONGEST_ROW:
                    raise mistake_at(file, None, f"has a line of more than {LONGEST_ROW:,} characters.")
                yield block + rest
                block = text.read(BLOCK)
        except UnicodeError:
            message = f"this is not {encoding} text. Set 'encoding' to the file's own, such as cp1252 or utf-16."
            raise mistake_at(file, _undecodable_line(file, encoding), message) from None


def unix_blocks(file: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Blocks whose lines end with a line feed alone, each with the number of its first line."""
    line = 1
    for block in blocks(file, encoding):
        if "\r" in block:
            # Among line feeds a lone CR is part of the text: breaking there would shift aligned files.
            block = block.replace("\r\n", "\n") if line > 1 or "\n" in block else block.replace("\r", "\n")
        yield line, block
        line += block.count("\n")


def numbered_lines(file: Path, encoding: str) -> Iterator[tuple[int, str]]:
    """Each line without its line end, and its number."""
    for first, block in unix_blocks(file, encoding):
        yield from enumerate(block.removesuffix("\n").split("\n"), first)


def lines_of(block: str) -> pa.Array:
    return pc.split_pattern(pa.array([block.removesuffix("\n")]), "\n").flatten()


def is_filled(cells: pa.Array) -> pa.Array:
    """Where there is more than white space."""
    return pc.and_not(pc.not_equal(cells, ""), pc.utf8_is_space(cells))


def _undecodable_line(file: Path, encoding: str) -> int:
    with io.TextIOWrapper(open_bytes(file), encoding, "replace") as text:
        try:
            return next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
        except UnicodeError:  # UTF-16 without a byte-order mark fails whatever the handler
            return 1
