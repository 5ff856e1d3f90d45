import json

import numpy as np
import pytest


@pytest.fixture
def padded(project):
    """Runs `pad` on a column, and on the same values as a stream."""

    def write(cells, parameters, on_stream=False):
        project.write("rows.jsonl", "".join(json.dumps({"x": cell}) + "\n" for cell in cells))
        pipeline = {"padded": {"type": "pad", "inputs": "copy" if on_stream else "x", **parameters}}
        pipeline |= {"copy": {"type": "torch.nn.Identity", "inputs": "x"}} if on_stream else {}
        config = {"data": {"d": {"train": "rows.jsonl"}}, "pipeline": pipeline}
        project.write("c.yaml", json.dumps(config | {"training": {"batch_size": 2, "shuffle": False}}))
        return "golden", "c.yaml", "--streams", "padded", "--file", "g.npz", "--update"

    return write


@pytest.mark.parametrize("on_stream", [False, True])
@pytest.mark.parametrize(
    ("cells", "parameters", "batches"),
    [
        ([[0], [0, 1], [5, 6, 7], []], {"value": -1}, [[[0, -1], [0, 1]], [[5, 6, 7], [-1, -1, -1]]]),
        ([[1.5], [2.5, 3]], {"shape": 3, "value": 0.5}, [[[1.5, 0.5, 0.5], [2.5, 3, 0.5]]]),
        ([[1, 2, 3], [4]], {"shape": [2], "cut": True}, [[[1, 2], [4, 0]]]),
    ],
)
def test_rows_are_filled_up(project, padded, cells, parameters, batches, on_stream):
    project.run(*padded(cells, parameters, on_stream))
    with np.load("g.npz") as file:
        assert [file[f"{number}/padded/values"].tolist() for number in range(len(batches))] == batches


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({"shape": [1, 2], "value": -2, "cut": True}, [[[100, -2]], [[1, 2]]]),
        ({"shape": ["longest", 3], "value": 9}, [[[100, 9, 9], [200, 9, 9]], [[1, 2, 3], [9, 9, 9]]]),
    ],
)
def test_each_axis_has_its_size(project, padded, parameters, expected):
    project.run(*padded([[[100], [200]], [[1, 2, 3]]], parameters))
    with np.load("g.npz") as file:
        assert file["0/padded/values"].tolist() == expected


@pytest.mark.parametrize(
    ("cells", "parameters", "message"),
    [
        ([[1]] * 7 + [[1, 2, 3]], {"shape": 2}, "rows.jsonl:8  column 'x' holds a list of 3 items"),
        ([[[1], [2]], [[1, 2, 3]]], {"shape": ["longest", 2]}, "rows.jsonl:2  column 'x' holds a list of 3 items"),
        ([[1], [2, None]], {}, "rows.jsonl:2  column 'x' holds a missing"),
        ([[1], [1, 2]], {"shape": [2, 2]}, "has 2 axes"),
        ([[1], [1, 2]], {"value": 0.5}, "cannot hold"),
        ([[1], [1, 2]], {"cut": True}, "no effect"),
        ([["a"], ["b", "c"]], {}, "'tokens' makes ids"),
    ],
)
def test_nothing_is_cut_or_changed_unasked(project, padded, cells, parameters, message):
    assert message in project.refused(*padded(cells, parameters))


def test_a_stream_is_not_cut_unasked(project, padded):
    result = project.run(*padded([[1]] * 7 + [[1, 2, 3]], {"shape": 2}, on_stream=True), status=1)
    assert "a row has 3 items" in result.stderr
