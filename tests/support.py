"""What tests share: a folder to write a small experiment into, and the commands run in this process."""

import csv
import json
import os
import textwrap
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from streamrun.cli.main import cli

ROOT = Path(__file__).parent.parent
SHARED = Path(os.environ.get("STREAMRUN_SHARED", ROOT.parent / "shared")).absolute()

CLASSIFIER = """\
seed: 1
data:
  table:
    train: table.csv
    validation: 20%
    test: 20%
pipeline:
  features: {type: tabular, inputs: {numeric: [a, b], categorical: [colour]}}
  target: {type: labels, inputs: kind}
  logits: {type: mlp, inputs: features, hidden: [8], size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  accuracy: {type: accuracy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  predictions: {type: export, inputs: [kind, prediction, logits]}
training:
  epochs: 2
  batch_size: 16
  device: cpu
  optimizer: {type: adam, lr: 1e-2}
"""


def table_text(rows=100, seed=0):
    """A learnable table: a, b, colour, the class `kind` and the number `amount`."""
    random = np.random.default_rng(seed)
    lines = ["a,b,colour,kind,amount"]
    for a, b in random.normal(size=(rows, 2)):
        colour = random.choice(["red", "green", "blue"])
        lines.append(f"{a:.4f},{b:.4f},{colour},{'yes' if a + b > 0 else 'no'},{1000 + 200 * a - 50 * b:.2f}")
    return "\n".join(lines) + "\n"


def read_csv(path, **options):
    with open(path, newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream, **options))


class Project:
    def __init__(self, path):
        self.path = path
        self.runs = 0

    def write(self, name, content):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def classifier(self, rows=100):
        self.write("table.csv", table_text(rows))
        return self.write("config.yaml", CLASSIFIER)

    def run(self, *arguments, status=0, stdin=None):
        result = CliRunner().invoke(cli, [str(argument) for argument in arguments], stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def refused(self, *arguments):
        """The message of a command that must end as a user's mistake."""
        return self.run(*arguments, status=2).stderr

    def train(self, config, *overrides):
        """The new run's directory."""
        self.runs += 1
        run = self.path / f"run{self.runs}"
        self.run("train", config, *overrides, "--run-dir", run)
        return run

    def scores(self, run, split="test", *overrides):
        return json.loads(self.run("test" if split == "test" else "validate", run, *overrides, "--json").stdout)

    def streams(self, source, names, *arguments):
        """Exported rows as dicts, with numbers and lists as Python values."""
        output = self.path / "streams.jsonl"
        self.run("export-streams", source, "--streams", names, *arguments, "--output", output)
        return [json.loads(line) for line in output.read_bytes().splitlines()]
