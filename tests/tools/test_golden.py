import json
import shutil

import numpy as np
import pytest
from PIL import Image

from streamrun.testing import check_golden
from tests.records import records
from tests.support import CLASSIFIER, ROOT, table_text

FILE = ["--file", "g.npz"]
PLAIN = "data: {d: {train: rows.tfrecord, features: {id: int16, name: string, blob: bytes, xs: 'float32[-1]'}}}\n"
PLAIN += "training: {batch_size: 2, shuffle: false}"
ROWS = [
    {"id": [-5], "name": ["é".encode()], "blob": [b"\xff\0"], "xs": [1.5, 2.5]},
    {"id": [6], "blob": [b""], "xs": [float("nan")]},
    {"id": [7], "name": [b"c"], "blob": [b"z"], "xs": [3.0]},
]


def plain(project, rows=ROWS):
    project.write("rows.tfrecord", records(rows))
    return project.write("c.yaml", PLAIN)


def arrays():
    with np.load("g.npz", allow_pickle=False) as file:
        return dict(file)


def test_columns_keep_their_type_and_the_file_is_repeatable(project):
    project.run("golden", plain(project), *FILE, "--update")
    found, content = arrays(), (project.path / "g.npz").read_bytes()
    assert (found["0/id/values"].dtype, found["0/xs/values"].dtype) == (np.int16, np.float32)
    assert (found["0/name/values"].tolist(), found["0/name/missing"].tolist()) == (["é", ""], [False, True])
    assert found["0/xs/lengths"].tolist() == [2, 1]
    assert "matches: 2 batches of 4 streams" in project.run("golden", "c.yaml", *FILE).stdout
    project.run("golden", "c.yaml", *FILE, "--update")
    assert (project.path / "g.npz").read_bytes() == content


def test_a_file_of_format_1_still_compares(project):
    shutil.copy(ROOT / "tests/golden/format_1.npz", "g.npz")
    project.run("golden", plain(project), *FILE)
    project.run("golden", plain(project, ROWS[::-1]), *FILE, status=1)


@pytest.mark.parametrize("digest", [False, True])
@pytest.mark.parametrize(
    ("row", "change", "message"),
    [
        (2, {"id": [8]}, "stream 'id', batch 1, row 0: expected 7, found 8."),
        (1, {"name": [b"x"]}, "stream 'name', batch 0, row 1: expected a missing value, found 'x'."),
        (1, {"name": [b""]}, "stream 'name', batch 0, row 1: expected a missing value, found ''."),
        (0, {"blob": [b"\xff"]}, r"stream 'blob', batch 0, row 0: expected b'\xff\x00', found b'\xff'."),
        (1, {"xs": [0.0]}, "stream 'xs', batch 0, row 1: at [0], expected nan, found 0.0."),
        (1, {"xs": [float("nan"), 0.0]}, "stream 'xs', batch 0, row 1: expected the length 1, found 2."),
    ],
)
def test_a_difference_is_named(project, row, change, message, digest):
    project.run("golden", plain(project), *FILE, "--update", *["--digest"] * digest)
    project.run("golden", "c.yaml", *FILE)
    plain(project, [own | change if index == row else own for index, own in enumerate(ROWS)])
    (line,) = project.run("golden", "c.yaml", *FILE, status=1).stdout.splitlines()
    assert (f"{message.partition(', row')[0]}: expected the digest" if digest else message) in line


@pytest.mark.parametrize("digest", [[], ["--digest"]])
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.d.features.id=int32", "int32[2]"),
        ("data.d.features.id=int16[1]", "int16[2, 1]"),
        ("training.drop_last=true", "expected 2 batches, found 1"),
        ("training.repeat=2", "expected 2 batches, found 4"),
        ("pipeline.more={type: pad, inputs: id, disable: true}", None),
        ("pipeline.more={type: labels, inputs: id}", "stream 'more' is not in the file"),
    ],
)
def test_dtype_shape_and_counts_are_covered(project, override, message, digest):
    project.run("golden", plain(project), *FILE, "--update", *digest)
    assert (message or "matches") in project.run("golden", "c.yaml", override, *FILE, status=int(bool(message))).stdout


def test_an_update_keeps_the_options_so_digests_never_become_values(project):
    project.run("golden", plain(project), *FILE, "--update", "--digest", "--streams", "id,name", "--batches", 1)
    assert "changed: stream 'id'" in project.run("golden", plain(project, ROWS[::-1]), *FILE, "--update").stdout
    assert arrays().keys() == {"header", "0/id/digest", "0/name/digest"}
    assert "recorded with batches: 1" in project.refused("golden", "c.yaml", *FILE, "--batches", 2)
    assert "--atol has no effect" in project.refused("golden", "c.yaml", *FILE, "--atol", 1)


def test_tolerances_apply_to_floats_alone(project):
    project.run("golden", plain(project), *FILE, "--update")
    plain(project, [*ROWS[:2], ROWS[2] | {"xs": [3.02]}])
    for option, limit, status in [("--atol", 0.03, 0), ("--atol", 0.01, 1), ("--rtol", 0.01, 0), ("--rtol", 0.005, 1)]:
        project.run("golden", "c.yaml", *FILE, option, limit, status=status)
    project.run("golden", plain(project, [*ROWS[:2], ROWS[2] | {"id": [8]}]), *FILE, "--atol", 5, status=1)


def test_images_are_compared_by_their_mean_error_and_plotted(project):
    np.savez("rows.npz", image=(images := np.zeros((3, 4, 5), np.uint8)))
    project.write("c.yaml", "data: {d: {train: rows.npz}}\ntraining: {shuffle: false}")
    project.run("golden", "c.yaml", *FILE, "--update")
    images[2, 0] = 51  # a quarter of its pixels, by a fifth of the range
    np.savez("rows.npz", image=images)
    project.run("golden", "c.yaml", *FILE, "--image-mse", 0.011, "--image-mae", 0.051)
    assert "found 0.05." in project.run("golden", "c.yaml", *FILE, "--image-mae", 0.049, status=1).stdout
    result = project.run("golden", "c.yaml", *FILE, "--image-mse", 0.009, "--plot", "p.png", status=1)
    assert "batch 0, row 2: expected a mean squared error of at most 0.009, found 0.01." in result.stdout
    assert Image.open("p.png").width > 2 * Image.open("p.png").height


def test_only_a_golden_file_is_read_or_replaced(project):
    assert "--update" in project.run("golden", plain(project), *FILE, status=1).stderr
    np.savez("g.npz", header=np.array([{}]))
    content = (project.path / "g.npz").read_bytes()
    for update in ([], ["--update"]):
        assert "not a golden file" in project.refused("golden", "c.yaml", *FILE, *update)
    assert (project.path / "g.npz").read_bytes() == content
    np.savez("g.npz", header=json.dumps({"streamrun_golden": 2}))
    assert "it has format 2" in project.refused("golden", "c.yaml", *FILE)


def test_random_components_repeat_without_a_seed_whichever_streams_run(project):
    project.write(
        "c.yaml",
        """
        data: {d: {train: {files: 'builtin:digits', rows: '0:8'}}}
        pipeline:
          pixels: {type: image, inputs: image}
          first: {type: torch.nn.Dropout, inputs: pixels}
          moved: {type: augment, inputs: pixels, shift: 2}
        training: {batch_size: 4}
        """,
    )
    project.run("golden", "c.yaml", *FILE, "--update")
    assert not np.array_equal(arrays()["0/moved/values"], arrays()["0/pixels/values"])
    project.run("golden", "c.yaml", "training.threads=2", *FILE, "--streams", "moved")
    project.run("golden", "c.yaml", "seed=1", *FILE, status=1)
    project.run("golden", "c.yaml", *FILE, "--update", "--evaluation")
    assert np.array_equal(arrays()["0/moved/values"], arrays()["0/pixels/values"])


def test_batches_are_those_that_training_sees(project):
    project.write("table.csv", "n,text\n" + "".join(f"{n},{'w ' * (1 + n * 7 % 9)}\n" for n in range(40)))
    project.write(
        "spy.py",
        """
        def spy(x, ids):
            if x.requires_grad:
                print(x.flatten().tolist())
            return x.mean()
        """,
    )
    project.write(
        "c.yaml",
        """
        seed: 3
        data: {d: {train: table.csv}}
        pipeline:
          number: {type: numbers, inputs: n, standardize: false}
          ids: {type: tokens, inputs: text}
          weight: {type: constant, inputs: number, value: 0, learned: true}
          same: {type: combine, inputs: [number, weight]}
          loss: {type: spy.spy, inputs: [same, ids]}
        training: {batch_size: 8, epochs: 1, similar_lengths: true}
        """,
    )
    lines = project.run("train", "c.yaml", "--run-dir", "run").stdout.splitlines()
    trained = [[str(round(n)) for n in json.loads(line)] for line in lines if line.startswith("[")]
    project.run("golden", "c.yaml", *FILE, "--update", "--streams", "n")
    assert [arrays()[f"{number}/n/values"].tolist() for number in range(5)] == trained[-5:]  # a check runs first


def test_a_run_is_pinned_with_its_weights(project):
    run = project.train(project.classifier())
    project.run("golden", run, *FILE, "--update", "--split", "test")
    exported = [row["logits"] for row in project.streams(run, "logits")]
    assert np.allclose(np.concatenate([arrays()[f"{n}/logits/values"] for n in range(2)]), exported, atol=1e-6)
    project.run("golden", run, *FILE)
    assert "stream 'loss', batch 0: expected the total" in project.run("golden", "config.yaml", *FILE, status=1).stdout


def test_a_routed_stream_names_the_source_row(project):
    project.write("a.csv", "x\n1\n2\n")
    project.write("b.csv", "x,y\n3,30\n4,40\n")
    project.write(
        "c.yaml",
        """
        data: {a: {train: a.csv}, b: {train: b.csv}}
        pipeline: {amount: {type: numbers, inputs: y, only: b, standardize: false}}
        training: {batch_size: {a: 2, b: 2}, shuffle: false}
        """,
    )
    project.run("golden", "c.yaml", *FILE, "--update")
    assert arrays()["0/x/values"].tolist() == ["1", "2", "3", "4"]
    project.write("b.csv", "x,y\n3,30\n4,41\n")
    assert project.run("golden", "c.yaml", *FILE, status=1).stdout.count("The row is from b.csv:3.") == 2


def test_the_function_cannot_pass_by_recording(project, monkeypatch):
    project.write("table.csv", table_text(20))
    project.write("c.yaml", CLASSIFIER)
    monkeypatch.delenv("STREAMRUN_UPDATE_GOLDEN", raising=False)
    with pytest.raises(AssertionError, match="no golden file"):
        check_golden("c.yaml", "g.npz")
    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="recorded anew"):
        patch.setenv("STREAMRUN_UPDATE_GOLDEN", "1")
        check_golden("c.yaml", "g.npz", streams=["features", "loss"], rtol=1e-5)
    check_golden("c.yaml", "g.npz")
    with pytest.raises(AssertionError, match="stream 'features', batch 0, row 0"):
        check_golden("c.yaml", "g.npz", {"pipeline.features.standardize": False})
