"""The files of one run, and the lock that lets one process write them."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from streamrun.errors import Failure, Mistake, shown, suggest
from streamrun.files.atomic import replacing

FORMAT = 1
ROOT = Path("runs")
_LOCK_SECONDS = 0.5  # how long to wait for the lock, since `status` takes it for an instant
_SPARE_BYTES = 2**16


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.lock = self.path / "run.lock"
        self.log = self.path / "run.log"
        self.metrics = self.path / "metrics.csv"
        self.steps = self.path / "steps.csv"
        self.encoders = self.path / "checkpoints" / "encoders.json"
        self.frozen = self.checkpoint("frozen")
        self.exports = self.path / "exports"
        self._lock_file: IO[bytes] | None = None

    def __str__(self) -> str:
        return shown(self.path)

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def checkpoints(self) -> list[str]:
        return sorted(file.stem for file in self.encoders.parent.glob("*.safetensors") if file != self.frozen)

    def existing_checkpoint(self, name: str) -> Path:
        present = self.checkpoints()
        if name not in present:
            hint = suggest(name, present) if present else " It has not reached its first."
            raise Mistake(f"{self} has no checkpoint '{name}'.{hint}")
        return self.checkpoint(name)

    @classmethod
    def create(cls, name: str, path: Path | None = None) -> "RunDirectory":
        """A new directory: at `path`, which may exist only if it is empty, or under `runs/`."""
        try:
            if path is None:
                return cls(_make_timestamped(ROOT / name))
            cls(path).require_unused()
            path.mkdir(parents=True, exist_ok=True)
            return cls(path)
        except OSError as error:
            raise Failure(f"cannot make {error.filename}: {error.strerror}.") from error

    @classmethod
    def open(cls, path: Path) -> "RunDirectory":
        directory = cls(path)
        if not directory.record.is_file():
            inside = sorted(path.glob("*/run.json"))
            hint = f" Did you mean {shown(inside[-1].parent)}?" if inside else ""
            if (path / "sweep.json").is_file():
                hint = " It is a sweep: name one of its trials, or continue it with 'sweep --resume'."
            raise Mistake(f"{shown(path)} is not a run directory: it has no run.json.{hint}")
        directory.read_record()
        return directory

    @classmethod
    def latest(cls) -> "RunDirectory":
        """The run under `runs/` that was trained most recently. Copying or scoring one does not count."""
        patterns = ("*/run.json", "*/*/run.json", "*/*/*/run.json")  # the last finds the trials of a sweep
        records = [record for pattern in patterns for record in ROOT.glob(pattern)]
        if not records:
            raise Mistake(f"there is no run under {ROOT.absolute()}. Name one, or train first.")
        newest = max((cls(record.parent) for record in records), key=cls._last_trained)
        return cls.open(newest.path)

    @property
    def never_started(self) -> bool:
        """Whether its process died before it wrote run.json, so that the directory holds nothing of value."""
        return self.lock.exists() and not (self.record.exists() or self.metrics.exists() or self.checkpoints())

    def require_unused(self) -> None:
        if not self.path.exists() or self.never_started:
            return
        if not self.path.is_dir() or any(self.path.iterdir()):
            raise Mistake(f"{self} is in use already. Give a new or an empty directory.")

    def status(self) -> str:
        """The status in run.json, or "killed" if that says "running" and no process holds the lock."""
        status: str = self.read_record()["status"]
        if status != "running":
            return status
        with suppress(FileNotFoundError), self.lock.open("rb") as file:
            if not _try_lock(file, fcntl.LOCK_SH):
                return status
            status = self.read_record()["status"]  # it may have ended just now
        return "killed" if status == "running" else status

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from training this run. The system releases the lock if the process dies."""
        try:
            file = self.lock.open("ab", buffering=0)
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    file.close()
                    raise Mistake(f"{self} is being trained by another process.")
                time.sleep(0.02)
        except OSError as error:
            raise Failure(f"cannot lock {shown(self.lock)}: {error.strerror}.") from error
        with file:
            self._lock_file = file
            try:
                yield
            finally:
                self.free_spare_room()
                self._lock_file = None
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough where a component has forked

    def keep_spare_room(self) -> None:
        """Reserves disk space in the lock file, so that run.json can still say why the run failed on a full disk."""
        assert self._lock_file
        with suppress(OSError):
            self._lock_file.truncate(0)
            self._lock_file.write(b" " * (self.record.stat().st_size + _SPARE_BYTES))

    def free_spare_room(self) -> None:
        """Gives the reserved space back. Call it before the last write of run.json."""
        assert self._lock_file
        with suppress(OSError):
            self._lock_file.truncate(0)

    def remove_partial_files(self) -> None:
        for file in self.path.rglob(".*.partial"):
            with suppress(OSError):
                file.unlink()

    def read_record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record.read_bytes())
            newer = record["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Mistake(f"cannot read {shown(self.record)}: {error}") from None
        if newer:
            raise Mistake(f"{self} has format {record['format']}, and this streamrun reads up to {FORMAT}. Upgrade it.")
        for key in ("status", "config", "data"):
            if key not in record:
                raise Mistake(f"cannot read {shown(self.record)}: it has no '{key}'.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.record, json.dumps({"format": FORMAT, **record}, indent=2).encode() + b"\n")

    def write(self, path: Path, content: bytes) -> None:
        with replacing(path) as stream:
            stream.write(content)

    def _last_trained(self) -> tuple[str, int]:
        """A sort key: the latest time in run.json, and for ties the file's modification time."""
        times = [""]
        with suppress(OSError, ValueError):
            record = json.loads(self.record.read_bytes())
            times += filter(None, [record.get("started"), record.get("ended"), *record.get("resumed", ())])
        return max(times), self.record.stat().st_mtime_ns


def _make_timestamped(parent: Path) -> Path:
    """Makes `parent/TIME`, with a number after it if another run started in the same second."""
    parent.mkdir(parents=True, exist_ok=True)
    stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
    path, number = parent / stamp, 1
    while True:
        try:
            path.mkdir()
            return path
        except FileExistsError:
            number += 1
            path = parent / f"{stamp}-{number}"


def _try_lock(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
