import os
import pty
import subprocess
import sys

import pytest

import streamrun
from tests.support import ROOT

COMMAND = [sys.executable, "-m", "streamrun"]


def test_help_answers_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True
    )
    assert "export-streams" in result.stdout and "click" in result.stderr
    assert not {"torch", "pyarrow", "pydantic"} & {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_version(project):
    assert streamrun.__version__ in project.run("--version").stdout


def test_validate_prints_the_graph_and_makes_no_run(project):
    lines = [line.split() for line in project.run("validate", project.classifier()).stdout.splitlines()]
    assert ["logits", "mlp", "float[2]", "60", "/", "20", "/", "20"] in [line[:8] for line in lines]
    assert not (project.path / "runs").exists()


def test_off_a_terminal_progress_is_plain_lines_and_the_summary_says_why_and_where(project):
    result = project.run("train", project.classifier(), "--run-dir", "here")
    assert "\x1b" not in result.output and "epoch 2, step 8  validation  loss" in result.stderr
    assert "reached the limit of 2 epochs" in result.stdout and "Run directory: here" in result.stdout


def test_on_a_terminal_there_is_a_bar(project):
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [*COMMAND, "train", project.classifier(), "training.log_every=1"], stderr=terminal, env=environment
    )
    os.close(terminal)
    shown = b""
    with pytest.raises(OSError):  # how a terminal says that its other end is closed
        while chunk := os.read(reader, 4096):
            shown += chunk
        raise OSError
    assert process.wait() == 0 and b"8/8" in shown and b"left  loss" in shown


def test_components_describes_one(project):
    assert "number >= 0 and <= 1" in project.run("components", "mlp").stdout
    assert "Did you mean 'mlp'?" in project.refused("components", "mpl")


def test_the_built_in_digits_train(project):
    assert project.scores(project.train(ROOT / "configs/digits.yaml"))["accuracy"] >= 0.95
