"""The example experiments beside Lightning and a tuned loop: steady state, scoring, and the whole command."""

import json
import os
import statistics
from collections import defaultdict

from tests.support import SHARED, read_csv

# epochs, then the target ratios to Lightning: steady state on a CPU and on a GPU, the whole command on a CPU
WORKLOADS = {"adult": (5, 4, 20, 3), "mnist_mlp": (5, 4, 20, 3), "mnist_convnet": (3, 2, 15, 2)}


ROUNDS = 3  # the contenders take turns, since a shared machine's speed drifts


def steady(seconds):
    """The first epoch warms up."""
    return statistics.median(seconds[1:])


def run(bench):
    import torch

    for name in WORKLOADS:
        compare(bench, name, "cpu")
    for name in WORKLOADS:
        compare(bench, name, "cuda") if torch.cuda.is_available() else bench.not_run(f"{name}, cuda", "no GPU")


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
