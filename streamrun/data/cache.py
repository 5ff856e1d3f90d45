"""The folder of things that are slow to make. An entry is a folder that appears whole and never changes."""

import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from streamrun.errors import Failure


def folder() -> Path:
    if chosen := os.environ.get("STREAMRUN_CACHE"):
        return Path(chosen).expanduser().absolute()
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return Path(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache").expanduser() / "streamrun"


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def entry(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The entry's folder. If there is none yet, `fill` writes its files into an empty one, while other runs wait."""
    final = folder() / kind / key
    if final.is_dir():
        return final
    partial = final.with_name(f"{key}.{secrets.token_hex(4)}.partial")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with _alone(final):
            if not final.is_dir():
                partial.mkdir()
                fill(partial)
                _sync(partial)
                partial.rename(final)
    except OSError as error:
        if not final.is_dir():  # where there are no locks, another run may have been quicker
            reason = error.strerror or error
            raise Failure(
                f"cannot write to the cache in {folder()}: {reason}. STREAMRUN_CACHE names another place."
            ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


@contextmanager
def _alone(final: Path) -> Iterator[None]:
    """Saves runs from doing the same work. The rename alone keeps them safe."""
    lock = final.with_suffix(".lock")
    with lock.open("w") as stream:
        with suppress(ImportError, OSError):
            import fcntl

            fcntl.flock(stream, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with suppress(OSError):
                lock.unlink()


def _sync(partial: Path) -> None:
    """Otherwise a power cut could leave zeros under the final name."""
    files = [file for file in partial.rglob("*") if file.is_file()]
    if len(files) > 100 and hasattr(os, "sync"):
        return os.sync()
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
