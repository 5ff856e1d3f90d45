"""Large data: from a CSV file to the first batch beside pandas, and memory and time on Parquet.

STREAMRUN_BENCHMARK_SCALE shrinks every size, as in 0.1. The full size needs 20 GB of disk.
"""

import os
import shutil
import subprocess
import sys
import time

from tests.benchmarks.training import ROUNDS
from tests.support import ROOT

SCALE = float(os.environ.get("STREAMRUN_BENCHMARK_SCALE", "1"))
MEMORY_MB = 1500
ENGINES = "c", "pyarrow"
NUMBERS, CATEGORIES = [f"n{i}" for i in range(10)], [f"c{i}" for i in range(4)]
WIDE = [f"n{i}" for i in range(30)]

CONFIG = """\
seed: 1
data:
  table: {{train: {files}, validation: 1%}}
pipeline:
  features: {{type: tabular, inputs: {{numeric: {numbers}, categorical: {categories}}}}}
  target: {{type: labels, inputs: kind}}
  logits: {{type: mlp, inputs: features, hidden: [32], size: target}}
  loss: {{type: cross_entropy, inputs: [logits, target]}}
  prediction: {{type: decode, inputs: logits}}
training: {{epochs: 1, batch_size: 4096, device: cpu}}
"""

# Both end with one shuffled batch of standardised numbers and one-hot categories, as tensors.
# They print its shape, and their seconds without the imports.
OURS = """
import sys, time
from pathlib import Path
from streamrun.cli.shared import load_libraries
load_libraries()
from streamrun.engine.distributed import Distributed
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import prepare
started = time.perf_counter()
trainer = assemble(prepare(Path(sys.argv[1])), Distributed()).trainer
batch = trainer.train_data.streams(trainer.train_data.feed(trainer.sampler.epoch(0)[0]))
print(*batch["features"].shape, time.perf_counter() - started)
"""
PANDAS = f"""
import sys, time
import numpy as np, pandas as pd, torch
started = time.perf_counter()
frame = pd.read_csv(sys.argv[1], engine=sys.argv[2], dtype=dict.fromkeys({[*CATEGORIES, "kind"]}, "category"))
random = np.random.default_rng(1)
order = random.permutation(len(frame))
held = np.zeros(len(frame), bool)
held[order[: len(frame) // 100]] = True
train, numbers = np.flatnonzero(~held), frame[{NUMBERS}]
fitted = numbers[~held]
mean, std = fitted.mean(), fitted.std(ddof=0)
numbers = ((numbers.fillna(mean) - mean) / std).to_numpy(np.float32)
codes = [frame[name].cat.codes.to_numpy() for name in {CATEGORIES}]
sizes = [len(frame[name].cat.categories) for name in {CATEGORIES}]
rows = random.permutation(train)[:4096]
hot = [torch.nn.functional.one_hot(torch.from_numpy(c[rows]).long(), n) for c, n in zip(codes, sizes)]
features = torch.cat([torch.from_numpy(numbers[rows]), *hot], 1)
target = torch.from_numpy(frame["kind"].cat.codes.to_numpy()[rows]).long()
print(*features.shape, time.perf_counter() - started)
"""


def run(bench):
    first_batch(bench, bench.folder)
    larger_than_memory(bench, bench.folder)


def first_batch(bench, folder):
    file = write_csv(folder / "table.csv", 1e9 * SCALE)
    config = write_config(folder / "csv.yaml", file.name, NUMBERS)
    # pandas goes first, so that the file is as old as a user's would be.
    turns = []
    for _ in range(ROUNDS):
        shutil.rmtree(folder / "cache", ignore_errors=True)
        turns.append([bench.python("-c", PANDAS, file, engine) for engine in ENGINES])
        turns[-1] += [bench.python("-c", OURS, config) for _ in ("first", "second")]
    *theirs, first, second = (sorted(own, key=lambda p: p.seconds)[ROUNDS // 2] for own in zip(*turns, strict=True))
    peers = dict(zip(ENGINES, theirs, strict=True))
    assert len({tuple(process.stdout.split()[:2]) for process in (first, second, *peers.values())}) == 1
    work = f"{file.stat().st_size / 1e9:.2g} GB of CSV to the first batch"
    for engine, peer in peers.items():
        name = "pandas" if engine == "c" else "pandas, engine=pyarrow"
        for which, ours, target in (("", first, 2), (", second run", second, 10)):
            bench.compare(f"{work}{which}", ours.seconds, name, peer.seconds, target)
            own, theirs = (float(process.stdout.split()[2]) for process in (ours, peer))
            bench.compare(f"{work}{which}, after imports", own, name, theirs)
    file.unlink()
    shutil.rmtree(folder / "cache", ignore_errors=True)


def larger_than_memory(bench, folder):
    if not os.path.exists("/proc/self/status"):
        return bench.not_run("memory on large data", "needs Linux")
    files = write_parquet(folder, 5e9 * SCALE)
    seconds = {}
    for tenths in (1, 10):
        config = write_config(folder / "parquet.yaml", [file.name for file in files[:tenths]], WIDE)
        seconds["training", tenths], memory = watched(folder, "train", config, "--run-dir", f"run{tenths}")
        shutil.rmtree(folder / "cache", ignore_errors=True)
    work = f"an epoch on {sum(file.stat().st_size for file in files) / 1e9:.2g} GB of Parquet"
    report(bench, work, seconds["training", 10], seconds["training", 1], memory)

    for file in files:
        file.unlink()
    for tenths in (1, 10):
        rows = round(1e6 * tenths * SCALE)
        write_rows(folder / "new.parquet", rows, 0)
        arguments = ["run1", "--data", "new.parquet", "--streams", "kind,prediction,logits", "--output", "out.csv"]
        seconds["export", tenths], memory = watched(folder, "export-streams", *arguments)
        with (folder / "out.csv").open("rb") as lines:
            assert sum(1 for _ in lines) == rows + 1
    report(bench, f"exporting {rows:,} rows", seconds["export", 10], seconds["export", 1], memory)


def report(bench, work, seconds, tenth, memory):
    bench.report(work, seconds)
    bench.report(f"{work}: memory that is not file-backed", memory, "MB", at_most=MEMORY_MB)
    bench.report(f"{work}: time over that for a tenth", seconds / tenth, "x", at_most=10)


def watched(folder, *arguments):
    """A command's seconds, and the most anonymous memory that it was seen to hold, in MB."""
    command, started, peak = [sys.executable, "-m", "streamrun", *map(str, arguments)], time.perf_counter(), 0
    with (folder / "said.log").open("w+") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=log, stderr=log
        )
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:
                peak = max([peak, *(int(line.split()[1]) for line in status if line.startswith("RssAnon"))])
            time.sleep(0.02)
        if process.returncode:
            raise RuntimeError(f"{arguments} failed:\n{(folder / 'said.log').read_text()[-3000:]}")
    return time.perf_counter() - started, peak * 1024 / 1e6


def write_config(file, files, numbers):
    file.write_text(CONFIG.format(files=files, numbers=numbers, categories=CATEGORIES))
    return file


def table(rows, seed, numbers, digits=None):
    import numpy as np
    import pyarrow as pa

    random = np.random.default_rng(seed)
    values = random.uniform(-100, 100, (len(numbers), rows))
    columns = dict(zip(numbers, values.round(digits) if digits else values, strict=True))
    for name, size in zip(CATEGORIES, (3, 8, 20, 50), strict=True):
        columns[name] = pa.array([f"value_{i}" for i in range(size)]).take(random.integers(size, size=rows))
    return pa.table(columns | {"kind": pa.array(["no", "yes"]).take((values[0] > values[1]).astype(np.int8))})


def write_csv(file, size):
    import pyarrow.csv

    with file.open("wb") as stream:
        stream.write(",".join([*NUMBERS, *CATEGORIES, "kind"]).encode() + b"\n")
        while stream.tell() < size:
            options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
            pyarrow.csv.write_csv(table(50_000, stream.tell(), NUMBERS, 4), stream, options)
    return file


def write_parquet(folder, size):
    """Ten files. Random doubles do not compress, so a row takes eight bytes for each."""
    rows = round(size / 10 / (8 * len(WIDE)))
    return [write_rows(folder / f"part-{index}.parquet", rows, index) for index in range(10)]


def write_rows(file, rows, seed):
    import pyarrow.parquet

    options = {"use_dictionary": [*CATEGORIES, "kind"], "write_statistics": False}
    with pyarrow.parquet.ParquetWriter(file, table(1, 0, WIDE).schema, **options) as writer:
        for start in range(0, rows, 2**20):  # row groups as large as Arrow and pandas make them
            writer.write_table(table(min(2**20, rows - start), [seed, start], WIDE))
    return file
