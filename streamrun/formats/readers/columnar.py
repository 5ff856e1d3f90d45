"""Readers of Parquet and Arrow files. Their many types are brought down to the few that components know."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from streamrun.errors import mistake_at
from streamrun.files.paths import open_bytes
from streamrun.formats.arrow import is_sequence, leaves, whole
from streamrun.formats.readers.headers import flattened
from streamrun.formats.readers.text_blocks import refuse_other_formats

__all__ = ["Arrow", "Parquet"]

_BATCH_BYTES = 2**24
_BATCH_ROWS = 2**17


class Parquet:
    """Apache Parquet. The fields of a struct are columns named `outer.inner`, and an image struct is its bytes."""

    extensions = (".parquet", ".pq")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        import pyarrow.parquet

        with _opened(file, "Parquet") as stream:
            content = pyarrow.parquet.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            groups = [content.metadata.row_group(index) for index in range(content.num_row_groups)]
            # A dictionary makes values look smaller than they become, so a column counts as 8 bytes at least.
            sizes = [group.total_byte_size / max(1, group.num_rows) + 8 * group.num_columns for group in groups]
            rows = _rows_in_batch(max(sizes, default=1))
            # One reader for all groups would hold on to each that it has passed.
            batches = (batch for index in range(len(groups)) for batch in content.iter_batches(rows, [index]))
            yield from _simplified(batches)


class Arrow:
    """An Arrow IPC file or stream, which Feather and Hugging Face's `.arrow` files are. Types are as in `parquet`."""

    extensions = (".arrow", ".arrows", ".feather", ".ipc")

    def read(self, file: Path, wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with _opened(file, "Arrow") as stream:
            is_file = stream.read(6) == b"ARROW1"
            stream.seek(0)
            content = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
            batches = map(content.get_batch, range(content.num_record_batches)) if is_file else content
            yield from _simplified(part for batch in batches for part in _checked_parts(batch))


@contextmanager
def _opened(file: Path, kind: str) -> Iterator[pa.NativeFile]:
    refuse_other_formats(file, kind)
    opener = pa.memory_map if kind == "Arrow" else pa.OSFile
    with open_bytes(file) if file.suffix.lower() == ".gz" else opener(str(file)) as stream:
        try:
            yield stream
        except (pa.ArrowException, OSError, UnicodeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise mistake_at(file, None, f"cannot be read as {kind}: {cause}") from None


def _rows_in_batch(row_bytes: float) -> int:
    return max(1, min(_BATCH_ROWS, int(_BATCH_BYTES / max(1, row_bytes))))


def _checked_parts(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    batch.validate(full=True)  # the format has no checksum, and a bad offset would crash what reads it
    rows = _rows_in_batch(batch.nbytes / max(1, len(batch)))
    return (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _simplified(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    image_fields: dict[int, str] = {}  # by column, the field of Hugging Face's image struct that the first batch fills
    for batch in batches:
        columns = []
        for index, cells in enumerate(batch.columns):
            if pa.types.is_struct(cells.type) and {field.name for field in cells.type} == {"bytes", "path"}:
                parts = dict(zip((field.name for field in cells.type), cells.flatten(), strict=True))
                has_bytes = parts["bytes"].null_count <= parts["path"].null_count
                cells = parts[image_fields.setdefault(index, "bytes" if has_bytes else "path")]
            columns.append(cells)
        table = flattened(pa.table(columns, batch.schema.names))
        yield from pa.table([_plain(column) for column in table.columns], table.column_names).to_batches()


def _plain(column: pa.ChunkedArray) -> pa.Array:
    cells = whole(column)
    if isinstance(cells.type, pa.FixedShapeTensorType):
        values = leaves(cells.storage)
        for size in reversed(cells.type.shape):
            values = pa.FixedSizeListArray.from_arrays(values, size)
        cells = values
    return cells.cast(_plain_type(cells.type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain_type(kind.storage_type)
    if pa.types.is_dictionary(kind):
        return _plain_type(kind.value_type)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_plain_type(kind.value_type), kind.list_size)
    if is_sequence(kind):
        return pa.large_list(_plain_type(kind.value_type))
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string()
    if kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary()
    return pa.float32() if kind == pa.float16() else kind
