"""A million rows of 12 columns to a file: `export-streams` beside `Trainer.predict` and pandas."""

import json
import sys
import time

ROWS = 1_000_000
CONFIG = """
seed: 1
data: {rows: {train: train.npz}}
pipeline:
  target: {type: labels, inputs: y}
  logits: {type: mlp, inputs: x, hidden: [128], size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  prediction: {type: decode, inputs: logits}
  out: {type: export, inputs: [prediction, logits]}
training: {epochs: 1, batch_size: 128}
"""

# Timed inside the process, like the peer, so that neither pays for its imports.
TIMED = """
import sys, time
from streamrun.cli.main import cli
from streamrun.cli.shared import load_libraries
load_libraries()
started = time.perf_counter()
cli(sys.argv[1:], standalone_mode=False)
print(time.perf_counter() - started)
"""


def run(bench):
    import numpy as np

    random = np.random.default_rng(0)
    np.savez(bench.folder / "train.npz", x=random.random((2000, 32), np.float32), y=np.arange(2000) % 10)
    np.savez(bench.folder / "new.npz", x=random.random((ROWS, 32), np.float32))
    (bench.folder / "config.yaml").write_text(CONFIG)
    bench.streamrun("train", "config.yaml", "--run-dir", "run")
    peer = bench.python("-m", "tests.benchmarks.exporting", "new.npz", "peer.csv")
    for kind in ("csv", "jsonl", "parquet", "npz"):
        ours = bench.python("-c", TIMED, "export-streams", "run", "--data", "new.npz", "--output", f"out.{kind}")
        work, seconds = f"1 million rows of 12 columns to {kind}", float(ours.stdout.split()[-1])
        if kind == "csv":
            bench.compare(work, seconds, "Trainer.predict and pandas", json.loads(peer.stdout.splitlines()[-1]), 8)
        else:
            bench.report(work, seconds)


def predict_with_lightning(source, output):
    import lightning
    import numpy as np
    import pandas as pd
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))

        def predict_step(self, batch):
            return self.net(batch[0])

    started = time.perf_counter()
    rows = DataLoader(TensorDataset(torch.from_numpy(np.load(source)["x"])), batch_size=128)
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False, devices=1)
    logits = torch.cat(trainer.predict(Model(), rows)).numpy()
    table = pd.DataFrame(logits).add_prefix("logits.")
    table.insert(0, "prediction", logits.argmax(1))
    table.to_csv(output, index_label="row")
    print(time.perf_counter() - started)


if __name__ == "__main__":
    predict_with_lightning(*sys.argv[1:])
