"""What the commands have in common. Nothing here imports torch until it is called."""

import gc
import math
import platform
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from streamrun.errors import Mistake

overrides_argument = click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one flat JSON object.")


class _WithoutPandas:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


def load_libraries() -> None:
    """Imports torch and Arrow, without garbage collection and without pandas, to start faster."""
    if "torch" in sys.modules:
        return
    _keep_freed_memory()
    gc.disable()  # collecting among the objects of an import finds nothing, and takes a fifth of its time
    try:
        import pyarrow
        import torch  # noqa: F401

        # Arrow looks for pandas once, on its first conversion, and importing it takes longer than a small run.
        sys.meta_path.insert(0, _WithoutPandas())
        try:
            pyarrow.array([0])
        finally:
            del sys.meta_path[0]
        import streamrun.jobs.train  # noqa: F401
    finally:
        gc.freeze()
        gc.enable()


def _keep_freed_memory() -> None:
    """glibc gives each step's tensors back to the kernel, and faulting them in again is an eighth of a step."""
    if platform.libc_ver()[0] == "glibc":
        import ctypes

        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**28)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)


def split_source(words: Sequence[str]) -> tuple[Path | None, Sequence[str]]:
    """An optional config or run, and the overrides after it."""
    if not words or ("=" in words[0] and not Path(words[0]).exists()):
        return None, words
    return existing(words[0]), words[1:]


def existing(name: str | Path) -> Path:
    if not Path(name).exists():
        raise Mistake(f"there is no config or run directory at {Path(name).absolute()}")
    return Path(name)


def names(listed: Sequence[str]) -> list[str]:
    """The values of an option that may be repeated, and may hold commas."""
    stripped = (name.strip() for name in ",".join(listed).split(","))
    return list(dict.fromkeys(name for name in stripped if name))


def finite_or_null(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row for JSON, which has no NaN or infinity."""
    return {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in row.items()}


def printable(text: str) -> str:
    """Escapes control characters, so that text from a user's file cannot steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: repr(found[0])[1:-1], text)
