import numpy as np
import pytest
import torch

from streamrun.components.tensors import Concat
from streamrun.graph import Padded, Spec

X = np.random.default_rng(0).normal(size=(6, 2, 3)).astype(np.float32)


@pytest.fixture
def config(project):
    np.savez("x.npz", x=X)
    return project.write("c.yaml", "data: {d: {train: x.npz}}")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("flatten, inputs: x", X.reshape(6, 6)),
        ("reshape, inputs: x, shape: [3, -1]", X.reshape(6, 3, 2)),
        ("reduce, inputs: x, mode: max, axis: 0", X.max(1)),
        ("reduce, inputs: x, mode: mean, axis: [0, 1], keep: true", X.mean((1, 2), keepdims=True)),
        ("reduce, inputs: x, mode: argmin", X.argmin(2)),
        ("activation, inputs: x, function: softmax", np.exp(X) / np.exp(X).sum(2, keepdims=True)),
        ("activation, inputs: x, function: normalize", X / np.linalg.norm(X, axis=2, keepdims=True)),
        ("constant, inputs: x, value: [1, 2]", np.tile([1, 2], (6, 1))),
        ("concat, inputs: [x, x], axis: 0", np.concatenate([X, X], 1)),
        ("torch.nn.Softplus, inputs: x, beta: 2", np.log1p(np.exp(2 * X)) / 2),
        ("torch.tanh, inputs: x", np.tanh(X)),
    ],
)
def test_a_step_equals_numpy(project, config, entry, expected):
    rows = project.streams(config, "y", f"pipeline.y={{type: {entry}}}")
    np.testing.assert_allclose([row["y"] for row in rows], expected, atol=1e-6)


def test_a_shape_that_does_not_fit_is_refused(project, config):
    assert "6 elements do not make [4, -1]" in project.refused(
        "validate", config, "pipeline.y={type: reshape, inputs: x, shape: [4, -1]}"
    )


def test_a_vector_is_repeated_beside_a_sequence():
    steps, vector = Padded(torch.zeros(2, 3, 1), torch.tensor([3, 1])), torch.tensor([[1.0], [2.0]])
    assert Concat([Spec("float", (None, 1)), Spec("float", (1,))])(steps, vector)[1].tolist() == [[0, 2]] * 3
