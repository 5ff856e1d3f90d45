"""The example experiments beside Lightning and a tuned loop: steady state, scoring, and the whole command."""

import json
import statistics

from tests.support import SHARED, read_csv

# epochs, then the target ratios to Lightning: steady state on a CPU and on a GPU, the whole command on a CPU
WORKLOADS = {"adult": (5, 4, 20, 3), "mnist_mlp": (5, 4, 20, 3), "mnist_convnet": (3, 2, 15, 2)}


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
    gpu, work = device == "cuda", f"{name}, {device}"

    def peer(kind):
        process = bench.python("-m", "tests.benchmarks.peers", kind, name, "--epochs", epochs, "--device", device)
        return process, json.loads(process.stdout.splitlines()[-1])

    bench.streamrun("validate", config := SHARED / f"examples/{name}.yaml")  # files and bytecode are warm for all
    ours = bench.streamrun("train", config, f"training.device={device}", "--run-dir", folder := bench.fresh())
    passes = read_csv(folder / "metrics.csv")
    epoch = steady([float(row["seconds"]) for row in passes if row["split"] == "train"])
    process, lightning = peer("lightning")
    bench.compare(f"{work}: an epoch", epoch, "Lightning", steady(lightning["epochs"]), on_gpu if gpu else on_cpu)
    target = None if gpu or "convnet" in name else 1.3
    bench.compare(f"{work}: an epoch", epoch, "tuned loop", steady(peer("tuned")[1]["epochs"]), target)
    if gpu:
        bench.compare(f"{work}: an epoch", epoch, "hand-captured graph", steady(peer("graph")[1]["epochs"]), 0.8)
    scoring = float(passes[-1]["seconds"])
    bench.compare(f"{work}: scoring the test split", scoring, "Trainer.test", lightning["scoring"], 10 if gpu else 5)
    bench.compare(f"{work}: whole command", ours.seconds, "Lightning", process.seconds, 3 if gpu else whole)
    bench.compare(f"{work}: peak memory", ours.peak_mb, "Lightning", process.peak_mb, 1, unit="MB")
