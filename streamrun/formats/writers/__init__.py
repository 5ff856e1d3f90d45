"""Writes Arrow batches as CSV, JSON Lines, Parquet or npz, holding only a few in memory."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

import pyarrow as pa

from streamrun.errors import Mistake, counted
from streamrun.files.atomic import replacing
from streamrun.formats.writers.binary import write_npz, write_parquet
from streamrun.formats.writers.text import Dialect, write_csv, write_json_lines

__all__ = ["FORMATS", "Dialect", "format_of", "write_file", "write_stream"]

FORMATS = ("csv", "tsv", "jsonl", "parquet", "npz")

_BLOCK_BYTES = 2**22


def format_of(name: str) -> str:
    kind = Path(name).suffix.lower().removeprefix(".")
    if kind not in (*FORMATS, "txt"):
        raise Mistake(f"the extension of '{name}' picks the format, and should be one of: .{', .'.join(FORMATS)}.")
    return "csv" if kind == "txt" else kind


def write_file(path: Path, batches: Iterable[pa.RecordBatch], dialect: Dialect, say: Callable[[str], None]) -> None:
    kind = format_of(path.name)
    with replacing(path) as stream:
        write_stream(stream, kind, batches, dialect, say)


def write_stream(
    stream: IO[bytes], kind: str, batches: Iterable[pa.RecordBatch], dialect: Dialect, say: Callable[[str], None]
) -> None:
    """There must be a batch, even if it has no rows."""
    if kind in ("csv", "tsv"):
        dialect = dialect._replace(separator=dialect.separator or ("\t" if kind == "tsv" else ","))
        guarded = write_csv(stream, _blocks(batches), dialect)
        if guarded:
            say(
                f"{counted(guarded, 'cell')} that a spreadsheet would run as a formula got a leading '. "
                "To write them exactly, set guard_formulas: false or pass --exact."
            )
    else:
        write = {"jsonl": write_json_lines, "parquet": write_parquet, "npz": write_npz}[kind]
        write(stream, _blocks(batches))


def _blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        size += batch.nbytes
        if size >= _BLOCK_BYTES:
            yield pa.concat_batches(held)
            held, size = [], 0
    if held:
        yield pa.concat_batches(held)
