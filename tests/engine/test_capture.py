"""The GPU's way through training gives what the plain way gives: on a real GPU, and on the pretend one."""

import pytest
import torch

from streamrun.rundir import checkpoints
from tests.support import read_csv

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

PARTS = """
import torch

def peeks(x):
    return x * float(x.sum() > -1e9)

def peeks_in_training(x):
    return peeks(x) if torch.is_grad_enabled() else x

def spoils(x):
    return x / (x[:, :1] < 5)
"""

TEXT = [
    "pipeline.letters={type: tokens, inputs: amount, unit: characters}",
    "pipeline.embedded={type: embedding, inputs: letters, size: 4}",
    "pipeline.pooled={type: pool, inputs: embedded, mode: mean}",
    "pipeline.both={type: concat, inputs: [features, pooled]}",
    "pipeline.logits.inputs=both",
]
TWO_SETS = [
    "data.other={train: table.csv}",
    "training.batch_size={table: 12, other: 4}",
    "pipeline.y={type: numbers, inputs: amount, only: other}",
    "pipeline.e={type: mlp, inputs: features, size: y}",
    "pipeline.l={type: mse, inputs: [e, y], loss_weight: learned}",
]
RECIPES = {
    "plain": [],
    "schedule": ["training.schedule=cosine", "training.warmup=5", "training.clip_norm=0.1"],
    "dropout and batch norm": ["pipeline.logits={dropout: 0.3, norm: batch}", "training.optimizer.type=sgd"],
    "sgd": ["training.optimizer={type: sgd, momentum: 0.9}", "training.schedule=linear"],
    "accumulation": ["training.accumulate=2", "pipeline.loss.loss_weight={start: 0, end: 1, steps: 9}"],
    "sequences": TEXT,
    "two data sets": TWO_SETS,
}


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=needs_gpu)])
def gpu(request, project):
    """Overrides that train on a GPU."""
    project.write("parts.py", PARTS)
    if request.param == "pretend":
        request.getfixturevalue("pretend_gpu")
    return ["training.device=cuda", "training.epochs=5", "training.log_every=3"]


@pytest.fixture
def replayed_graphs(gpu, monkeypatch):
    graphs, replay = set(), torch.cuda.CUDAGraph.replay

    def note_and_replay(graph):
        graphs.add(graph)
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", note_and_replay)
    return graphs


def assert_same_training(first, second):
    weights = [checkpoints.read(run / "checkpoints/last.safetensors")[0] for run in (first, second)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=1e-4)
    for log, column in ("steps.csv", "loss"), ("metrics.csv", "loss"), ("metrics.csv", "accuracy"):
        ours, theirs = ([float(row[column]) for row in read_csv(run / log)] for run in (first, second))
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_replayed_step_trains_as_the_eager_one(project, gpu, replayed_graphs, recipe):
    config, overrides = project.classifier(), [*gpu, *RECIPES[recipe]]
    replayed, eager = project.train(config, *overrides), project.train(config, *overrides, "training.capture=false")
    assert len(replayed_graphs) == (1 if recipe == "two data sets" else 2), (replayed / "run.log").read_text()
    assert_same_training(replayed, eager)


def test_the_gpus_way_equals_the_cpus(project, gpu):
    replayed = project.train(config := project.classifier(), *gpu)
    assert_same_training(replayed, project.train(config, *gpu[1:]))


@pytest.mark.parametrize(
    ("part", "said"), [("peeks", "'extra' calls float()"), ("peeks_in_training", "The step is not replayed")]
)
def test_what_cannot_be_captured_still_trains_and_the_log_says_why(project, gpu, part, said):
    config = project.classifier()
    run = project.train(
        config, *gpu, f"pipeline.extra={{type: parts.{part}, inputs: features}}", "pipeline.logits.inputs=extra"
    )
    assert said in (run / "run.log").read_text()
    assert_same_training(run, project.train(config, *gpu))


def test_a_nan_between_two_reads_is_traced_to_its_step_and_row(project, gpu):
    config = project.classifier()
    lines = (project.path / "table.csv").read_text().splitlines()
    lines[1 + 70] = "1000,1,red,yes,1"
    project.write("table.csv", "\n".join(lines))
    overrides = [
        "pipeline.extra={type: parts.spoils, inputs: features}",
        "pipeline.logits.inputs=extra",
        "training.shuffle=false",
    ]
    overrides += ["data.table.validation=null", "data.table.test=null"]
    message = project.run("train", config, *gpu, *overrides, status=1).stderr
    assert "Step 5" in message and "'extra' gave NaN or infinity on row 70 of 'table'" in message
