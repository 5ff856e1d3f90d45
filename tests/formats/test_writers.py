import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrun.formats.arrow import from_numpy, whole
from streamrun.formats.writers import Dialect, write_stream

texts = st.text(st.sampled_from('a,;\t"\r\n =\\é😀\x01.'), max_size=6)
floats = st.floats(width=32, allow_nan=False, allow_infinity=False)


def written(kind, columns, said=None, **dialect):
    stream, batch = io.BytesIO(), pa.record_batch(columns)
    write_stream(stream, kind, [batch[:1], batch[1:]], Dialect(**dialect), (said if said is not None else []).append)
    return stream.getvalue()


def cells(content, separator=","):
    return list(csv.reader(io.StringIO(content.decode(), newline=""), delimiter=separator))


@given(st.lists(st.tuples(texts, floats, st.lists(texts, max_size=3)), min_size=1), st.sampled_from(",;\t.|"))
def test_python_reads_back_the_same_cells_and_bits(rows, separator):
    text, number, sequence = map(list, zip(*rows, strict=True))
    columns = {"t,": text, "n": pa.array(number, pa.float32()), "s": pa.array(sequence, pa.list_(pa.string()))}
    header, *found = cells(written("csv", columns, separator=separator, guard_formulas=False), separator)
    assert header == list(columns)
    assert [(t, np.float32(n).tobytes(), json.loads(s)) for t, n, s in found] == [
        (t, np.float32(n).tobytes(), s) for t, n, s in rows
    ]
    lines = [json.loads(line) for line in written("jsonl", columns).splitlines()]
    assert [(line["t,"], np.float32(line["n"]), line["s"]) for line in lines] == rows


def test_formulas_stay_text_and_are_counted():
    said = []
    text = ["=1+1", "@cmd", "+a", "-1+2", " =x", "-3", "-", "-1.5e3", "a=b"]
    found = cells(written("csv", {"=head": text}, said))
    assert [row[0] for row in found] == ["'=head", *(f"'{cell}" for cell in text[:5]), *text[5:]]
    assert said[0].startswith("6 cells")
    assert [row[0] for row in cells(written("csv", {"a": text}, guard_formulas=False))[1:]] == text


def test_a_header_never_repeats_a_name():
    assert cells(written("csv", {"v.0": [1], "v": from_numpy(np.zeros((1, 2)))}))[0] == ["v.0", "v.0#2", "v.1"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npz"])
def test_a_row_that_a_stream_does_not_cover_is_empty(kind):
    vectors = pa.array([[1, 2], None, [3, 4]], pa.list_(pa.int64(), 2))
    content = written(kind, {"v": vectors, "s": [["a"], None, ["bc", "d"]]})
    if kind == "csv":
        assert cells(content)[1:] == [["1", "2", '["a"]'], ["", "", ""], ["3", "4", '["bc", "d"]']]
    elif kind == "npz":
        arrays = {name: array.tolist() for name, array in np.load(io.BytesIO(content)).items()}
        assert arrays["v.missing"] == [[False, False], [True, True], [False, False]]
        assert (arrays["v"][2], arrays["s"], arrays["s.lengths"]) == ([3, 4], ["a", "bc", "d"], [1, 0, 2])
    else:
        rows = (
            pyarrow.parquet.read_table(io.BytesIO(content)).to_pylist()
            if kind == "parquet"
            else [*map(json.loads, content.splitlines())]
        )
        assert rows[1:] == [{"v": None, "s": None}, {"v": [3, 4], "s": ["bc", "d"]}]


def test_rows_of_a_slice_of_images_are_picked_rightly():
    images = np.arange(120).reshape(20, 2, 3)
    assert whole(from_numpy(images).slice(5)).take([0, 7]).to_pylist() == images[[5, 12]].tolist()
