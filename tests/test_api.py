import logging
import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import yaml
from click.testing import CliRunner

import streamrun
from streamrun.cli.main import cli
from tests.support import CLASSIFIER, ROOT


@pytest.fixture
def run(project):
    return streamrun.train(project.classifier())


def test_importing_needs_no_torch():
    code = "import sys, streamrun; streamrun.Mistake, hasattr(streamrun, 'cli'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}).returncode == 0
    assert streamrun.Spec("float", (3,)).width == 3 and {"train", "Features"} <= set(dir(streamrun))
    assert not hasattr(streamrun, "Nothing")


def test_a_dict_trains_as_the_command_does_and_prints_nothing(project, capfd, caplog):
    expected = project.scores(project.train(project.classifier(), "training.epochs=3"))
    with caplog.at_level(logging.INFO, "streamrun"):
        run = streamrun.train(yaml.safe_load(CLASSIFIER), {"training.epochs": 3})
    assert {"rows": 20, **run.metrics["test"]} == expected and run.status == "finished"
    assert [row["epoch"] for row in run.history if row["split"] == "validation"] == [1, 2, 3]
    assert run.config["training"]["epochs"] == 3 and streamrun.load().path == run.path
    assert capfd.readouterr() == ("", "") and "epoch 3" in caplog.text


def test_mistakes_are_raised_together(project):
    with pytest.raises(streamrun.Mistake) as raised:
        streamrun.train(str(project.classifier()), ["training.epoch=3", "pipeline.logits.hiden=[3]"])
    assert len(raised.value.problems) == 2


def test_every_form_of_data_gives_what_the_command_does(project, run):
    expected = project.streams(run.path, "prediction,logits", "--data", "table.csv")
    frame = pd.read_csv("table.csv").drop(columns="kind")
    os.rename("table.csv", "new.csv")
    odd = frame.astype({"colour": "category"}).assign(unused=[1, "x"] * 50).set_index(np.arange(100)[::-1])
    forms = ["new.csv", frame, odd, pa.table(frame), frame.to_dict("list"), frame.to_dict("records")]
    loaded = streamrun.load(run)
    for data in [*forms, {name: column.to_numpy() for name, column in frame.items()}]:
        table = loaded.streams(data, ["prediction", "logits"])
        assert table["prediction"].to_pylist() == [row["prediction"] for row in expected]
        assert np.array_equal(np.float32(table["logits"].to_pylist()), np.float32([row["logits"] for row in expected]))


def test_without_arguments_streams_are_the_exporters_on_the_test_split(run):
    table = run.streams()
    assert table.column_names == ["row", "kind", "prediction", "logits"]
    assert table["row"].to_pylist() == pd.read_csv(run.path / "exports/predictions.test.csv")["row"].tolist()
    assert len(run.streams(names="loss", split="train")) == 60


def test_missing_and_unknown_values_are_warned_of(run, caplog):
    table = run.streams({"a": [np.nan], "b": [None], "colour": ["pink"]}, "logits")
    assert np.isfinite(table["logits"].to_pylist()).all()
    assert "'colour'" in caplog.text and "'a'" in caplog.text


def test_arrays_are_images(project):
    run = streamrun.train(ROOT / "configs/digits.yaml", {"training.epochs": 2})
    digits = np.load(ROOT / "streamrun/files/digits.npz")
    table = run.streams({"image": digits["image"]}, "prediction")
    assert (np.int64(table["prediction"].to_pylist()) == digits["digit"]).mean() > 0.85


def test_bad_data_is_named(run):
    for data, message in [
        ({"a": [1], "b": [2]}, "no column 'colour'"),
        ({"a": ["1", "x"], "b": [2, 2], "colour": ["red"] * 2}, r"\(row 1\).*'a' should hold a number"),
        ({"a": [1, 2], "b": [2], "colour": ["red"]}, "same number of rows"),
        ({"a": 1, "b": 2, "colour": "red"}, "should be a list"),
        ({"a": [1, "x"]}, "one type"),
        ({"a": [1], "b": [2], "colour": [True]}, "was text in training"),
        ({"a": []}, "no rows"),
        ({"x": [1]}, "none of the columns"),
        (7, "not int"),
    ]:
        with pytest.raises(streamrun.Mistake, match=message):
            run.streams(data, "prediction")


def test_the_shell_completes_commands_options_and_files():
    def completed(*words):
        asked = {
            "_STREAMRUN_COMPLETE": "bash_complete",
            "COMP_WORDS": " ".join(words),
            "COMP_CWORD": str(len(words) - 1),
        }
        return CliRunner().invoke(cli, env=asked, prog_name="streamrun").stdout.split()

    assert completed("streamrun", "sw") == ["plain,sweep"]
    assert completed("streamrun", "sweep", "--search", "t") == ["plain,tpe"]
    for command in ("train", "validate", "test", "export-streams", "sweep", "report"):
        assert completed("streamrun", command, "con") == ["file,con"], command
