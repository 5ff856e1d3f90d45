"""The example experiments beside Lightning and a tuned loop: steady state, scoring, and the whole command."""

import json
import os
import statistics
from collections import defaultdict

from tests.support import SHARED, read_csv

# epochs, then the target ratios to Lightning: steady state on a CPU and on a GPU, the whole command on a CPU
WORKLOADS = {"adult": (5, 4, 20, 3), "mnist_mlp": (5, 4, 20, 3), "mnist_convnet": (3, 2, 15, 2)}

OWN_MODULE = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self, in_features: int, size: int):
        super().__init__(nn.Linear(in_features, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, size))
"""
ROUNDS = 3  # the contenders take turns, since a shared machine's speed drifts


def steady(seconds):
    """The first epoch warms up."""
    return statistics.median(seconds[1:])


def run(bench):
    import torch

    for name in WORKLOADS:
        compare(bench, name, "cpu")
    own_module(bench, "cpu")
    if not torch.cuda.is_available():
        bench.not_run("training, cuda", "no GPU")
        return
    for name in WORKLOADS:
        compare(bench, name, "cuda")
    own_module(bench, "cuda")


def own_module(bench, device):
    """The adult example's `mlp`, beside the same layers as a user's `nn.Sequential`."""
    (bench.folder / "own.py").write_text(OWN_MODULE)
    built_in, own = SHARED / "examples/adult.yaml", bench.folder / "own.yaml"
    config = built_in.read_text().replace("../data", str(SHARED / "data"))
    own.write_text(config.replace("type: mlp", "type: own.Net").replace("hidden: [128, 128], ", ""))
    epochs = defaultdict(list)
    for config in [built_in, own] * 2 * ROUNDS:
        folder = bench.fresh()
        bench.streamrun("train", config, f"training.device={device}", "training.epochs=10", "--run-dir", folder)
        rows = read_csv(folder / "metrics.csv")
        epochs[config] += [float(row["seconds"]) for row in rows if row["split"] == "train"][1:]
    ours, theirs = statistics.median(epochs[own]), statistics.median(epochs[built_in])
    bench.compare(f"adult, {device}: an epoch of a user's nn.Sequential", ours, "mlp", theirs, 0.95, "s")


def compare(bench, name, device):
    epochs, on_cpu, on_gpu, whole = WORKLOADS[name]
    gpu, found = device == "cuda", defaultdict(list)

    def note(who, process, epochs, scoring=None):
        found[who, "epoch"] += epochs[1:]  # the first warms up
        for what, value in ("scoring", scoring), ("seconds", process.seconds), ("memory", process.peak_mb):
            found[who, what].append(value)

    for _ in range(ROUNDS):
        os.environ["STREAMRUN_CACHE"] = str(bench.fresh("cache"))
        config, folder = SHARED / f"examples/{name}.yaml", bench.fresh()
        process = bench.streamrun("train", config, f"training.device={device}", "--run-dir", folder)
        passes = [(row["split"], float(row["seconds"])) for row in read_csv(folder / "metrics.csv")]
        note("ours", process, [seconds for split, seconds in passes if split == "train"], passes[-1][1])
        for peer in ["tuned", "lightning", *["graph"] * gpu]:
            process = bench.python("-m", "tests.benchmarks.peers", peer, name, "--epochs", epochs, "--device", device)
            result = json.loads(process.stdout.splitlines()[-1])
            note(peer, process, result["epochs"], result.get("scoring"))

    for work, what, peer, title, target in [
        ("an epoch", "epoch", "lightning", "Lightning", on_gpu if gpu else on_cpu),
        ("an epoch", "epoch", "tuned", "tuned loop", None if gpu or "convnet" in name else 1.3),
        *[("an epoch", "epoch", "graph", "hand-captured graph", 0.8)] * gpu,
        ("scoring the test split", "scoring", "lightning", "Trainer.test", 10 if gpu else 5),
        ("whole command", "seconds", "lightning", "Lightning", 3 if gpu else whole),
        ("peak memory", "memory", "lightning", "Lightning", 1),
    ]:
        ours, theirs = (statistics.median(found[who, what]) for who in ("ours", peer))
        bench.compare(f"{name}, {device}: {work}", ours, title, theirs, target, "MB" if what == "memory" else "s")
