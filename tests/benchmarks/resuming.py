"""The cost of default checkpointing, and what a second rank gives."""

import os
import statistics
import sys

from tests.support import SHARED, read_csv

EXAMPLES = SHARED / "examples"


def run(bench, overrides=(), repeats=3):
    if not EXAMPLES.is_dir():
        return bench.not_run("checkpoints and ranks", f"the examples are not at {EXAMPLES}")
    for name, length in (("adult", []), ("mnist_mlp", []), ("sms", ["training.epochs=2"])):
        arguments = ["-m", "tests.benchmarks.resuming", EXAMPLES / f"{name}.yaml", *(overrides or length)]
        shares = [float(bench.python(*arguments).stdout) for _ in range(repeats)]
        bench.report(f"checkpoints, share of training time: {name}", statistics.median(shares), "%", at_most=3)

    work = "MNIST convnet, an epoch on two ranks of one thread"
    if (os.cpu_count() or 1) < 2:
        return bench.not_run(work, "it needs two cores")
    settings = ["training.epochs=1", "training.threads=1", "training.device=cpu"]
    settings = list({setting.partition("=")[0]: setting for setting in (*settings, *overrides)}.values())

    def seconds(ranks):
        folder = bench.fresh()
        bench.streamrun("train", EXAMPLES / "mnist_convnet.yaml", *settings, "--devices", ranks, "--run-dir", folder)
        return float(read_csv(folder / "metrics.csv")[0]["seconds"])

    one, two = map(statistics.median, zip(*((seconds(1), seconds(2)) for _ in range(repeats)), strict=True))
    bench.compare(work, two, "one rank", one, at_least=1.6)


def checkpoint_share(config, overrides):
    """In percent: the time that the loop spends on checkpoints, and all the CPU time of the thread that writes them.

    Two runs differ by more than a few percent from noise alone, so the parts are timed within one.
    """
    import time
    from pathlib import Path

    from streamrun.cli.shared import load_libraries

    load_libraries()
    from streamrun.engine import loop
    from streamrun.runs.keeper import Keeper
    from streamrun.runs.training import train

    def timed(owner, name, clock):
        function, spent = getattr(owner, name), []

        def timing(*arguments):
            started = clock()
            result = function(*arguments)
            spent.append(clock() - started)
            return result

        setattr(owner, name, timing)
        return spent

    whole = timed(loop.Loop, "run", time.perf_counter)
    parts = [timed(loop.Loop, "_save", time.perf_counter), timed(Keeper, "_write", time.thread_time)]
    train(Path(config), overrides)
    return 100 * sum(map(sum, parts)) / sum(whole)


if __name__ == "__main__":
    print(checkpoint_share(sys.argv[1], sys.argv[2:]))
