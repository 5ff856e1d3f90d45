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
    options: dict[str, Any] = {"format": format} if format else {}
    path = Path(file)
    if path.is_dir() and not format:
        has_texts = any(path.glob("*.txt")) and not any(inside.is_dir() for inside in path.glob("[!.]*"))
        options["format"], file = ("lines", str(path / "*.txt")) if has_texts else ("image_folder", file)
        target = target or ("file" if has_texts else "label")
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
    is_name = target in names and abs(number or 0) > len(names)  # such as a year
    if number is not None and not is_name and names != [str(index) for index in range(len(names))]:
        if not 0 < abs(number) <= len(names):
            raise Mistake(f"--target counts the {len(names)} columns from 1, or from -1 at the end.")
        if "columns" in rows.source.reading.options and not _has_header(rows):
            names = options["columns"] = [f"column_{index}" for index in range(1, len(names) + 1)]
            rows = _read(file, options, names)
        target = names[number - (number > 0)]
    if target not in names:
        hint = suggest(target, names) if target else f" The columns are: {', '.join(names[:30])}."
        problem = f"no column is named '{target}'." if target else "say which column to predict, with --target."
        raise Mistake(f"{problem}{hint} Where the file has no header, give the column's number.")
    return Found(options, file, rows.size, _sampled(rows), str(target))


def _names_a_format(path: Path) -> bool:
    """A .txt with a target is a table."""
    readers, name = reader_catalog(), path.name.lower().removesuffix(".gz")
    return not name.endswith(".txt") and any(name.endswith(readers.find(kind).extensions) for kind in readers.names())


def _read(file: str, options: dict[str, Any], wanted: list[str]) -> Rows:
    tree, problems = from_python(options | {"train": file}, Origin(COMMAND_LINE, Path.cwd())), Problems()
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
