"""The files of one run, and the lock that lets one process write them."""

import fcntl
import itertools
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
_LOCK_SECONDS = 0.5  # `status` holds the lock for an instant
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
        self._held: IO[bytes] | None = None

    def __str__(self) -> str:
        return shown(self.path)

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    def checkpoints(self) -> list[str]:
        return sorted(file.stem for file in self.encoders.parent.glob("*.safetensors") if file != self.frozen)

    def existing_checkpoint(self, name: str) -> Path:
        if name not in (present := self.checkpoints()):
            hint = suggest(name, present) if present else " It has not reached its first."
            raise Mistake(f"{self} has no checkpoint '{name}'.{hint}")
        return self.checkpoint(name)

    @classmethod
    def create(cls, name: str, path: Path | None = None) -> "RunDirectory":
        """A new directory: at `path`, which may exist only if it is empty, or under `runs/`."""
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        try:
            if path:
                cls(path).require_unused()
                path.mkdir(parents=True, exist_ok=True)
                return cls(path)
            (ROOT / name).mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                try:
                    (path := ROOT / name / (stamp if number == 1 else f"{stamp}-{number}")).mkdir()
                    return cls(path)
                except FileExistsError:
                    continue
        except OSError as error:
            raise Failure(f"cannot make {error.filename}: {error.strerror}.") from error
        raise AssertionError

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
        records = [record for depth in (1, 2, 3) for record in ROOT.glob("*/" * depth + "run.json")]  # 3: a sweep
        if not records:
            raise Mistake(f"there is no run under {ROOT.absolute()}. Name one, or train first.")
        return cls.open(max((cls(record.parent) for record in records), key=cls._last_trained).path)

    @property
    def never_started(self) -> bool:
        """Its process died before it wrote run.json, so nothing in it has value."""
        return self.lock.exists() and not (self.record.exists() or self.metrics.exists() or self.checkpoints())

    def require_unused(self) -> None:
        if self.path.exists() and not self.never_started and (not self.path.is_dir() or any(self.path.iterdir())):
            raise Mistake(f"{self} is in use already. Give a new or an empty directory.")

    def status(self) -> str:
        """finished, failed, interrupted, running, or killed: the record says running and no process holds the run."""
        status: str = self.read_record()["status"]
        if status != "running":
            return status
        with suppress(FileNotFoundError), self.lock.open("rb") as file:
            if not _take(file, fcntl.LOCK_SH):
                return status
            status = self.read_record()["status"]  # it may have ended just now
        return "killed" if status == "running" else status

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
        try:
            file, deadline = self.lock.open("ab", buffering=0), time.monotonic() + _LOCK_SECONDS
            while not _take(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    file.close()
                    raise Mistake(f"{self} is being trained by another process.")
                time.sleep(0.02)
        except OSError as error:
            raise Failure(f"cannot lock {shown(self.lock)}: {error.strerror}.") from error
        with file:
            self._held = file
            try:
                yield
            finally:
                self.free_spare_room()
                self._held = None
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough where a component has forked

    def keep_spare_room(self) -> None:
        """Fills the lock file, so that a full disk still has room for the reason in run.json."""
        assert self._held
        with suppress(OSError):
            self._held.truncate(0)
            self._held.write(b" " * (self.record.stat().st_size + _SPARE_BYTES))

    def free_spare_room(self) -> None:
        assert self._held
        with suppress(OSError):
            self._held.truncate(0)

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
        if missing := [key for key in ("status", "config", "data") if key not in record]:
            raise Mistake(f"cannot read {shown(self.record)}: it has no '{missing[0]}'.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.record, json.dumps({"format": FORMAT, **record}, indent=2).encode() + b"\n")

    def write(self, path: Path, content: bytes) -> None:
        with replacing(path) as stream:
            stream.write(content)

    def _last_trained(self) -> tuple[str, int]:
        times = [""]
        with suppress(OSError, ValueError):
            record = json.loads(self.record.read_bytes())
            times += filter(None, [record.get("started"), record.get("ended"), *record.get("resumed", ())])
        return max(times), self.record.stat().st_mtime_ns


def _take(file: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
