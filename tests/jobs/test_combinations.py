"""Features that must also work together."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

import streamrun
from tests.processes import record, weights
from tests.support import CLASSIFIER, table_text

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
    seed = record(lender)["config"]["seed"]
    message = project.refused("validate", config, load, other := f"seed={seed + 1}")
    assert (
        re.search(r"on \d+ validation and \d+ test rows", message) and (advice := f"data.table.seed={seed}") in message
    )
    assert record(project.train(config, load, other, advice))["data"] == record(lender)["data"]
    assert " validation rows" in project.refused("validate", config, load, "data.table.folds=3")
    project.run("validate", config, load, "data.table.validation=10%", "data.table.test.limit=5")
    assert project.streams(config, "features", load, other)
    project.run("validate", config, other, f"pipeline.logits.load={{run: {lender}, allow_seen_rows: true}}")


def test_a_run_that_loads_is_not_tested_on_the_lenders_training_file(project):
    config, whole = project.classifier(), ["data.table.validation=null", "data.table.test=null"]
    project.write("other.csv", table_text(seed=1))
    load = f"pipeline.logits.load={project.train(config, *whole)}"
    swapped = "data.table.train=other.csv", "data.table.test=table.csv"
    assert "on 30 test rows" in project.refused("validate", config, load, *swapped, "data.table.test.rows=70:100")
    second = project.train(config, load, "data.table.train=other.csv")
    assert "on 100 test rows" in project.refused("validate", config, f"pipeline.logits.load={second}", *swapped)


def test_a_run_goes_on_whatever_became_of_its_lender(project):
    lender = project.train(config := project.classifier())
    run = project.train(config, f"pipeline.logits.load={lender}")
    shutil.rmtree(lender)
    project.run("train", config, "seed=2", "--run-dir", lender)
    project.run("train", "--resume", run, "training.epochs=3")


def test_a_sweep_does_not_rank_scores_on_other_targets(project):
    project.classifier()
    assert "--rank" in project.refused("sweep", "config.yaml", "pipeline.target.inputs=kind,colour")


def test_after_a_sweep_the_latest_run_is_its_best_trial(project):
    project.classifier()
    project.run("sweep", "config.yaml", "training.optimizer.lr=1e-6,1e-1,1e-5", "--jobs", "1")
    assert streamrun.load().path.name == "002"
    assert "/002/" in project.run("export-streams").stdout
    project.run("report", "--details", "0")
    assert all(f"00{trial}<" in (project.path / "report.html").read_text() for trial in "123")


def test_python_takes_a_list_of_image_arrays_and_one_of_paths(project, pictures):
    run, images = streamrun.load(project.train(pictures)), np.load(project.path / "pictures.npz")["image"][:1]
    Image.fromarray(images[0]).save(path := project.path / "one.png")
    expected = run.streams({"image": images}, "logits")
    assert run.streams({"image": list(images)}, "logits") == expected == run.streams({"image": [path]}, "logits")


QUESTIONS = """\
seed: 1
data: {questions: {train: questions.csv}}
pipeline:
  pixels: {type: image, inputs: path}
  flat: {type: flatten, inputs: pixels}
  words: {type: tokens, inputs: text}
  noisy: {type: word_noise, inputs: words, dropout: 0.1}
  embedded: {type: embedding, inputs: noisy, size: 2, vectors: vectors.txt}
  asked: {type: pool, inputs: embedded}
  fused: {type: bilinear, inputs: [flat, asked], mode: compact, size: 16}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: fused, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
training: {epochs: 1, device: cpu}
"""


@pytest.fixture
def questions(project):
    for name in ("red", "blue"):
        Image.new("RGB", (2, 2), name).save(project.path / f"{name}.png")
    project.write("questions.csv", "path,text,kind\nred.png,is it red,yes\nblue.png,is it green,no\n")
    project.write("vectors.txt", "red 1 2\n")
    return project.train(project.write("questions.yaml", QUESTIONS))


def test_a_resume_needs_no_word_vectors_and_refuses_a_changed_image(project, questions):
    (project.path / "vectors.txt").unlink()
    project.run("train", "--resume", questions, "training.epochs=2")
    Image.new("RGB", (2, 2), "green").save(project.path / "red.png")
    assert "pipeline.pixels: the files" in project.refused("train", "--resume", questions, "training.epochs=3")


def test_random_sketches_are_loaded_like_weights(project, questions):
    run = project.train("questions.yaml", "seed=2", f"pipeline.fused.load={questions}")
    assert weights(run, "best")["fused.a.places"].equal(weights(questions, "best")["fused.a.places"])


def test_noise_cannot_be_changed_on_a_trained_run(project, questions):
    assert "no effect" in project.refused(
        "export-streams", questions, "pipeline.noisy.dropout=0.5", "--streams", "asked"
    )
