import gzip
import json
import random
import struct

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrun.errors import Mistake
from streamrun.formats.readers import tfrecord
from streamrun.formats.readers.tfrecord import TFRecord, frames
from tests.records import checksum, example, field, framed, records

ROWS = [{"id": [n], "box": [0.5 * n] * 4, "words": [b"ab", b"c"][: 1 + n % 2]} for n in range(40)]


def read(folder, content, **options):
    (path := folder / "a.tfrecord").write_bytes(content)
    return pa.Table.from_batches(TFRecord(**options).read(path, []))


def refused(folder, content, **options):
    with pytest.raises(Mistake) as caught:
        read(folder, content, **options)
    return str(caught.value)


def schema(folder, columns, **keys):
    (path := folder / "schema.json").write_text(json.dumps({"columns": columns, **keys}))
    return path


NO_SCHEMA = "data.records.schema=null"
SCHEMA = "data.records.schema={folder}/datasetSchema"
TWICE = ["training.repeat=2"]
DROP = ["training.drop_last=true"]
SHUFFLE = ["training.shuffle=true"]

# An entry of MindSpore's golden.json: its batch size, or None where it lists rows, and the overrides that give it.
MINDSPORE = {
    "batch_01_result": (2, [NO_SCHEMA, *DROP]),
    "batch_02_result": (5, [NO_SCHEMA, *DROP]),
    **{f"batch_0{n}_result": (size, [NO_SCHEMA]) for n, size in enumerate([3, 7, 1, 12, 4, 6, 13], 3)},
    "batch_11_result": (1, [SCHEMA + "1Row.json", "data.records.extra_records=drop"]),
    "batch_12_result": (1, [NO_SCHEMA]),
    "repeat_result": (None, TWICE),
    "test_2ops_batch_repeat": (5, [*TWICE, *DROP]),
    "test_2ops_repeat_batch": (5, [*TWICE, *DROP, "training.remainder=last_pass"]),
    "tfrecord_files_basic": (None, []),
    "tfrecord_no_schema": (None, [NO_SCHEMA]),
    "tfrecord_pad_bytes10": (None, [SCHEMA + "PadBytes10.json"]),
    **{f"shuffle_0{n}_result": (None, [NO_SCHEMA, *SHUFFLE]) for n in (1, 2, 3, 5)},
    "shuffle_04_result": (None, [NO_SCHEMA, *SHUFFLE, "data.records.train.rows=0:2"]),
    **dict.fromkeys(["test_2ops_batch_shuffle", "test_2ops_shuffle_batch"], (2, SHUFFLE)),
    **dict.fromkeys(["test_2ops_repeat_shuffle", "test_2ops_shuffle_repeat"], (None, [*TWICE, *SHUFFLE])),
}


@pytest.fixture
def mindspore(shared):
    return shared / "data/tfrecord-mindspore"


@pytest.mark.parametrize("entry", MINDSPORE)
def test_the_example_gives_mindspores_golden_values(project, shared, mindspore, entry):
    expected = json.loads((mindspore / "golden.json").read_text())[f"{entry}.npz"]
    size, overrides = MINDSPORE[entry]
    overrides = [text.format(folder=mindspore / "testTFTestAllTypes") for text in overrides]
    config = shared / "examples/tfrecord.yaml"
    project.run("golden", config, f"training.batch_size={size or 5}", *overrides, "--file", "g.npz", "--update")
    with np.load("g.npz") as file:
        header = json.loads(file["header"].item())
        found = {s: [file[f"{n}/{s}/values"].tolist() for n in range(header["batches"])] for s in header["streams"]}

    def rows(columns, batched):
        cells = ([row for part in columns[s] for row in part] if batched else columns[s] for s in sorted(columns))
        return list(zip(*cells, strict=True))

    assert found.keys() == expected.keys()
    if "shuffle" in entry:
        assert sorted(rows(found, True)) == sorted(rows(expected, size))
    else:
        assert found == expected if size else rows(found, True) == rows(expected, False)


def test_the_one_other_entry_has_no_batch(project, shared, mindspore):
    entries = json.loads((mindspore / "golden.json").read_text())
    assert {name: values for name, values in entries.items() if name[:-4] not in MINDSPORE} == {
        "batch_10_result.npz": {}
    }
    config = shared / "examples/tfrecord.yaml"
    assert "no batch" in project.refused(
        "golden", config, "training.batch_size=99", *DROP, "--file", "g.npz", "--update"
    )


def test_the_example_validates_and_exports(project, shared):
    assert "int[2, 2, 2]" in project.run("validate", shared / "examples/tfrecord.yaml").stdout
    rows = project.streams(shared / "examples/tfrecord.yaml", "col_sint64,col_2d")
    assert rows[0] == {"row": 0, "col_sint64": [-(2**63)], "col_2d": [[-(2**63), 1], [2, 3]]}
    assert len(rows) == 12


def test_mindspores_other_files(project, mindspore):
    folder = mindspore / "tf_file_dataset"
    config = project.write("c.yaml", f"data: {{d: {{format: tfrecord, train: '{folder}/*.data'}}}}")
    rows = project.streams(config, "scalars", f"data.d.schema={folder}/datasetSchema.json")
    assert [row["scalars"] for row in rows] == [[n] for n in range(1, 51)]
    content = (mindspore / "test_tf_file_3_images/train-0000-of-0001.data").read_bytes()
    images = read(project.path, content)["image"].to_pylist()
    assert [image[:2] for image in images] == [b"\xff\xd8"] * 3
    by_schema = read(project.path, content, schema=mindspore / "test_tf_file_3_images/datasetSchema.json")
    assert [*map(bytes, by_schema["image"].to_pylist())] == images


row_features = st.fixed_dictionaries(
    {"id": st.just([1])},
    optional={
        "ints": st.none() | st.lists(st.integers(-(2**63), 2**63 - 1), max_size=30),
        "floats": st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=3),
        "blobs": st.lists(st.binary(max_size=200), min_size=1, max_size=3),
    },
)


@given(st.lists(row_features, min_size=1, max_size=5), st.booleans(), st.sampled_from([1, 30]), st.randoms())
def test_any_examples_read_back(tmp_path, rows, packed, copies, order):
    rows = [dict(order.sample(sorted(row.items()), len(row))) for row in rows] * copies
    forms = {"id": "int64[1]", "ints": "int64[-1]", "floats": "float32[-1]", "blobs": "bytes[-1]"}
    found = read(tmp_path, records(rows, packed), features=forms).to_pylist()
    assert found == [dict.fromkeys(forms) | row for row in rows]


@pytest.mark.parametrize("kept", [0, 2**20])
def test_types_are_inferred_from_every_record(tmp_path, monkeypatch, kept):
    monkeypatch.setattr(frames, "BLOCK_BYTES", 50)
    monkeypatch.setattr(tfrecord, "KEPT_BYTES", kept)
    last = {"id": [1, 2], "name": ["é!".encode()], "blob": [b"\xff\0"]}
    table = read(tmp_path, gzip.compress(records([*ROWS, last])))
    assert table["box"].type == pa.list_(pa.float32(), 4)
    assert table.to_pylist()[-2:] == [
        {"blob": None, "box": [19.5] * 4, "id": [39], "name": None, "words": ["ab", "c"]},
        {"blob": b"\xff\0", "box": None, "id": [1, 2], "name": "é!", "words": None},
    ]


def test_shapes_and_padded_bytes(tmp_path):
    columns = [
        {"name": "a", "type": "int8", "rank": 2, "shape": [2, -1]},
        {"name": "b", "type": "uint8", "rank": 1},
        {"name": "c", "type": "string", "rank": 0},
    ]
    rows = [{"a": [1, 2, 3, 4], "b": [b"x", b"", b"yz"], "c": [b"hi"], "left_out": [1]}, {"a": [5, 6], "b": [b"q"]}]
    assert read(tmp_path, records(rows), schema=schema(tmp_path, columns)).to_pylist() == [
        {"a": [[1, 2], [3, 4]], "b": list(b"x   yz"), "c": "hi"},
        {"a": [[5], [6]], "b": list(b"q"), "c": None},
    ]


@pytest.mark.parametrize(
    ("first", "second", "form", "message"),
    [
        ([1], [40_000], "int16", "holds 40000, which does not fit int16"),
        ([1], [-1], "uint64", "holds -1"),
        ([1, 2], [1, 2, 3, 4], "int64[2]", "has 4 values"),
        ([1, 2], [1, 2, 3], "int64[-1, 2]", "has 3 values"),
        ([b"a"], [b"\xff"], "string", "does not fit string"),
        ([b"a"], [b"abc"], "uint8[-1, 2]", "has 3 values"),
        (None, [1.5], "int64", "holds float32"),
        ([1], [1.5], "int64", "another type"),
    ],
)
def test_nothing_is_narrowed_or_cut(tmp_path, first, second, form, message):
    error = refused(tmp_path, records([{"x": first}, {"x": second}, {"x": first}]), features={"x": form})
    assert message in error
    assert f"a.tfrecord (record 1, offset {len(records([{'x': first}]))})" in error


def test_a_stale_row_count_drops_nothing_unasked(tmp_path):
    path = schema(tmp_path, {"id": {"type": "int64", "rank": 0}}, numRows=3)
    assert "numRows" in refused(tmp_path, records(ROWS), schema=path)
    assert len(read(tmp_path, records(ROWS), schema=path, extra_records="keep")) == 40
    assert read(tmp_path, records(ROWS), schema=path, extra_records="drop")["id"].to_pylist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"id": {"type": "int46"}}, "Did you mean 'int64'"),
        ({"id": {"type": "int64", "shap": [1]}}, "Did you mean 'shape'"),
        ({"id": {"type": "int64", "shape": [-1, -1]}}, "one may be -1"),
        ({"id": {"type": "int64", "rank": 2}}, "needs a shape"),
        ({"id": {"type": "int64", "shape": [10**9, 10**9]}}, "too large"),
        ({"boxes": {"type": "float32"}}, "Did you mean 'box'"),
        ([1], "needs 'columns'"),
    ],
)
def test_a_bad_schema_is_explained(tmp_path, columns, message):
    assert message in refused(tmp_path, records(ROWS), schema=schema(tmp_path, columns))


def test_every_flipped_byte_and_every_cut_is_found(tmp_path):
    content, size = records([ROWS[0]] * 3), len(records(ROWS[:1]))
    for at in range(len(content)):
        place = f"(record {at // size}, offset {at // size * size})"
        assert place in refused(tmp_path, content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :])
        assert at % size == 0 or place in refused(tmp_path, content[:at])


def test_a_huge_length_allocates_nothing(tmp_path):
    for claimed, message in [(2**60, "it claims"), (2**31, "ends within")]:
        length = struct.pack("<Q", claimed)
        assert message in refused(tmp_path, length + checksum(length) + b"x" * 100)


def test_a_sequence_example_is_not_half_read(tmp_path):
    assert "SequenceExample" in refused(tmp_path, framed(example(ROWS[0]) + field(2, b"")))


@pytest.mark.parametrize("copies", [1, 30])
def test_mangled_messages_with_right_checksums(tmp_path, copies):
    draw, errors = random.Random(copies), 0
    for _ in range(300):
        content = bytearray(example(ROWS[1] | {"id": [-1, 300]}, packed=draw.random() < 0.5))
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(len(content))
            content[at : at + draw.randint(0, 2)] = draw.choice([b"", draw.randbytes(1), b"\xff" * 9, b"\x0a\x00"])
        try:
            read(tmp_path, records(ROWS[:1]) + framed(bytes(content)) * copies).validate(full=True)
        except Mistake as mistake:
            errors += 1
            assert "a.tfrecord (record " in str(mistake)
    assert errors > 200


def test_it_trains_from_gzipped_shards(project):
    for shard in range(2):
        rows = [{"x": [float(n % 2), 1.0], "label": [n % 2], "name": [b"row %d" % n]} for n in range(20)]
        project.write(f"part-0000{shard}-of-00002.tfrecord.gz", gzip.compress(records(rows)))
    config = project.write(
        "c.yaml",
        """
        seed: 1
        data: {d: {train: part-*.tfrecord.gz, test: 25%, features: {label: int64}}}
        pipeline:
          target: {type: labels, inputs: label}
          logits: {type: mlp, inputs: x, size: target}
          loss: {type: cross_entropy, inputs: [logits, target]}
          accuracy: {type: accuracy, inputs: [logits, target]}
        training: {epochs: 20, optimizer: {type: adam, lr: 0.1}}
        """,
    )
    assert project.scores(project.train(config))["accuracy"] == 1
    project.write("part-00001-of-00002.tfrecord.gz", gzip.compress(records(rows))[:-20])
    assert "part-00001-of-00002.tfrecord.gz" in project.refused("validate", config)


@pytest.mark.parametrize("kind", ["tfrecord", "jsonl"])
def test_a_shard_may_lack_a_feature(project, kind):
    shards = [{"id": [1], "box": [0.5, 2.0]}], [{"id": [2]}, {"id": [3]}], [{"id": [4], "late": [7]}]
    for number, rows in enumerate(shards):
        project.write(f"{number}.{kind}", records(rows) if kind == "tfrecord" else "\n".join(map(json.dumps, rows)))
    config = project.write("c.yaml", f"data: {{d: {{train: '?.{kind}'}}}}")
    found = project.streams(config, "box,late", "--split", "train")
    assert [(row["box"], row["late"]) for row in found] == [([0.5, 2], None), (None, None), (None, None), (None, [7])]
