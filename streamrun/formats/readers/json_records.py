"""Readers of JSON and JSON Lines.

A column's type depends on all of its rows, so a file is read twice: for the types, then for the values. Arrow's parser
takes the usual file of one object a line. Python's takes the rest, and words the errors.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamrun.errors import Mistake, mistake_at, shown, suggest
from streamrun.formats.readers.headers import flattened, folded
from streamrun.formats.readers.text_blocks import BLOCK, LONGEST_ROW, Encoding, blocks, unix_blocks

__all__ = ["Json", "Jsonl"]

DEEPEST = 50
MOST_KEYS = 10_000
MOST_INNER_KEYS = 1000  # more make a mapping, not a record, and it is kept as JSON text

_NULL_ROW = re.compile(r"\n[ \t]*null")
_SPACE = re.compile(r"[ \t\r\n]*")


class Jsonl:
    """JSON Lines: an object or an array on each line. The keys of an inner object are columns named `outer.inner`.

    columns: Names for the items, where rows are arrays.
    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions: ClassVar[tuple[str, ...]] = (".jsonl", ".ndjson")
    omits_missing = True
    rows_key: str | None = None

    def __init__(self, *, columns: list[str] | None = None, encoding: Encoding = "utf-8") -> None:
        if columns and len(set(columns)) < len(columns):
            raise Mistake("'columns' has a name twice.")
        self.columns, self.encoding = columns, encoding

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        schema = None if self.columns or self.rows_key else self._schema_by_arrow(file)
        tables = (_parsed(block, schema) for block in blocks(file, self.encoding)) if schema else self._tables(file)
        for table in tables:
            if len(table) == 1:
                self._refuse_wrapper(file, table, wanted)
            yield from flattened(table).to_batches()

    def place(self, file: Path, row: int, wanted: Sequence[str]) -> str:
        if self.rows_key:
            return f"{shown(file)} (row {row})"
        line, _ = next(itertools.islice(self._values(file), row, None))
        return f"{shown(file)}:{line}"

    def _refuse_wrapper(self, file: Path, table: pa.Table, wanted: Sequence[str]) -> None:
        """Checks that a single row is no object around the real rows. Only `Json` has such files."""

    def _values(self, file: Path) -> Iterator[tuple[int | None, Any]]:
        return _Scanner(file, self.encoding).values()

    def _schema_by_arrow(self, file: Path) -> pa.Schema | None:
        """The types of the whole file, or None if it is not one that Arrow's parser reads right."""
        schema = pa.schema([])
        try:
            for block in blocks(file, self.encoding):
                if not re.match(r"\s*\{", block) or _is_intricate(block) or _is_sparse(block):
                    return None
                table = _parsed(block, None)
                if any(_has_rounded_ids(column) for column in flattened(table).columns):
                    return None
                own = pa.schema(_without_timestamps(pa.struct(table.schema)))
                schema = pa.unify_schemas([schema, own], promote_options="permissive")
                if len(flattened(schema.empty_table()).columns) > MOST_INNER_KEYS:
                    return None
        except (pa.ArrowInvalid, pa.ArrowTypeError):
            return None
        return schema

    def _tables(self, file: Path) -> Iterator[pa.Table]:
        """The rows by Python's parser."""
        survey = _Survey(file)
        for rows in self._rows(file):
            survey.add(rows)
        if not survey.fields:
            return
        for rows in self._rows(file):
            try:
                yield pa.Table.from_struct_array(pa.array(survey.conformed(rows), survey.type))
            except UnicodeError:
                raise mistake_at(file, None, "holds an escape such as \\ud83d that is half a character.") from None

    def _rows(self, file: Path) -> Iterator[list[dict[str, Any]]]:
        rows = (self._named(value, file, line) for line, value in self._values(file))
        while batch := list(itertools.islice(rows, 4096)):
            yield batch

    def _named(self, value: Any, file: Path, line: int | None) -> dict[str, Any]:
        if isinstance(value, dict):
            if self.columns:
                raise mistake_at(file, line, "'columns' names the items of arrays, and this row is an object.")
            return value
        if not self.columns:
            advice = "Name its items with 'columns' or, if they are the rows, set 'format: json'."
            raise mistake_at(file, line, f"this row is not an object. {advice}")
        items = value if isinstance(value, list) else [value]
        if len(items) != len(self.columns):
            raise mistake_at(file, line, f"this row has {len(items)} items, and 'columns' has {len(self.columns)}.")
        return dict(zip(self.columns, items, strict=True))


class Json(Jsonl):
    """A JSON array of rows, each an object or an array. Objects that simply follow each other are rows too.

    columns: Names for the items, where rows are arrays.
    rows_key: Where the file is one object, the key that holds the rows. Such a file is loaded whole.
    encoding: Such as `cp1252` or `utf-16`.
    """

    extensions = (".json",)

    def __init__(
        self, *, columns: list[str] | None = None, rows_key: str | None = None, encoding: Encoding = "utf-8"
    ) -> None:
        super().__init__(columns=columns, encoding=encoding)
        self.rows_key = rows_key

    def _refuse_wrapper(self, file: Path, table: pa.Table, wanted: Sequence[str]) -> None:
        if not wanted or set(map(folded, wanted)) & set(map(folded, flattened(table).column_names)):
            return
        if all(pa.types.is_struct(kind) for kind in table.schema.types):
            raise mistake_at(file, None, 'is one object, not an array of rows. In pandas, use orient="records".')
        lists = [field.name for field in table.schema if pa.types.is_list(field.type)]
        lists.sort(key=lambda name: not pa.types.is_nested(table[name].type.value_type))
        if lists:
            raise mistake_at(file, None, f"is one object. If '{lists[0]}' holds the rows, set 'rows_key: {lists[0]}'.")

    def _values(self, file: Path) -> Iterator[tuple[int | None, Any]]:
        scanner = _Scanner(file, self.encoding)
        if not self.rows_key:
            yield from scanner.items() if scanner.peek() == "[" else scanner.values()
            return
        for line, document in scanner.values():
            keys = [key for key in document if isinstance(document[key], list)] if isinstance(document, dict) else []
            if self.rows_key not in keys:
                raise mistake_at(file, line, f"has no array under '{self.rows_key}'.{suggest(self.rows_key, keys)}")
            for row in document[self.rows_key]:
                yield None, row


class _Scanner:
    """Walks a file one JSON value at a time, and knows the line."""

    def __init__(self, file: Path, encoding: str) -> None:
        self.file, self.blocks = file, unix_blocks(file, encoding)
        self.text, self.at, self.line = "", 0, 1
        self.decoder = json.JSONDecoder(object_pairs_hook=self._object)

    def values(self) -> Iterator[tuple[int, Any]]:
        while self.peek():
            yield self.line, self._value()

    def items(self) -> Iterator[tuple[int, Any]]:
        """The values of the array that starts here and fills the file."""
        self.at += 1
        while self.peek() != "]":
            yield self.line, self._value()
            if self.peek() not in (",", "]"):
                raise mistake_at(self.file, self.line, "this is not JSON: a ',' or ']' should come here.")
            if self.peek() == ",":
                self.at += 1
        self.at += 1
        if self.peek():
            message = "more follows the array. If each line is a row, set 'format: jsonl'."
            raise mistake_at(self.file, self.line, message)

    def peek(self) -> str:
        """The next character after white space, or nothing at the end."""
        while True:
            self._move(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._extend():
                return self.text[self.at : self.at + 1]

    def _value(self) -> Any:
        while True:
            try:
                value, end = self.decoder.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                if error.pos == len(self.text) and self._extend():  # no token spans lines, so none spans blocks
                    continue
                end = min(error.pos, len(self.text.rstrip()))
                message = f"this is not JSON: {error.msg.removesuffix(' at').removesuffix(' starting')}."
                raise mistake_at(self.file, self.line + self.text.count("\n", self.at, end), message) from None
            except (RecursionError, ValueError):
                raise mistake_at(self.file, self.line, "this is nested too deeply, or has too long a number.") from None
            self._move(end)
            return value

    def _move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _extend(self) -> bool:
        """Reads more of the file, and says whether there was any."""
        rest = self.text[self.at :]
        if len(rest) > LONGEST_ROW:
            raise mistake_at(self.file, self.line, f"this value has more than {LONGEST_ROW:,} characters.")
        # Doubling keeps a long value from being parsed once for each block.
        more = [block for _, block in itertools.islice(self.blocks, 1 + len(rest) // BLOCK)]
        if more:
            self.text, self.at = "".join([rest, *more]), 0
        return bool(more)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result = dict(pairs)
        if len(result) < len(pairs):
            twice = next(key for (key, _), first in itertools.zip_longest(pairs, result) if key != first)
            raise mistake_at(self.file, self.line, f"an object has the key '{twice}' twice.")
        return result


class _Survey:
    """The type that holds all the values seen in one position. Values of several kinds are all read as text."""

    def __init__(self, file: Path, depth: int = 0) -> None:
        if depth > DEEPEST:
            raise mistake_at(file, None, f"is nested more than {DEEPEST} deep.")
        self.file, self.depth = file, depth
        self.kinds: set[type] = set()
        self.fields: dict[str, _Survey] = {}  # a list's items are under ""

    def add(self, values: list[Any]) -> None:
        self.kinds |= set(map(type, values)) - {type(None)}
        if int in self.kinds and any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
            self.kinds.add(str)
        inner: dict[str, list[Any]] = {}
        if self.kinds == {list}:
            inner[""] = [item for value in values for item in value or ()]
        elif self.kinds == {dict}:
            for value in filter(None, values):
                for key, item in value.items():
                    inner.setdefault(key, []).append(item)
        keys = len(self.fields.keys() | inner.keys())
        if self.depth and keys > MOST_INNER_KEYS:
            self.kinds, self.fields, inner = {dict, str}, {}, {}
        elif keys > MOST_KEYS:
            raise mistake_at(self.file, None, f"its rows have more than {MOST_KEYS:,} different keys.")
        for key, items in inner.items():
            self.fields.setdefault(key, _Survey(self.file, self.depth + 1)).add(items)

    @property
    def type(self) -> pa.DataType:
        if self.kinds == {list}:
            return pa.list_(self.fields[""].type)
        if self.kinds == {dict}:
            return pa.struct({key: field.type for key, field in self.fields.items()})
        if not self.kinds:
            return pa.null()
        if self.kinds in ({float}, {int, float}):
            return pa.float64()
        if self.kinds == {int}:
            return pa.int64()
        if self.kinds == {bool}:
            return pa.bool_()
        return pa.string()

    def conformed(self, values: list[Any]) -> list[Any]:
        """The values in the form of `type`. Objects are changed in place."""
        if self.kinds == {list}:
            if not self._is_mixed:
                return values
            return [self.fields[""].conformed(value) if value else value for value in values]
        if self.kinds == {dict}:
            for key, field in self.fields.items():
                if not field._is_mixed:
                    continue
                holders = [value for value in values if value and key in value]
                for holder, item in zip(holders, field.conformed([value[key] for value in holders]), strict=True):
                    holder[key] = item
            return values
        if self.kinds == {int, float}:
            return [value if value is None else float(value) for value in values]
        return [
            value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for value in values
        ]

    @property
    def _is_mixed(self) -> bool:
        return len(self.kinds) > 1 or any(field._is_mixed for field in self.fields.values())


def _parsed(block: str, schema: pa.Schema | None) -> pa.Table:
    import pyarrow.json

    content = block.encode()
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    return pyarrow.json.read_json(pa.py_buffer(content), options, pyarrow.json.ParseOptions(explicit_schema=schema))


def _is_intricate(block: str) -> bool:
    """Whether it may hold what Arrow's parser does not survive: deep nesting, or a row that is not an object."""
    codes = np.frombuffer(block.encode(), np.uint8) | 0x20  # [ and ] become { and }
    brackets = codes[(codes == ord("{")) | (codes == ord("}"))]
    depths = np.where(brackets == ord("{"), 1, -1).cumsum()
    return bool(depths.max() > DEEPEST or _NULL_ROW.search(block))


def _is_sparse(block: str) -> bool:
    """Whether rows keep bringing new keys. Arrow would make a column of each, in quadratic time."""
    return len(set(re.findall(r'"([^"]*)" *:', block[: 2**16] + block[-(2**16) :]))) > MOST_INNER_KEYS // 4


def _has_rounded_ids(column: pa.ChunkedArray) -> bool:
    """Arrow reads a whole number beyond 64 bits as a float."""
    return pa.types.is_floating(column.type) and (pc.max(pc.abs(column)).as_py() or 0) >= 2**63


def _without_timestamps(kind: pa.DataType) -> pa.DataType:
    """Arrow takes text that looks like a date for one, which would change how it is spelt."""
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _without_timestamps(field.type) for field in kind})
    if pa.types.is_list(kind):
        return pa.list_(_without_timestamps(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
