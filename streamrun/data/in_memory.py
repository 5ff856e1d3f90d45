"""Rows that Python code hands over, in place of a file."""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from streamrun.data.dataset import Dataset
from streamrun.data.source import Source
from streamrun.data.table import Table
from streamrun.errors import Mistake
from streamrun.formats.arrow import from_numpy
from streamrun.formats.readers.headers import matched

NAME = "the given data"


class InMemorySource(Source):
    """Only the columns that `like` uses are converted. A path in a cell starts from the working directory."""

    def __init__(self, data: Any, like: Dataset, text_columns: Container[str]) -> None:
        reading = like.config.splits["train"].reading
        assert reading
        self.reading, self.wanted = reading, like.wanted
        self.notes = []
        self.files = {}
        self._decimal_marks = {}
        columns = _columns(data)
        named = zip(matched(list(columns), like.wanted), columns.values(), strict=True)
        used = {name: _array(name, values) for name, values in named if name in like.wanted}
        if not used:
            raise Mistake(f"{NAME} has none of the columns that this run reads: {', '.join(like.wanted)}.")
        if len({len(array) for array in used.values()}) > 1:
            counts = ", ".join(f"'{name}' has {len(array):,}" for name, array in used.items())
            raise Mistake(f"columns need the same number of rows: {counts}.")
        for name, array in used.items():
            if pa.types.is_boolean(array.type) and name in text_columns:
                raise Mistake(
                    f"column '{name}' was text in training. Spell it as it was there, as in 'True' or 'true'."
                )
        self._top = pa.table(used)
        self.table = Table(self._top)
        if not len(self.table):
            raise Mistake(f"{NAME} holds no rows.")

    def locate(self, row: int, column: str | None = None) -> tuple[Path, int]:
        return Path.cwd() / NAME, row

    def place(self, row: int, column: str | None = None) -> str:
        return f"{NAME} (row {row})"


def _columns(data: Any) -> dict[str, Any]:
    if isinstance(data, list) and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    if hasattr(data, "items"):  # a dict, or pandas
        named = [(str(name), values) for name, values in data.items()]
    elif hasattr(data, "__arrow_c_stream__"):
        table = pa.table(data)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        raise Mistake(f"data is a file, a dict of columns, a list of dicts or a table, not {type(data).__name__}.")
    columns = dict(named)
    if len(columns) < len(named):
        raise Mistake(f"{NAME} has two columns of one name.")
    return columns


def _array(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, str | bytes) or not hasattr(values, "__len__"):
        raise Mistake(f"column '{name}' should be a list, with a value for each row.")
    try:
        if hasattr(values, "detach"):  # a tensor
            values = values.detach().cpu().numpy()
        if isinstance(values, list):
            values = [str(value) if isinstance(value, Path) else value for value in values]
            if values and all(isinstance(value, np.ndarray) and value.ndim > 1 for value in values):
                values = np.stack(values)
        if isinstance(values, np.ndarray) and values.ndim > 1:
            return from_numpy(values)
        array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
        raise Mistake(f"column '{name}' should hold values of one type: {error}") from None
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    is_text = array.type in (pa.large_string(), pa.string_view(), pa.null())
    return array.cast(pa.string()) if is_text else array
