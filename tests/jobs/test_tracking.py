import json

import numpy as np
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from streamrun.rundir import checkpoints
from tests.support import read_csv

MINE = """
import json, random
import numpy, torch
from streamrun import Tracker

class Meddler(Tracker):
    wants_tensors = True

    def __init__(self, *, fails_at: int = 0):
        self.fails_at, self.heard = fails_at, {}

    def start(self, run):
        self.file = run.directory / "heard.json"

    def scalars(self, step, values):
        random.random(), numpy.random.rand(), torch.rand(3)
        if step == self.fails_at:
            raise ConnectionError("the server is down")

    def tensors(self, step, values):
        self.heard[step] = {name: array.tolist() for name, array in values.items()}
        for array in values.values():
            array[...] = 0

    def close(self, status):
        self.file.write_text(json.dumps({"status": status, **self.heard}))
"""


def weights(run):
    return checkpoints.read(run / "checkpoints/last.safetensors")[0]


def test_tensorboard_gets_what_the_logs_hold(project):
    run = project.train(project.classifier(), "training.trackers=tensorboard", "training.trackers.histograms=true")
    events = EventAccumulator(str(run / "tensorboard"), {"histograms": 0}).Reload()
    for split in ("train", "validation", "test"):
        logged = [
            (int(row["step"]), float(row["loss"])) for row in read_csv(run / "metrics.csv") if row["split"] == split
        ]
        assert np.allclose([(event.step, event.value) for event in events.Scalars(f"{split}/loss")], logged)
    for name, weight in weights(run).items():
        assert events.Histograms(f"weights/{name}")[-1].histogram_value.max == pytest.approx(weight.max().item())
        assert len(events.Histograms(f"gradients/{name}")) == 2
    saved = yaml.safe_load((run / "config.yaml").read_text())
    assert saved["training"]["trackers"] == [{"type": "tensorboard", "histograms": True}]


def test_a_tracker_changes_no_bits(project):
    project.write("mine.py", MINE)
    noisy = project.classifier(), "pipeline.logits.dropout=0.5", "training.log_every=1"
    plain, tracked = project.train(*noisy), project.train(*noisy, "training.trackers=[mine.Meddler, tensorboard]")
    assert all(weight.equal(weights(tracked)[name]) for name, weight in weights(plain).items())
    assert (tracked / "mine.py").exists() and not (plain / "tensorboard").exists()


def test_gradients_are_those_that_the_step_applied(project):
    project.write("mine.py", MINE)
    changes = "training.trackers=mine.Meddler", "training.batch_size=60", "training.optimizer={type: sgd, lr: 1}"
    heard = json.loads((project.train(project.classifier(), *changes) / "heard.json").read_text())
    assert heard["status"] == "finished"
    name = next(key for key in heard["1"] if key.startswith("weights/"))
    change = torch.tensor(heard["1"][name]) - torch.tensor(heard["2"][name])
    assert change.abs().max() > 1e-3
    torch.testing.assert_close(torch.tensor(heard["2"][name.replace("weights", "gradients", 1)]), change)


def test_a_failing_tracker_does_not_end_the_run(project):
    project.write("mine.py", MINE)
    result = project.run("train", project.classifier(), "training.trackers={type: mine.Meddler, fails_at: 4}")
    assert result.stderr.count("the server is down") == 1 and "Finished" in result.stdout
    assert next(project.path.glob("runs/*/*/run.log")).read_text().count("the server is down") == 1


def test_a_trained_run_is_scored_without_its_tracker(project):
    project.write("mine.py", MINE)
    run = project.train(project.classifier(), "training.trackers=mine.Meddler")
    (run / "mine.py").unlink()
    assert project.scores(run)["rows"] == 20


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'?"),
        ("{type: tensorboard, histogram: true}", "Did you mean 'histograms'?"),
        ("{type: tensorboard, histograms: 7}", "true or false"),
        ("[[tensorboard]]", "should be a tracker's name"),
        ("torch.nn.Linear", "not a subclass"),
    ],
)
def test_mistakes_come_before_the_run(project, written, message):
    assert message in project.refused("validate", project.classifier(), f"training.trackers={written}")
