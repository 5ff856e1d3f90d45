"""Makes one table of those that several files gave, whose columns may differ in order and in type."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from streamrun.data.cells import is_text
from streamrun.data.table import decoded_type
from streamrun.errors import Mistake, Problem, shown
from streamrun.formats.arrow import is_sequence


def joined(files: Sequence[Path], tables: Sequence[pa.Table], omits_missing: bool) -> pa.Table:
    """In a format that `omits_missing` values, a file lacks a column whenever none of its rows has a value there."""
    first = tables[0].schema
    if all(table.schema.equals(first) for table in tables):
        return pa.concat_tables(tables)
    types = dict(zip(first.names, map(decoded_type, first.types), strict=True))
    for file, table in zip(files, tables, strict=True):
        own_names = set(table.column_names)
        if (odd := own_names ^ types.keys()) and (not omits_missing or own_names.isdisjoint(types)):
            raise Mistake(Problem(f"its columns differ from {shown(files[0])}'s in '{min(odd)}'.", shown(file)))
        for name, own in zip(table.column_names, map(decoded_type, table.schema.types), strict=True):
            if (looser := _looser(types.get(name, own), own)) is None:
                message = f"column '{name}' holds {own} here, and {types[name]} in the files from {shown(files[0])} on."
                raise Mistake(Problem(message, shown(file)))
            types[name] = looser
    # A column that one file has coded is coded in all, which takes no memory for that file.
    coded = {f.name: f.type for t in tables for f in t.schema if f.type != decoded_type(f.type) == types[f.name]}
    cast = []
    for file, table in zip(files, tables, strict=True):
        try:
            held = dict(zip(table.column_names, table.columns, strict=True))
            columns = (_cast(held.get(n, pa.nulls(len(table))), t, coded.get(n, t)) for n, t in types.items())
            cast.append(pa.table(dict(zip(types, columns, strict=True))))
        except pa.ArrowException as error:
            raise Mistake(Problem(f"its types do not go with the other files': {error}", shown(file))) from None
    return pa.concat_tables(cast)


def _cast(cells: pa.Array | pa.ChunkedArray, kind: pa.DataType, stored: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if cells.type == stored:
        return cells
    plain = pa.nulls(len(cells), kind) if cells.type == pa.null() else cells.cast(kind)
    return plain if stored == kind else plain.dictionary_encode().cast(stored)


def _looser(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that holds the values of both."""
    kinds = (one, other)
    if one == other or pa.null() in kinds:
        return other if one == pa.null() else one
    if all(is_sequence(kind) or pa.types.is_fixed_size_list(kind) for kind in kinds):
        if (item := _looser(one.value_type, other.value_type)) is None:
            return None
        same_size = not any(map(is_sequence, kinds)) and one.list_size == other.list_size
        return pa.list_(item, one.list_size) if same_size else pa.large_list(item)
    if any(map(is_text, kinds)) and any(map(pa.types.is_primitive, kinds)):
        return pa.string()  # numbers can be read from text again
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
