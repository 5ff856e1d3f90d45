"""A run of format 1, which every later release must open. It was stopped one step into its second epoch.

Remake it only while format 1 is unreleased: python -m tests.jobs.test_stored_run
"""

import json
import shutil
import signal
from contextlib import chdir, suppress
from pathlib import Path

import pytest

from streamrun.errors import Interrupted
from streamrun.jobs import train
from streamrun.jobs.listener import Listener
from tests.processes import record
from tests.support import ROOT, read_csv

STORED = Path(__file__).with_name("format1")
SMALL = ["pipeline.logits.hidden=[4]", "training.epochs=3", "training.batch_size=128", "training.optimizer.lr=0.05"]
SMALL += ["pipeline.logits.dropout=0", "training.log_every=3", "training.device=cpu", "training.threads=1"]


@pytest.fixture
def run(project):
    return shutil.copytree(STORED / "run", project.path / "run")


def test_it_scores_and_exports(project, run):
    recorded, scores = read_csv(run / "metrics.csv")[-1], project.scores(run, "validation")
    assert scores == pytest.approx({key: float(recorded[key]) for key in ("rows", "loss", "accuracy")}, rel=1e-5)
    project.run("export-streams", run, "--split", "validation")
    rows = read_csv(run / "exports/predictions.validation.csv")
    assert sum(row["digit"] == row["prediction"] for row in rows) / len(rows) == pytest.approx(scores["accuracy"])


def test_it_goes_on_as_it_would_have_when_it_was_made(project, run):
    assert "Going on after step 11." in project.run("train", "--resume", run).stderr
    for split, scores in json.loads((STORED / "unbroken.json").read_text()).items():
        assert record(run)["scores"][split] == pytest.approx(scores, rel=1e-3)


def test_it_lends_its_weights(project, run):
    loads = ["pipeline.logits.load=run", "pipeline.logits.lr=1e-12", "training.epochs=1"]
    new = project.train(run / "config.yaml", *loads)
    assert project.scores(new) == pytest.approx(project.scores(run))


def test_it_names_no_place_on_any_machine():
    texts = [file.read_text() for pattern in ("*.json", "*.yaml", "*.log") for file in STORED.rglob(pattern)]
    assert len(texts) == 5 and not any(f"{before}/" in text for text in texts for before in " \"'")


class Stopper(Listener):
    def passed(self, split, epoch, step, scores):
        signal.raise_signal(signal.SIGTERM)


def remake():
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    config = ROOT / "configs" / "digits.yaml"
    with chdir(STORED):
        Path("unbroken.json").write_text(json.dumps(train.train(config, SMALL, Path("run")).scores) + "\n")
        shutil.rmtree("run")
        with suppress(Interrupted):
            train.train(config, SMALL, Path("run"), Stopper())


if __name__ == "__main__":
    remake()
