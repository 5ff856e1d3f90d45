"""The example experiments as people write them without streamrun: the same data, model, precision and metrics.

python -m tests.benchmarks.peers lightning|tuned adult|mnist_mlp|mnist_convnet [--epochs N] [--lr X] [--device D]
Prints JSON with the seconds of each epoch's training, and of scoring the test split.
"""

import argparse
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

DATA = Path(os.environ.get("STREAMRUN_SHARED", Path(__file__).parents[3] / "shared")) / "data"


def adult():
    import pandas as pd

    options = {"header": None, "skipinitialspace": True}
    train = pd.read_csv(DATA / "adult/adult.data", **options)
    both = pd.concat([train, pd.read_csv(DATA / "adult/adult.test", skiprows=1, **options)])
    labels = both.pop(14).str.startswith(">").to_numpy(np.int64)
    numeric = [0, 2, 4, 10, 11, 12]
    both[numeric] = (both[numeric] - train[numeric].mean()) / train[numeric].std()
    x, y = torch.tensor(pd.get_dummies(both).to_numpy(np.float32)).contiguous(), torch.tensor(labels)
    return (x[: len(train)], y[: len(train)]), (x[len(train) :], y[len(train) :])


def mnist():
    def read(name, offset):
        return torch.tensor(
            np.frombuffer(gzip.decompress((DATA / "mnist" / name).read_bytes()), np.uint8, offset=offset)
        )

    return [
        (
            read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255,
            read(f"{part}-labels-idx1-ubyte.gz", 8).long(),
        )
        for part in ("train", "t10k")
    ]


def table_mlp(width):
    return nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))


def image_mlp(_):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def convnet(_):
    stages = [nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(800, 10))


WORKLOADS = {
    "adult": (adult, table_mlp, 128),
    "mnist_mlp": (mnist, image_mlp, 64),
    "mnist_convnet": (mnist, convnet, 64),
}


def clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def lightning(net, data, batch_size, options):
    import lightning
    from torch.utils.data import DataLoader, Subset, TensorDataset

    seconds = []

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def scored(self, batch, split):
            logits = self.net(batch[0])
            loss = cross_entropy(logits, batch[1])
            self.log(f"{split}_loss", loss)
            self.log(f"{split}_accuracy", (logits.argmax(1) == batch[1]).float().mean())
            return loss

        def training_step(self, batch):
            return self.scored(batch, "train")

        def validation_step(self, batch):
            self.scored(batch, "validation")

        def test_step(self, batch):
            self.scored(batch, "test")

        def predict_step(self, batch):
            return self.net(batch[0])

        def on_train_epoch_start(self):
            self.started = clock()

        def on_validation_start(self):
            if not self.trainer.sanity_checking:
                seconds.append(clock() - self.started)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), options.lr)

    known, test = (TensorDataset(*part) for part in data)
    train, validation = (Subset(known, rows.tolist()) for rows in split(len(known)))
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            max_epochs=options.epochs,
            accelerator=options.device,
            devices=1,
            enable_progress_bar=False,
            enable_model_summary=False,
            logger=lightning.pytorch.loggers.CSVLogger(folder),
            callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(monitor="validation_loss", save_last=True)],
        )
        trainer.fit(model := Model(), DataLoader(train, batch_size, shuffle=True), DataLoader(validation, batch_size))
        started = clock()
        (scores,) = trainer.test(model, DataLoader(test, batch_size), ckpt_path="best", verbose=False)
        scoring = clock() - started
        predictions = torch.cat(trainer.predict(model, DataLoader(test, batch_size))).argmax(1)
        np.savetxt(Path(folder) / "predictions.csv", predictions.numpy(), "%d")
    return {"epochs": seconds, "scoring": scoring, "accuracy": scores["test_accuracy"]}


def tuned(net, data, batch_size, options, captured=False):
    """Data on the device, fused Adam, and nothing read back within an epoch."""
    (x, y), net = (part.to(options.device) for part in data[0]), net.to(options.device)
    optimizer = torch.optim.Adam(net.parameters(), options.lr, fused=True, capturable=captured)
    train, seconds = split(len(x))[0].to(options.device), []
    total, right = torch.zeros((), device=options.device), torch.zeros((), device=options.device)

    def step(rows):
        logits, labels = net(x.index_select(0, rows)), y.index_select(0, rows)
        loss = cross_entropy(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total.add_(loss.detach(), alpha=len(rows))
        right.add_((logits.argmax(1) == labels).sum())

    run = hand_captured(step, train[:batch_size].clone()) if captured else step
    for _ in range(options.epochs):
        started = clock()
        total.zero_(), right.zero_()
        for rows in train[torch.randperm(len(train), device=options.device)].split(batch_size):
            (run if len(rows) == batch_size else step)(rows)
        seconds.append(clock() - started)
    return {"epochs": seconds, "accuracy": right.item() / len(train)}


def hand_captured(step, slot):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step(slot)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(slot)
    return lambda rows: (slot.copy_(rows), graph.replay())


def split(rows):
    held_out = round(rows / 10)
    return torch.randperm(rows).split([rows - held_out, held_out])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("peer", choices=["lightning", "tuned", "graph"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(1)
    read, make, batch_size = WORKLOADS[options.workload]
    data = read()
    arguments = make(data[0][0].shape[1]), data, batch_size, options
    result = lightning(*arguments) if options.peer == "lightning" else tuned(*arguments, options.peer == "graph")
    sys.stdout.write("\n" + json.dumps(result))


if __name__ == "__main__":
    main()
