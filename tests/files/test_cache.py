import os
import threading
import time
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from streamrun.data import source
from streamrun.engine.distributed import Distributed
from streamrun.errors import Failure
from streamrun.files import cache, fingerprints
from streamrun.graph import encoding
from streamrun.jobs.assemble import assemble
from streamrun.jobs.build import prepare
from streamrun.jobs.splits import encode_splits
from streamrun.loader import encoded_split, prefetch
from tests.support import table_text

PARTS = """
from pathlib import Path
import numpy as np
import torch
from streamrun.formats.readers.delimited import Csv
from streamrun.graph import Column, Spec

def did(what):
    with open("done.log", "a") as log:
        print(what, file=log)

class Reader(Csv):
    def read(self, file, wanted):
        did("read")
        yield from super().read(file, wanted)

class Scaled:
    def __init__(self, *, factor: float = 1.0, extra: Path | None = None):
        self.factor = factor

    def fit(self, column: Column):
        did("fit")
        return float(column.numbers().mean())

    def encode(self, column: Column):
        if len(column) > 5:
            did("encode")
        column.note(len(column), "scaled")
        return (column.numbers()[:, None] - self.fitted) * self.factor

class Sizes:
    costly = True

    def files(self, column: Column):
        return column.text().to_pylist()

    def encode(self, column: Column):
        if len(column) > 5:
            did("encode")
        return np.array([[float(Path(name).read_text())] for name in self.files(column)])

class Heavy(torch.nn.Module):
    def __init__(self, x: Spec):
        super().__init__()
        self.layer, self.dropout = torch.nn.Linear(x.width, 6), torch.nn.Dropout()

    def forward(self, x):
        if x.shape[0] > 5:
            did("heavy")
        return self.dropout(self.layer(x))

def doubled(x):
    return 2 * x

def centred(x):
    return x - x.mean(0)

def sometimes(x):
    return x * (1 + float(np.random.random() < 1e-9))
"""
OWN = ["data.table.format=parts.Reader", "pipeline.x={type: parts.Scaled, inputs: a}", "pipeline.logits.inputs=x"]
FROZEN = ["pipeline.x={type: parts.Heavy, inputs: features, freeze: true}", "pipeline.logits.inputs=x"]
TEXT = """
seed: 1
data:
  one: {train: one.csv, validation: 20%}
  two: {train: two.csv, validation: 20%}
pipeline:
  words: {type: tokens, inputs: text}
  embedded: {type: embedding, inputs: words, size: 4, freeze: true}
  states: {type: rnn, inputs: embedded, size: 4, only: two, freeze: true}
  pooled: {type: pool, inputs: states}
  target: {type: labels, inputs: kind, only: two}
  logits: {type: mlp, inputs: pooled, size: target}
  loss: {type: cross_entropy, inputs: [logits, target]}
  mean: {type: pool, inputs: embedded}
  amount: {type: numbers, inputs: n}
  estimate: {type: mlp, inputs: mean, size: amount}
  error: {type: mse, inputs: [estimate, amount]}
training: {epochs: 2, batch_size: 8, device: cpu}
"""


@pytest.fixture
def large(monkeypatch):
    """All data counts as large."""
    monkeypatch.setattr(source, "LARGE_BYTES", 0)


def done(project):
    log = project.path / "done.log"
    counts = Counter(log.read_text().split()) if log.exists() else Counter()
    log.unlink(missing_ok=True)
    return counts


def weights(run):
    return load_file(next(file for file in (run / "checkpoints").rglob("*") if "best" in str(file) and file.is_file()))


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=tolerance, atol=tolerance)


def text_config(project):
    random = np.random.default_rng(0)
    for name in ("one", "two"):
        texts = [" ".join(random.choice(list("abcdef"), random.integers(1, 9))) for _ in range(40)]
        project.write(f"{name}.csv", "text,kind,n\n" + "".join(f"{t},{'a' in t},{len(t)}\n" for t in texts))
    return project.write("text.yaml", TEXT)


def test_only_what_a_change_touches_is_made_again(project, large):
    config, parts = project.classifier(), project.write("parts.py", PARTS)
    extra, everything = project.write("extra.txt", "1"), {"read": 1, "fit": 1, "encode": 3}

    def work(*overrides):
        assert "60 cells in 'a' scaled" in project.run("validate", config, *OWN, *overrides).stdout
        return done(project)

    assert work() == everything
    assert work("training.optimizer.lr=0.5", "training.batch_size=7", "pipeline.logits.hidden=[3]") == {}
    assert work("pipeline.x.factor=2") == work("seed=2") == {"fit": 1, "encode": 3}
    assert work("data.table.missing=gone") == everything
    assert work("pipeline.x.extra=extra.txt") and not work("pipeline.x.extra=extra.txt")
    extra.write_text("2")
    assert work("pipeline.x.extra=extra.txt") == {"fit": 1, "encode": 3}
    project.write("table.csv", table_text(seed=1))
    assert work() == everything
    parts.write_text(PARTS + "# edited\n")
    assert work() == everything


def test_small_data_skips_the_disk(project):
    config, _ = project.classifier(), project.write("parts.py", PARTS)
    with cache.in_memory():
        for rate in (0.1, 0.2):
            encode_splits(prepare(config, [*OWN, f"training.optimizer.lr={rate}"]))
    assert done(project) == {"read": 1, "fit": 1, "encode": 3}
    project.train(config)
    assert not any(map(cache.entries, cache.KINDS))


def test_a_costly_encoder_is_cached_until_a_file_that_it_reads_changes(project):
    project.write("parts.py", PARTS)
    project.write("list.csv", "name\n" + "".join(f"{project.write(f'{n}.txt', str(n)).name}\n" for n in range(8)))
    config = project.write("c.yaml", "data: {d: {train: list.csv}}\npipeline: {x: {type: parts.Sizes, inputs: name}}")
    assert project.streams(config, "x") == project.streams(config, "x")
    assert done(project) == {"encode": 1}
    project.write("3.txt", "9")
    assert [row["x"] for row in project.streams(config, "x")] == [[n] for n in (0, 1, 2, 9, 4, 5, 6, 7)]


@pytest.mark.parametrize("make", [lambda project: project.classifier(), text_config])
def test_training_from_maps_and_from_the_host_gives_the_same_bits(project, monkeypatch, make):
    config = make(project)
    monkeypatch.setattr(encoded_split, "EXPAND_ONCE_BYTES", 0)
    resident = project.train(config)
    monkeypatch.setattr(source, "LARGE_BYTES", 0)
    monkeypatch.setattr(encoding, "CHUNK_ROWS", 7)
    monkeypatch.setattr(prefetch, "FROM_BYTES", 0)
    assert_same_weights(resident, project.train(config))
    assert cache.entries("encoded")
    placed = iter(range(1000))
    monkeypatch.setattr(encoded_split, "fits", lambda size, device: next(placed) % 3 == 1)
    assert_same_weights(resident, project.train(config))


def test_the_first_bad_cell_is_named_whichever_thread_meets_it(project, large, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_ROWS", 3)
    run = project.train(project.classifier())
    project.write("new.csv", table_text(20) + "x,1,red,yes,1\n" * 20)
    assert "new.csv:22 " in project.refused("export-streams", run, "--data", "new.csv")


def test_a_damaged_entry_is_made_again(project, large):
    config = project.classifier()
    first = project.train(config)
    for entry in (*cache.entries("tables"), *cache.entries("encoded")):
        os.truncate(max(entry.path.iterdir(), key=lambda file: file.stat().st_size), 10)
    assert_same_weights(first, project.train(config))


def test_concurrent_runs_make_an_entry_once(project):
    calls, seen = [], []

    def fill(folder):
        calls.append(folder)
        with (folder / "part").open("w") as stream:
            for word in ("half", " and half"):
                print(word, end="", file=stream, flush=True)
                time.sleep(0.02)

    def run():
        seen.append((cache.entry("tables", "a" * 64, fill) / "part").read_text())

    threads = [threading.Thread(target=run) for _ in range(4)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert (len(calls), seen) == (1, ["half and half"] * 4)


def test_a_full_disk_leaves_no_entry(project):
    def fill(folder):
        (folder / "part").write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(Failure, match=r"No space left.*STREAMRUN_CACHE"):
        cache.entry("tables", "a" * 64, fill)
    assert not list((project.path / "cache/tables").iterdir())


def test_without_a_place_for_the_cache_data_stays_in_memory(project, large, monkeypatch):
    monkeypatch.setenv("STREAMRUN_CACHE", str(project.write("a file", "") / "cache"))
    assert project.scores(project.train(project.classifier()))["rows"] == 20


def test_the_longest_unused_entries_make_room(project, monkeypatch):
    monkeypatch.setenv("STREAMRUN_CACHE_GB", "0.00025")
    monkeypatch.setattr(cache, "IN_USE_SECONDS", 0)
    for kind, key in [("downloads", "e"), *(("tables", key) for key in "abcad")]:
        cache.entry(kind, key * 64, lambda folder: (folder / "part").write_bytes(bytes(100_000)))
        time.sleep(0.02)
    assert sorted(entry.path.name[0] for kind in cache.KINDS for entry in cache.entries(kind)) == list("acde")


def test_the_command_shows_and_clears_only_its_own(project, large):
    project.train(project.classifier())
    cache.entry("downloads", "a" * 64, lambda folder: None)
    own = project.write("cache/tables/mine.csv", "x")
    shown = project.run("cache").stdout.splitlines()
    assert shown[0] == str(project.path / "cache") and shown[3].split()[:2] == ["tables", "1"]
    project.run("cache", "--clear")
    assert [kind for kind in cache.KINDS if cache.entries(kind)] == ["downloads"]
    project.run("cache", "--clear-all")
    assert not any(map(cache.entries, cache.KINDS)) and own.exists()


def test_a_remembered_fingerprint_sees_an_edit_that_keeps_size_and_date(project, monkeypatch):
    monkeypatch.setattr(fingerprints, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(fingerprints, "SETTLED_SECONDS", -1)
    file = project.write("a.csv", "1")
    first, stat = fingerprints.fingerprint(file), file.stat()
    assert fingerprints.fingerprint(file) == first and len(cache.entries("fingerprints")) == 1
    time.sleep(0.02)
    file.write_text("2")
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert fingerprints.fingerprint(file) != first


@given(st.integers(1, 3000), st.integers(1, 40))
def test_prefetch_asks_for_every_row_once_before_it_is_fed(size, batch):
    asked = []
    prefetcher = prefetch.Prefetcher(lambda part: asked.extend(part.tolist()), prefetch.WINDOW_BYTES / 50)
    for positions in (np.arange(size), np.arange(size)[::-1]):
        asked.clear()
        for fed in range(0, size, batch):
            prefetcher.ahead(positions, fed)
            for reading in prefetcher.pending:
                reading.result()
            assert set(positions[fed : fed + batch]) <= set(asked)
        assert len(asked) == size


def test_prefetch_reads_sequences_and_several_data_sets(project):
    train = encode_splits(prepare(text_config(project)))["train"]
    train._touch(np.arange(train.size)[::-1])
    with pytest.raises(IndexError):
        train._touch(np.array([train.size]))


def test_a_frozen_component_is_computed_once_and_trains_the_same(project, monkeypatch):
    config, _ = project.classifier(), project.write("parts.py", PARTS)
    before = ["pipeline.y={type: parts.doubled, inputs: features}", *FROZEN, "pipeline.x.inputs=y", "training.epochs=5"]
    monkeypatch.setattr("streamrun.engine.frozen.COSTLY_WORK", 0)
    once = project.train(config, *before)
    assert done(project) == {"heavy": 4}  # 60, 20 and 20 rows, 32 at a time
    assert "'x' is frozen" in (once / "run.log").read_text()
    project.train(config, *before, "training.optimizer.lr=0.1")
    assert done(project) == {}
    seen = len(cache.entries("frozen"))
    monkeypatch.setattr("streamrun.engine.frozen.MAX_BYTES", 0)
    assert_same_weights(once, project.train(config, *before), 1e-5)
    assert done(project)["heavy"] > 20 and len(cache.entries("frozen")) == seen


def test_other_frozen_weights_give_other_features(project, monkeypatch):
    config, _ = project.classifier(), project.write("parts.py", PARTS)
    monkeypatch.setattr("streamrun.engine.frozen.COSTLY_WORK", 0)
    found = []
    for shift in (0, 1):
        setup = prepare(config, FROZEN)
        setup.graph.nodes["x"].instance.layer.bias += shift
        stored = assemble(setup, Distributed()).splits["train"].stored
        assert stored.keys() == {"x", "target"}
        found.append(stored["x"].values)
    torch.testing.assert_close(found[0] + 1, found[1])


def test_frozen_sequences_train_the_same(project, monkeypatch):
    once = project.train(text_config(project))
    log = (once / "run.log").read_text()
    assert "'states' is frozen" in log and "'embedded' is frozen" not in log
    monkeypatch.setattr("streamrun.engine.frozen.MAX_BYTES", 0)
    assert_same_weights(once, project.train("text.yaml"), 1e-5)


@pytest.mark.parametrize(
    "step",
    [
        "torch.nn.Dropout, p: 1e-9",
        "torch.nn.BatchNorm1d, affine: false",
        "mlp, size: 3",
        "parts.centred",
        "parts.sometimes",
    ],
)
def test_nothing_after_a_step_that_may_change_is_computed_once(project, step):
    config, _ = project.classifier(), project.write("parts.py", PARTS)
    overrides = [*FROZEN, "pipeline.x.inputs=y", "training.epochs=1"]
    fixed = project.train(config, *overrides, "pipeline.y={type: parts.doubled, inputs: features}")
    changing = project.train(config, *overrides, f"pipeline.y={{type: {step}, inputs: features}}")
    assert "'x' is frozen" in (fixed / "run.log").read_text()
    assert "is frozen" not in (changing / "run.log").read_text()
