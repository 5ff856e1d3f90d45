import gzip
import io
import random
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from streamrun.errors import Mistake
from streamrun.formats.readers import arrays
from streamrun.formats.readers.arrays import Idx, Npy, Npz

CUBE = np.arange(-12, 48).reshape(5, 3, 4)


def idx(values, code):
    return bytes([0, 0, code, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def saved(save, *values, **named):
    save(stream := io.BytesIO(), *values, **named)
    return stream.getvalue()


def read(reader, folder, content, name="rows"):
    (folder / name).write_bytes(content)
    return pa.Table.from_batches(reader.read(folder / name, []), None)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(arrays, "BLOCK_BYTES", 100)


@pytest.mark.parametrize(("code", "dtype"), [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")])
def test_idx_of_each_type(tmp_path, code, dtype):
    table = read(Idx(), tmp_path, gzip.compress(idx(CUBE.astype(dtype), code)), "rows.gz")
    assert table["values"].to_pylist() == CUBE.astype(dtype).tolist()


@pytest.mark.parametrize(
    "values",
    [CUBE, np.asfortranarray(CUBE), CUBE.astype(">f2"), CUBE > 0, np.array(["a", "éb"]), np.array([b"a\0b", b""])],
)
def test_npy_and_npz_give_what_numpy_saved(tmp_path, values):
    assert read(Npy(), tmp_path, saved(np.save, values))["values"].to_pylist() == values.tolist()
    assert read(Npz(), tmp_path, saved(np.savez_compressed, x=values))["x"].to_pylist() == values.tolist()


def test_the_fields_of_a_record_array_are_columns(tmp_path):
    values = np.array([(1, [0.5, 2]), (3, [4, 5])], [("id", ">i4"), ("point", "f4", 2)])
    assert read(Npy(), tmp_path, saved(np.save, values)).to_pydict() == {"id": [1, 3], "point": [[0.5, 2], [4, 5]]}


def test_arrays_of_other_lengths_have_to_be_chosen(project):
    np.savez("mnist.npz", x_train=CUBE, x_test=CUBE[:2])
    config = project.write("c.yaml", "data: {d: {train: mnist.npz}}")
    assert "'x_train' has 5, 'x_test' has 2. Choose some with 'arrays'" in project.refused("validate", config)
    assert [row["x"] for row in project.streams(config, "x", "data.d.arrays={x: x_test}")] == CUBE[:2].tolist()
    assert "Did you mean 'x_test'" in project.refused("validate", config, "data.d.arrays=[xtest]")


def test_an_exported_npz_reads_back(project):
    project.write("rows.jsonl", '{"a": [1, 2], "b": "x"}\n{"a": [], "b": null}\n{"a": [null, 4, 5], "b": "z"}\n')
    config = project.write("c.yaml", "data: {d: {train: rows.jsonl}}")
    project.run("export-streams", config, "--output", "out.npz")
    assert project.streams(config, "a,b", "data.d.train=out.npz") == project.streams(config, "a,b")


@pytest.mark.parametrize(
    ("reader", "content", "message"),
    [
        (Npy(), saved(np.save, np.array([{}])), "pickled"),
        (Npy(), saved(np.save, np.array([1j])), "complex128"),
        (Npy(), saved(np.save, np.float32(1)), "needs rows"),
        (Npz(), saved(np.savez, **{"x": CUBE, "x.lengths": np.array([2, 2])}), "do not add up"),
        (Idx(), idx(CUBE.astype("u1"), 8)[:-13], "ends in row 3"),
        (Idx(), idx(CUBE.astype("u1"), 8) + b"\0", "goes on past"),
        (Idx(), b"\0\0\x0e\x03" + b"\xff" * 40, "ends in row 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_explained(tmp_path, reader, content, message):
    with pytest.raises(Mistake, match=message):
        read(reader, tmp_path, content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.idx", idx(CUBE[:2, :2].astype(">i2"), 11)),
        ("a.npy", saved(np.save, CUBE[:1].astype("u1"))),
        ("a.npz", saved(np.savez_compressed, x=CUBE)),
    ],
    ids=["idx", "npy", "npz"],
)
def test_mangled_bytes_give_an_error_with_a_place(tmp_path, name, content):
    reader, draw, errors = {"idx": Idx, "npy": Npy, "npz": Npz}[name[2:]](), random.Random(0), 0
    read(reader, tmp_path, content, name)
    tracemalloc.start()
    try:
        for _ in range(300):
            mangled, at = bytearray(content), draw.randrange(len(content))
            mangled[at : at + draw.randint(0, 2)] = draw.choice([b"", draw.randbytes(1), b"\xff\xff", b"9999999"])
            (tmp_path / name).write_bytes(mangled)
            try:
                list(reader.read(tmp_path / name, []))
            except Mistake as mistake:
                errors += 1
                assert name in mistake.problems[0].place
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
    assert errors > 150


@pytest.mark.parametrize("values", [np.array([[1], [1e300]]), np.array([[1], [2**63]], np.uint64)])
def test_a_number_is_not_wrapped_on_its_way_into_a_tensor(project, values):
    np.savez("t.npz", x=values)
    config = project.write("c.yaml", "data: {d: {train: t.npz}}\npipeline: {y: {type: concat, inputs: [x, x]}}")
    assert "(row 1)  column 'x' holds" in project.refused("validate", config)
