import datetime
import decimal

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrun.errors import Mistake
from streamrun.formats.readers.columnar import Arrow, Parquet
from streamrun.formats.readers.json_records import Jsonl
from streamrun.formats.readers.spreadsheet import Xlsx
from streamrun.formats.writers import Dialect, write_stream

DAY = datetime.datetime(2024, 1, 31, 12)


def read(reader, file, wanted=()):
    return pa.Table.from_batches(reader.read(file, wanted))


def write_ipc_stream(table, file):
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    ("reader", "write"),
    [(Parquet(), pyarrow.parquet.write_table), (Arrow(), pyarrow.feather.write_feather), (Arrow(), write_ipc_stream)],
)
def test_every_type_arrives_as_a_plain_one(tmp_path, reader, write):
    columns = {
        "kind": pa.array(["a", None]).dictionary_encode(),
        "words": pa.array([["x"], []], pa.large_list(pa.large_string())),
        "when": [DAY, None],
        "price": [decimal.Decimal("1.50"), None],
        "image": [{"bytes": b"\xff\xd8", "path": None}, {"bytes": b"\x89P", "path": "b.png"}],
        "linked": [{"bytes": None, "path": "a.png"}, None],
        "meta": [{"size": {"w": 1}}, None],
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(8).reshape(2, 2, 2)),
    }
    write(pa.table(columns), tmp_path / "t")
    found = read(reader, tmp_path / "t")
    assert found.schema.types[:2] == [pa.string(), pa.large_list(pa.string())]
    assert found.to_pydict() == {
        "kind": ["a", None],
        "words": [["x"], []],
        "when": [DAY, None],
        "price": [decimal.Decimal("1.50"), None],
        "image": [b"\xff\xd8", b"\x89P"],
        "linked": ["a.png", None],
        "meta.size.w": [1, None],
        "grid": np.arange(8).reshape(2, 2, 2).tolist(),
    }
    (tmp_path / "t").write_bytes((tmp_path / "t").read_bytes()[:-20])
    with pytest.raises(Mistake, match="cannot be read as"):
        read(reader, tmp_path / "t")


@pytest.mark.parametrize("reader", [Parquet(), Arrow(), Xlsx()])
def test_text_is_not_mistaken_for_a_binary_format(project, reader):
    with pytest.raises(Mistake, match=r"t\.csv  cannot be read as"):
        read(reader, project.write("t.csv", "a,b\n1,2\n"))


@pytest.mark.parametrize(("kind", "reader"), [("jsonl", Jsonl()), ("parquet", Parquet())])
@given(st.lists(st.tuples(st.text(), st.floats(-1e18, 1e18), st.lists(st.integers(0, 2**62))), min_size=1))
def test_an_export_reads_back(tmp_path_factory, kind, reader, rows):
    texts, numbers, lists = map(list, zip(*rows, strict=True))
    batch = pa.record_batch({"text": texts, "number": numbers, "list": pa.array(lists, pa.list_(pa.int64()))})
    with (file := tmp_path_factory.getbasetemp() / "export").open("wb") as stream:
        write_stream(stream, kind, [batch], Dialect(), lambda said: None)
    assert read(reader, file).to_pydict() == batch.to_pydict()


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [None, "kind", "x"], [None, "a", 1], [None, None, 2], [None, None, 3]:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert read(Xlsx(), tmp_path / "t.xlsx")["kind"].to_pylist() == ["a", "a", ""]


def test_a_workbook(project):
    book, file = openpyxl.Workbook(), project.path / "t.xlsx"
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    body = [["ID", "Amount", "When"], ["007", 12, DAY], [], [8, 0.1, DAY.date()], [True, "lots", None]]
    for number, row in enumerate([["Sales"], [], *body], 3):
        for column, value in enumerate(row, 2):
            sheet.cell(number, column, value)
    book.save(file)
    assert read(Xlsx(), file, ["id", "amount"]).to_pydict() == {
        "ID": ["007", "8", "true"],
        "Amount": ["12", "0.1", "lots"],
        "When": ["2024-01-31T12:00:00", "2024-01-31", ""],
    }
    assert Xlsx().place(file, 2, ["amount"]) == "t.xlsx[Data]:9"
    with pytest.raises(Mistake, match="Set 'sheet' to one of: Sheet, Data"):
        read(Xlsx(), file)
    with pytest.raises(Mistake, match="Did you mean 'Data'"):
        read(Xlsx(sheet="data"), file)


def test_a_stray_cell_far_out_is_refused_and_an_empty_format_is_not(tmp_path):
    book, file = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in ["a", "b"], [1, 2]:
        book.active.append(row)
    book.active["CV60000"].number_format = "0%"
    book.create_sheet("Notes")["CV60000"] = "x"
    book.save(file)
    assert read(Xlsx(sheet="Sheet"), file).to_pydict() == {"a": ["1"], "b": ["2"]}
    with pytest.raises(Mistake, match=r"\[Notes\].*reach to CV60000"):
        read(Xlsx(), file)
