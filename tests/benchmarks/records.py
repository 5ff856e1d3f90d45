"""Reading TFRecord files beside the `tfrecord` package, which checks no checksum. Neither side's import is timed."""

import numpy as np

OURS = """
import pathlib, sys, time
import pyarrow
from streamrun.formats.readers.tfrecord import TFRecord
pyarrow.array([0])
start = time.perf_counter()
rows = sum(len(batch) for batch in TFRecord().read(pathlib.Path(sys.argv[1]), []))
print(time.perf_counter() - start, rows)
"""

PEER = """
import sys, time
from tfrecord.reader import tfrecord_loader
start = time.perf_counter()
rows = sum(1 for _ in tfrecord_loader(sys.argv[1], None))
print(time.perf_counter() - start, rows)
"""

DISTINCT = 200  # records, which are then repeated


def _table(random):
    numbers = {f"number{n}": [random.normal()] for n in range(8)}
    return numbers | {"id": [int(random.integers(10**9))], "city": [b"city %d" % random.integers(100)]}


def _tokens(random):
    return {"ids": random.integers(30_000, size=random.integers(20, 200)).tolist(), "label": [1]}


def _pixels(random):
    return {"image": [random.bytes(784)], "label": [int(random.integers(10))]}


def _photo(random):
    return {"image": [random.bytes(random.integers(50_000, 150_000))], "label": [int(random.integers(1000))]}


def run(bench, share=1.0):
    from tests.records import records

    for what, row, count in [
        ("rows of 10 features", _table, 300_000),
        ("token sequences", _tokens, 200_000),
        ("images of 784 bytes", _pixels, 200_000),
        ("images of 100 kB", _photo, 2_000),
    ]:
        random, repeats = np.random.default_rng(0), max(1, round(count * share / DISTINCT))
        (file := bench.fresh("records")).write_bytes(records([row(random) for _ in range(DISTINCT)]) * repeats)
        seconds = []
        for script in (OURS, PEER):
            results = [bench.python("-c", script, file).stdout.split() for _ in range(3)]
            assert {int(rows) for _, rows in results} == {repeats * DISTINCT}
            seconds.append(sorted(float(taken) for taken, _ in results)[1])
        bench.compare(f"TFRecord, {repeats * DISTINCT:,} {what}", seconds[0], "tfrecord", seconds[1], at_least=2)
        file.unlink()
