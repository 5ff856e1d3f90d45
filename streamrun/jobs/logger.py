"""Writes what the training loop reports into the run directory."""

import csv
import io
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamrun.engine.metrics import Metrics
from streamrun.engine.trainer import SAVE
from streamrun.errors import Failure, shown
from streamrun.jobs.assemble import PASS_COLUMNS, STEP_COLUMNS, Assembly
from streamrun.jobs.checkpointing import CheckpointManager
from streamrun.jobs.listener import Listener, describe
from streamrun.jobs.signals import Signals
from streamrun.rundir.directory import RunDirectory


class Log:
    """A file that grows a line at a time, each flushed as it is written."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        """`keep` cuts the file back to so many lines."""
        self.path, self.lines = path, 0
        with self._writing():
            self.file = path.open("ab", buffering=0)
            if keep is not None:
                with path.open("rb") as old:
                    sizes = [len(line) for line in itertools.islice(old, keep) if line.endswith(b"\n")]
                self.lines = len(sizes)
                self.file.truncate(sum(sizes))

    def line(self, text: str) -> None:
        rest = f"{text}\n".encode(errors="backslashreplace")
        self.lines += rest.count(b"\n")
        with self._writing():
            while rest:
                rest = rest[self.file.write(rest) :]

    def row(self, cells: Iterable[Any]) -> None:
        csv.writer(text := io.StringIO()).writerow(cells)
        self.line(text.getvalue().removesuffix("\r\n"))

    def sync(self) -> None:
        with self._writing():
            os.fsync(self.file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(f"cannot write {shown(self.path)}: {error.strerror}.") from error


class Follower:
    """The loop's observer on the ranks that write nothing."""

    def __init__(self, signals: Signals) -> None:
        self.signals = signals

    def wants(self) -> int:
        return self.signals.received

    def _ignore(self, *arguments: Any, **named: Any) -> None:
        pass

    say = stepped = passed = save = _ignore


class Recorder:
    """The loop's observer on the rank that holds the run directory."""

    def __init__(
        self, directory: RunDirectory, assembly: Assembly, listener: Listener, signals: Signals, lines: dict[str, int]
    ) -> None:
        """`lines` are those of each log that the checkpoint had seen. The rest will be written again."""
        self.directory, self.assembly, self.listener, self.signals = directory, assembly, listener, signals
        self.log = Log(directory.log)
        self.metrics = Log(directory.metrics, lines.get("metrics", 0))
        self.steps = Log(directory.steps, lines.get("steps", 0))
        if not self.metrics.lines:
            self.metrics.row([*PASS_COLUMNS, *assembly.score_names])
        if not self.steps.lines:
            self.steps.row([*STEP_COLUMNS, *assembly.loop.step.objective.names])
        self.keeper = CheckpointManager(directory, assembly.loop, self._sync)
        self._next_save = time.monotonic() + assembly.loop.training.checkpoint_seconds
        self._live: dict[str, float | None] = {}

    def say(self, message: str) -> None:
        self.listener.say(message)
        self.log.line(message)

    def stepped(self, epoch: int, step: int, losses: dict[str, float | None], rate: float) -> None:
        self.keeper.check()
        self.steps.row([epoch, step, rate, *losses.values()])
        self.listener.stepped(epoch, step, losses, rate)
        self.listener.live(losses | self._live)

    def passed(self, split: str, epoch: int, step: int, scores: Metrics, is_best: bool = False) -> None:
        values = map(scores.values.get, self.assembly.score_names)
        self.metrics.row([epoch, step, split, scores.rows, f"{scores.seconds:.4f}", *values])
        self.listener.passed(split, epoch, step, scores)
        if split != "test":
            self.say(f"epoch {epoch}, step {step:,}  {split:<10}  {describe(scores)}{'  (best)' * is_best}")
        if split == "validation":
            self._live = {f"validation {name}": value for name, value in scores.values.items() if "/" not in name}

    def wants(self) -> int:
        return self.signals.received or SAVE * (time.monotonic() > self._next_save)

    def save(self, state: dict[str, Any], scores: Metrics | None, is_best: bool) -> None:
        lines = {"metrics": self.metrics.lines, "steps": self.steps.lines}
        self.keeper.save({"loop": state, "lines": lines}, scores, is_best)
        self._next_save = time.monotonic() + self.assembly.loop.training.checkpoint_seconds

    def close(self) -> None:
        self.keeper.close()
        for log in (self.log, self.metrics, self.steps):
            log.file.close()

    def _sync(self) -> None:
        self.metrics.sync()
        self.steps.sync()
