"""Features that must also work together."""

import numpy as np
import pytest

import streamrun
from tests.processes import record, weights
from tests.support import CLASSIFIER

PICTURES = """\
seed: 1
data: {pictures: {train: pictures.npz, test: 25%}}
pipeline:
  pixels: {type: image, inputs: image}
  maps: {type: convnet, inputs: pixels, channels: [4]}
  flat: {type: flatten, inputs: maps}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: flat, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  grid: {type: image_grid, inputs: [pixels, kind]}
  scores: {type: export, inputs: [kind, logits]}
training: {epochs: 2, batch_size: 4, device: cpu}
"""


@pytest.fixture
def pictures(project):
    images = np.random.default_rng(0).integers(0, 256, (16, 6, 6, 3), np.uint8)
    np.savez(project.path / "pictures.npz", image=images, kind=np.arange(16) % 2)
    return project.write("pictures.yaml", PICTURES)


@pytest.mark.parametrize("optimizer", ["{type: sgd, lr: 0.1, momentum: 0.9}", "adagrad", "rmsprop", "adam"])
def test_a_convnet_resumes_exactly_with_any_optimizer(project, pictures, optimizer):
    unbroken = project.train(pictures, f"training.optimizer={optimizer}")
    resumed = project.train(pictures, f"training.optimizer={optimizer}", "training.epochs=1")
    project.run("train", "--resume", resumed, "training.epochs=2")
    for name, weight in weights(unbroken, "best").items():
        assert weight.equal(weights(resumed, "best")[name])


def test_python_gets_the_table_of_a_run_that_also_draws_a_grid(project, pictures):
    assert streamrun.load(project.train(pictures)).streams().column_names == ["row", "kind", "logits"]


def test_a_run_that_loads_is_not_tested_on_the_lenders_training_rows(project):
    project.classifier()
    config = project.write("config.yaml", CLASSIFIER.replace("seed: 1\n", ""))
    lender = project.train(config)
    load = f"pipeline.logits.load={lender}"
    project.run("sweep", config, load, "training.epochs=1,2", "--jobs", "1", "--run-dir", "sweep")
    for run in (project.train(config, load), project.path / "sweep/001"):
        assert record(run)["data"] == record(lender)["data"]
        assert "too good" not in (run / "run.log").read_text()
    other = project.train(config, load, f"seed={record(lender)['config']['seed'] + 1}")
    assert "The validation and test scores may be too good" in (other / "run.log").read_text()


def test_a_sweep_does_not_rank_scores_on_other_targets(project):
    project.classifier()
    assert "--rank" in project.refused("sweep", "config.yaml", "pipeline.target.inputs=kind,colour")
