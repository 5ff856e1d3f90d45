"""The files of one run."""

import itertools
import json
from datetime import datetime
from pathlib import Path
from typing import Any

from streamrun.config.tree import shown
from streamrun.data.atomic import replacing
from streamrun.errors import Failure, Mistake

FORMAT = 1
ROOT = Path("runs")


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.log = self.path / "run.log"
        self.metrics = self.path / "metrics.csv"
        self.steps = self.path / "steps.csv"
        self.encoders = self.path / "checkpoints" / "encoders.json"
        self.exports = self.path / "exports"

    def __str__(self) -> str:
        return shown(self.path)

    def checkpoint(self, name: str) -> Path:
        return self.path / "checkpoints" / f"{name}.safetensors"

    @classmethod
    def create(cls, name: str, path: Path | None = None) -> "RunDirectory":
        """A new directory: at `path`, which may exist only if it is empty, or under `runs/`."""
        stamp = f"{datetime.now():%Y%m%d-%H%M%S}"
        try:
            if path:
                if path.exists() and (not path.is_dir() or any(path.iterdir())):
                    raise Mistake(f"{shown(path)} is in use already. Give a new or an empty directory.")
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
            raise Mistake(f"{shown(path)} is not a run directory: it has no run.json.{hint}")
        directory.read_record()
        return directory

    @classmethod
    def latest(cls) -> "RunDirectory":
        records = list(ROOT.glob("*/*/run.json")) + list(ROOT.glob("*/run.json"))
        if not records:
            raise Mistake(f"there is no run under {ROOT.absolute()}. Name one, or train first.")
        return cls.open(max(records, key=lambda record: record.stat().st_mtime_ns).parent)

    def read_record(self) -> dict[str, Any]:
        try:
            record: dict[str, Any] = json.loads(self.record.read_bytes())
            newer = record["format"] > FORMAT
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Mistake(f"cannot read {shown(self.record)}: {error}") from None
        if newer:
            raise Mistake(f"{self} has format {record['format']}, and this streamrun reads up to {FORMAT}. Upgrade it.")
        return record

    def write_record(self, record: dict[str, Any]) -> None:
        self.write(self.record, json.dumps({"format": FORMAT, **record}, indent=2).encode() + b"\n")

    def write(self, path: Path, content: bytes) -> None:
        with replacing(path) as stream:
            stream.write(content)
