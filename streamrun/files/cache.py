"""The folder of things that are slow to make. An entry is a folder that appears whole and never changes."""

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from streamrun.errors import Failure, Mistake
from streamrun.files import progress

FETCHED = ("downloads", "unpacked")  # runs read these by path as they go, so only `clear` removes them
COMPUTED = ("tables", "splits", "fitted", "encoded", "frozen")
KINDS = (*FETCHED, *COMPUTED, "fingerprints")
DEFAULT_LIMIT_GB = 50
IN_USE_SECONDS = 3600

# Results that are too small for the disk, within `in_memory`.
memory: ContextVar[dict[str, Any] | None] = ContextVar("memory", default=None)


class Entry(NamedTuple):
    path: Path
    size: int
    used: float  # the time of its last use


def folder() -> Path:
    chosen = os.environ.get("STREAMRUN_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    usual = {"darwin": "~/Library/Caches", "win32": os.environ.get("LOCALAPPDATA")}.get(sys.platform)
    return Path(os.environ.get("XDG_CACHE_HOME") or usual or "~/.cache").expanduser() / "streamrun"


def limit() -> float:
    """The most bytes that computed entries may take."""
    written = os.environ.get("STREAMRUN_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    if not re.fullmatch(r"\d+(\.\d+)?", written):
        raise Mistake(f"STREAMRUN_CACHE_GB should be a number of gigabytes, not '{written}'.")
    return float(written) * 1e9


def is_writable() -> bool:
    """Makes the cache's folder if there is none."""
    with suppress(OSError):
        folder().mkdir(0o700, parents=True, exist_ok=True)  # it holds copies of the user's data
    return folder().is_dir() and os.access(folder(), os.W_OK)


@contextmanager
def in_memory() -> Iterator[None]:
    """Keeps results that are too small for the disk in memory, so that many experiments in one process share them."""
    token = memory.set({})
    try:
        yield
    finally:
        memory.reset(token)


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def entry(kind: str, key: str, fill: Callable[[Path], None]) -> Path:
    """The entry's folder. If there is none yet, `fill` writes its files into an empty one, while other runs wait."""
    final = folder() / kind / key
    if final.is_dir():
        with suppress(OSError):
            os.utime(final)
        return final
    partial = _unfinished(final)
    try:
        is_writable()
        final.parent.mkdir(exist_ok=True)
        with _lock(final) as locked:
            if not final.is_dir():
                if locked:  # so no other run is writing these
                    for abandoned in final.parent.glob(f"{key}.*.partial"):
                        remove(abandoned)
                _make_room()
                partial.mkdir()
                fill(partial)
                sync(partial)
                partial.rename(final)
    except OSError as error:
        if not final.is_dir():  # where there are no locks, another run may have been quicker
            advice = "'streamrun cache --clear' empties it, and STREAMRUN_CACHE names another place."
            raise Failure(f"cannot write to the cache in {folder()}: {error.strerror or error}. {advice}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return final


def entries(kind: str) -> list[Entry]:
    """The entries of one kind. Other files are left out, since STREAMRUN_CACHE may name a folder of the user's."""
    found = []
    for path in folder().glob(f"{kind}/*"):
        if re.fullmatch(r"[0-9a-f]{64}(\.[0-9a-f]{8}\.partial)?", path.name):
            with suppress(OSError):  # another run may be removing it
                stats = [inner.stat() for inner in (path, *path.rglob("*"))]
                found.append(Entry(path, sum(stat.st_size for stat in stats), max(stat.st_mtime for stat in stats)))
    return found


def remove(path: Path) -> None:
    """Renames an entry before deleting it, so that no run finds half of one. Runs that have mapped it keep it."""
    with suppress(FileNotFoundError):
        if path.is_dir():
            shutil.rmtree(path.rename(_unfinished(path)), ignore_errors=True)
        else:
            path.unlink()


def _unfinished(path: Path) -> Path:
    return path.with_name(f"{path.name.partition('.')[0]}.{secrets.token_hex(4)}.partial")


def _make_room() -> None:
    """Removes the entries that have gone unused the longest."""
    left = limit()
    computed = [found for kind in COMPUTED for found in entries(kind)]
    for found in sorted(computed, key=lambda found: found.used, reverse=True):
        left -= found.size
        if left < 0 and time.time() - found.used > IN_USE_SECONDS:
            remove(found.path)


@contextmanager
def _lock(final: Path) -> Iterator[bool]:
    """Waits for any other run that makes this entry, and yields whether the lock is held.

    It only saves work. Where the system has no locks, the rename alone keeps runs safe.
    """
    try:
        import fcntl
    except ImportError:
        yield False
        return
    lock = final.with_suffix(".lock")
    locked = False
    with lock.open("w") as stream:
        with suppress(OSError):
            try:
                fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                with progress.task("Waiting for another run that prepares the same data", None):
                    fcntl.flock(stream, fcntl.LOCK_EX)
            locked = os.fstat(stream.fileno()).st_nlink > 0  # one that its last holder removed keeps nobody out
        try:
            yield locked
        finally:
            lock.unlink(missing_ok=True)


def sync(partial: Path) -> None:
    """Flushes an entry's files to disk. Otherwise a power cut could leave zeros under the final name."""
    files = [file for file in partial.rglob("*") if file.is_file()]
    if len(files) > 100 and hasattr(os, "sync"):
        os.sync()
        return
    for file in files:
        with file.open("rb+") as stream:
            os.fsync(stream.fileno())
