"""The experiment that the tests of stopping and going on share: 60 training rows, 4 steps an epoch, 16 in all."""

from pathlib import Path

from tests.support import CLASSIFIER

CONFIG = (
    CLASSIFIER.replace("  logits: {type: mlp, inputs: features, hidden: [8], size: target}\n", "")
    .replace(
        "  loss:",
        """\
  hidden: {type: mlp, inputs: features, hidden: [8], size: 6, dropout: 0.2}
  trap: {type: traps.Trap, inputs: hidden}
  logits: {type: mlp, inputs: trap, size: target}
  loss:""",
    )
    .replace("epochs: 2", "epochs: 4\n  log_every: 3\n  schedule: cosine")
)


def write_experiment(project, rows=100):
    project.classifier(rows)
    project.write("traps.py", Path(__file__).with_name("traps.py").read_bytes())
    return project.write("config.yaml", CONFIG)
