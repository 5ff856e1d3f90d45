"""The cost of default checkpointing, and what a second rank gives."""

import os
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support import SHARED, read_csv

EXAMPLES = SHARED / "examples"


def run(bench, overrides=(), repeats=3):
    if not EXAMPLES.is_dir():
        return bench.not_run("checkpoints and ranks", f"the examples are not at {EXAMPLES}")
    for name, epochs, pairs in (("adult", 5, 5 * repeats), ("mnist_mlp", 2, 3 * repeats), ("sms", 1, 3 * repeats)):
        arguments = [EXAMPLES / f"{name}.yaml", pairs, f"training.epochs={epochs}", *overrides]
        added, on_loop = map(float, bench.python("-m", "tests.benchmarks.resuming", *arguments).stdout.split())
        bench.report(f"{name}: training time that checkpoints add", added, "%", at_most=3)
        bench.report(f"{name}: share that the loop itself spends on them", on_loop, "%")

    work = "MNIST convnet, an epoch on two ranks of one thread"
    if (os.cpu_count() or 1) < 2:
        return bench.not_run(work, "it needs two cores")
    settings = ["training.epochs=1", "training.threads=1", "training.device=cpu", *overrides]

    def seconds(ranks):
        folder = bench.fresh()
        bench.streamrun("train", EXAMPLES / "mnist_convnet.yaml", *settings, "--devices", ranks, "--run-dir", folder)
        return float(read_csv(folder / "metrics.csv")[0]["seconds"])

    one, two = map(statistics.median, zip(*((seconds(1), seconds(2)) for _ in range(2 * repeats - 1)), strict=True))
    bench.compare(work, two, "one rank", one, at_least=1.6)


def checkpoint_cost(config, pairs, overrides):
    """In percent: the median over runs with and without checkpoints in turn, and the time spent saving."""
    from streamrun.cli.shared import load_libraries

    load_libraries()
    from streamrun.engine.trainer import Trainer
    from streamrun.errors import Failure
    from streamrun.jobs.checkpointing import Checkpointing
    from streamrun.jobs.train import train

    def timed(function, spent):
        def timing(*arguments):
            started = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - started)
            return result

        return timing

    runs, saves = [], []
    Trainer.fit, save = timed(Trainer.fit, runs), timed(Checkpointing.save, saves)
    for _ in range(pairs):
        Checkpointing.save = save
        train(config, overrides)
        Checkpointing.save = lambda *arguments: None
        with suppress(Failure):  # once trained, it finds no best weights
            train(config, overrides)
    ratios = [saving / bare for saving, bare in zip(runs[::2], runs[1::2], strict=True)]
    return 100 * (statistics.median(ratios) - 1), 100 * sum(saves) / sum(runs[::2])


if __name__ == "__main__":
    print(*checkpoint_cost(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]))
