"""Writes what the training loop reports into the run directory."""

import csv
import io
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamrun.config.tree import shown
from streamrun.engine.tally import Scores
from streamrun.errors import Failure
from streamrun.runs import checkpoints
from streamrun.runs.assembly import PASS_COLUMNS, STEP_COLUMNS, Assembly
from streamrun.runs.directory import RunDirectory
from streamrun.runs.listener import Listener, describe


class Log:
    """A file that grows a line at a time, each flushed as it is written."""

    def __init__(self, path: Path, keep: int | None = None) -> None:
        """`keep` cuts the file back to so many bytes."""
        self.path = path
        with self._writing():
            self.file = path.open("ab", buffering=0)
            if keep is not None:
                self.file.truncate(min(keep, self.size))

    @property
    def size(self) -> int:
        return os.fstat(self.file.fileno()).st_size

    def line(self, text: str) -> None:
        rest = f"{text}\n".encode(errors="backslashreplace")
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


class Recorder:
    """The loop's observer. Checkpoints are copied on the loop, and hashed, written and synced beside it."""

    def __init__(self, directory: RunDirectory, assembly: Assembly, listener: Listener) -> None:
        self.directory, self.assembly, self.listener = directory, assembly, listener
        self.log, self.metrics, self.steps = Log(directory.log), Log(directory.metrics, 0), Log(directory.steps, 0)
        self.metrics.row([*PASS_COLUMNS, *assembly.score_names])
        self.steps.row([*STEP_COLUMNS, *assembly.loop.step.objective.names])
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        self._saved_at = time.monotonic()
        self._live: dict[str, float | None] = {}

    def say(self, message: str) -> None:
        self.listener.say(message)
        self.log.line(message)

    def stepped(self, epoch: int, step: int, losses: dict[str, float | None], rate: float) -> None:
        self.steps.row([epoch, step, rate, *losses.values()])
        self.listener.stepped(epoch, step, losses, rate)
        self.listener.live(losses | self._live)

    def passed(self, split: str, epoch: int, step: int, scores: Scores, is_best: bool = False) -> None:
        values = map(scores.values.get, self.assembly.score_names)
        self.metrics.row([epoch, step, split, scores.rows, f"{scores.seconds:.4f}", *values])
        self.listener.passed(split, epoch, step, scores)
        if split != "test":
            self.say(f"epoch {epoch}, step {step:,}  {split:<10}  {describe(scores)}{'  (best)' * is_best}")
        if split == "validation":
            self._live = {f"validation {name}": value for name, value in scores.values.items() if "/" not in name}

    def wants(self) -> str | None:
        return "save" if time.monotonic() - self._saved_at > self.assembly.loop.training.checkpoint_seconds else None

    def save(self, state: dict[str, Any], scores: Scores | None, is_best: bool) -> None:
        self.wait()
        loop = self.assembly.loop
        weights, files = loop.graph.weights(), {}
        progress = loop.progress
        summary = {
            "epoch": progress.epoch + bool(progress.batch),
            "step": progress.step,
            "scores": scores and scores.values,
        }
        if is_best:
            files["best"] = checkpoints.pack(weights, summary)
        logs = {"metrics": self.metrics.size, "steps": self.steps.size}
        files["last"] = checkpoints.pack(weights, summary | {"loop": state, "logs": logs})
        self._saving, self._saved_at = self._writer.submit(self._write, files), time.monotonic()

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises why it is not."""
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def close(self) -> None:
        self._writer.shutdown()
        for log in (self.log, self.metrics, self.steps):
            log.file.close()

    def _write(self, files: dict[str, bytes]) -> None:
        # `last` goes last: all that it counts on is then on disk.
        self.metrics.sync()
        self.steps.sync()
        for name, content in files.items():
            self.directory.write(self.directory.checkpoint(name), checkpoints.sealed(content))
