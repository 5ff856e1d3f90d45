"""The files of a run that grow a line at a time."""

import csv
import io
import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from streamrun.errors import Failure, shown

# What comes before the losses and metrics, in metrics.csv and in steps.csv.
PASS_COLUMNS = ("epoch", "step", "split", "rows", "seconds")
STEP_COLUMNS = ("epoch", "step", "lr")


class LogFile:
    """Each line reaches the operating system as it is written, so a killed run loses none."""

    def __init__(self, path: Path, keep_lines: int | None = None) -> None:
        """`keep_lines` cuts the file back to so many."""
        self.path, self.lines = path, 0
        with self._writing():
            self._file = path.open("ab", buffering=0)
            if keep_lines is not None:
                with path.open("rb") as old:
                    sizes = [len(line) for line in itertools.islice(old, keep_lines) if line.endswith(b"\n")]
                self.lines = len(sizes)
                self._file.truncate(sum(sizes))

    def write_line(self, text: str) -> None:
        rest = f"{text}\n".encode(errors="backslashreplace")
        self.lines += rest.count(b"\n")
        with self._writing():
            while rest:
                written = self._file.write(rest)
                rest = rest[written:]

    def write_row(self, cells: Iterable[Any]) -> None:
        text = io.StringIO()
        csv.writer(text).writerow(cells)
        self.write_line(text.getvalue().removesuffix("\r\n"))

    def sync(self) -> None:
        with self._writing():
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise Failure(f"cannot write {shown(self.path)}: {error.strerror}.") from error
