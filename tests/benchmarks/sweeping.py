"""A sweep beside Lightning processes, and the commands and calls that compare and use its runs."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from tests.support import SHARED, read_csv

TRIALS, EPOCHS = 16, 5

_PREDICT = """
import json, statistics, sys, time
import pandas, streamrun

def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start

run = streamrun.load(sys.argv[1])
names = run.config["data"]["census"]["columns"]
rows = pandas.read_csv(sys.argv[2], names=names, skipinitialspace=True)
first = seconds(lambda: run.streams(rows[:1], "prediction"))
one = statistics.median(seconds(lambda: run.streams(rows[:1], "prediction")) for _ in range(50))
many = pandas.concat([rows] * 10)
print(json.dumps([first, one, seconds(lambda: run.streams(many, "prediction")), len(many)]))
"""


def run(bench):
    config, epochs = SHARED / "examples/adult.yaml", f"training.epochs={EPOCHS}"
    rates = [f"{1e-4 * 1.3**number:.3g}" for number in range(TRIALS)]

    def lightning(rate):
        bench.python("-m", "tests.benchmarks.peers", "lightning", "adult", "--epochs", EPOCHS, "--lr", rate)

    bench.streamrun("validate", config)  # files and bytecode are warm for all
    one = bench.streamrun("train", config, epochs, "training.device=cpu", "--run-dir", alone := bench.fresh())
    settings = epochs, "training.device=cpu", f"training.optimizer.lr={','.join(rates)}"
    sweep = bench.streamrun("sweep", config, *settings, "--jobs", 2, "--run-dir", folder := bench.fresh("sweep"))
    assert [row["status"] for row in read_csv(folder / "summary.csv")] == ["finished"] * TRIALS

    started = time.perf_counter()
    # One thread each is Lightning's best: with more, two processes fight over the cores.
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"), ThreadPoolExecutor(2) as pool:
        list(pool.map(lightning, rates))
    work = f"sweep of {TRIALS} Adult trials, two at a time"
    bench.compare(work, sweep.seconds, f"{TRIALS} Lightning processes", time.perf_counter() - started, 6)
    bench.report(f"{work}, over one `train`", sweep.seconds / one.seconds, "x", at_most=9)

    bench.report(f"`runs` on {TRIALS} runs", bench.streamrun("runs", folder, repeats=3).seconds)
    bench.report("`report` on one run", bench.streamrun("report", alone, repeats=3).seconds)
    bench.report(f"`report` on {TRIALS} runs", bench.streamrun("report", folder, repeats=3).seconds)
    bench.report("`import streamrun`, with Python's start", bench.python("-c", "import streamrun", repeats=3).seconds)
    first, row, many, rows = json.loads(bench.python("-c", _PREDICT, alone, SHARED / "data/adult/adult.data").stdout)
    bench.report("`Run.streams`: the first call, which loads the run", first)
    bench.report("`Run.streams`: one row of a DataFrame", 1000 * row, "ms")
    bench.report(f"`Run.streams`: {rows:,} rows of a DataFrame", many)
