"""Makes one table of those that several files gave, whose columns may differ in order and in type."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from streamrun.data.cells import is_text
from streamrun.data.table import decoded_type
from streamrun.errors import mistake_at, shown
from streamrun.formats.arrow import is_sequence


def joined(files: Sequence[Path], tables: Sequence[pa.Table], omits_missing: bool) -> pa.Table:
    """In a format that `omits_missing` values, a file lacks a column whenever none of its rows has a value there."""
    if all(table.schema.equals(tables[0].schema) for table in tables):
        return pa.concat_tables(tables)
    types = _common_types(files, tables, omits_missing)
    # A column that one file has coded is coded in all, which takes no memory for that file.
    stored_types = dict(types)
    for table in tables:
        for field in table.schema:
            if pa.types.is_dictionary(field.type) and field.type.value_type == types[field.name]:
                stored_types[field.name] = field.type
    cast = []
    for file, table in zip(files, tables, strict=True):
        held = dict(zip(table.column_names, table.columns, strict=True))
        absent = pa.nulls(len(table))
        try:
            columns = {name: _cast(held.get(name, absent), types[name], stored_types[name]) for name in types}
            cast.append(pa.table(columns))
        except pa.ArrowException as error:
            raise mistake_at(file, None, f"its types do not go with the other files': {error}") from None
    return pa.concat_tables(cast)


def _common_types(files: Sequence[Path], tables: Sequence[pa.Table], omits_missing: bool) -> dict[str, pa.DataType]:
    """For each column, the type that holds its values in every file."""
    first_file = shown(files[0])
    types = {field.name: decoded_type(field.type) for field in tables[0].schema}
    for file, table in zip(files, tables, strict=True):
        names = set(table.column_names)
        differing = names ^ types.keys()
        if differing and (not omits_missing or names.isdisjoint(types)):
            raise mistake_at(file, None, f"its columns differ from {first_file}'s in '{min(differing)}'.")
        for field in table.schema:
            name, own = field.name, decoded_type(field.type)
            looser = _looser(types.get(name, own), own)
            if looser is None:
                message = f"column '{name}' holds {own} here, and {types[name]} in the files from {first_file} on."
                raise mistake_at(file, None, message)
            types[name] = looser
    return types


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
        item = _looser(one.value_type, other.value_type)
        if item is None:
            return None
        same_size = not any(map(is_sequence, kinds)) and one.list_size == other.list_size
        return pa.list_(item, one.list_size) if same_size else pa.large_list(item)
    if any(map(is_text, kinds)) and any(map(pa.types.is_primitive, kinds)):
        return pa.string()  # numbers can be read from text again
    try:
        return pa.unify_schemas([pa.schema({"": kind}) for kind in kinds], promote_options="permissive").types[0]
    except pa.ArrowException:
        return None
