"""Reads a file about which nothing is known but its target."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamrun.config.layers import COMMAND_LINE
from streamrun.config.tree import Origin, from_python
from streamrun.data.column import Column
from streamrun.data.dataset import Dataset, Rows
from streamrun.data.dataset_config import declare_dataset
from streamrun.errors import Mistake, Problems, suggest
from streamrun.formats.readers.delimited import StrayQuote
from streamrun.jobs.build import reader_catalog
from streamrun.tools.init.column_types import is_numeric

SAMPLE_ROWS = 200_000


class Found(NamedTuple):
    options: dict[str, Any]  # what the data set needs besides its splits
    files: str
    rows: int
    columns: dict[str, Column]  # of a sample
    target: str


def look_at(file: str, target: str | None, format: str | None) -> Found:
    """`target` is a column's name or its number."""
    options: dict[str, Any] = {"format": format} if format else {}
    path = Path(file)
    if path.is_dir() and not format:
        if _is_folder_of_texts(path):
            options["format"] = "lines"
            file = str(path / "*.txt")
            target = target or "file"
        else:
            options["format"] = "image_folder"
            target = target or "label"
    elif path.is_file() and not format and not _names_a_format(path):
        with path.open("rb") as stream:
            options["format"] = "tsv" if b"\t" in stream.readline(2**16) else "csv"
    number = int(target) if target and re.fullmatch(r"-?\d+", target) else None
    wanted = [target] if target and number is None else []
    try:
        rows = _read(file, options, wanted)
    except Mistake as mistake:
        if not any(isinstance(problem, StrayQuote) for problem in mistake.problems):
            raise
        options["quote"] = "none"
        rows = _read(file, options, wanted)
    names = rows.source.table.column_names
    if number is not None and not _is_a_name(str(target), names):
        if not 0 < abs(number) <= len(names):
            raise Mistake(f"--target counts the {len(names)} columns from 1, or from -1 at the end.")
        if "columns" in rows.source.reading.options and not _has_header(rows):
            names = options["columns"] = [f"column_{index}" for index in range(1, len(names) + 1)]
            rows = _read(file, options, names)
        target = names[number - 1] if number > 0 else names[number]
    if target not in names:
        if target:
            problem = f"no column is named '{target}'.{suggest(target, names)}"
        else:
            problem = f"say which column to predict, with --target. The columns are: {', '.join(names[:30])}."
        raise Mistake(f"{problem} Where the file has no header, give the column's number.")
    return Found(options, file, rows.size, _sampled(rows), str(target))


def _is_folder_of_texts(folder: Path) -> bool:
    return any(folder.glob("*.txt")) and not any(inside.is_dir() for inside in folder.glob("[!.]*"))


def _is_a_name(number: str, names: list[str]) -> bool:
    """Whether a number names a column: it is too large to count one, as a year is, or the names are 0, 1, 2..."""
    if number in names and abs(int(number)) > len(names):
        return True
    return names == [str(index) for index in range(len(names))]


def _names_a_format(path: Path) -> bool:
    """A .txt with a target is a table."""
    readers, name = reader_catalog(), path.name.lower().removesuffix(".gz")
    return not name.endswith(".txt") and any(name.endswith(readers.find(kind).extensions) for kind in readers.names())


def _read(file: str, options: dict[str, Any], wanted: list[str]) -> Rows:
    tree = from_python(options | {"train": file}, Origin(COMMAND_LINE, Path.cwd()))
    problems = Problems()
    config = declare_dataset("file", tree, reader_catalog(), problems)
    problems.raise_any()
    return Dataset(config, dict.fromkeys(wanted, False), seed=0).rows("train")


def _sampled(rows: Rows) -> dict[str, Column]:
    sample = rows.taking(np.linspace(0, rows.size - 1, min(rows.size, SAMPLE_ROWS)).astype(np.int64))
    return {name: Column(name, [sample]) for name in rows.source.table.column_names}


def _has_header(rows: Rows) -> bool:
    """Words above a column of numbers can only be its name."""
    worded = (column for name, column in _sampled(rows).items() if re.search(r"[^\W\d_]{2}", name))
    return any(column.name.lower() not in ("na", "nan", "null", "none") and is_numeric(column) for column in worded)
