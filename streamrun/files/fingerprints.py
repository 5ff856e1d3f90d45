"""Digests of what files and folders hold."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from streamrun.errors import Failure
from streamrun.files import cache
from streamrun.files.atomic import replacing

REMEMBER_FROM_BYTES = 2**22
SETTLED_SECONDS = 2.0  # a file that changes twice within one tick of a coarse clock keeps its times


def files_in(folder: Path) -> list[Path]:
    """The files under a folder that are not hidden, in a fixed order. A linked folder is entered once."""
    found, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return [file for file in found if file.is_file()]


def fingerprint(path: Path) -> str:
    """A file's sha256. A folder's covers the names and the content of its files."""
    if not path.is_dir():
        return _remembered([path])
    files = files_in(path)
    return cache.key_of([file.relative_to(path).as_posix() for file in files], _remembered(files))


def fingerprint_all(paths: Iterable[Path | str]) -> str:
    """One digest of many files, in this order. One that is absent counts as such."""
    paths = list(paths)
    present = bytes(map(os.path.isfile, paths))
    return cache.key_of(present.hex(), _remembered(list(itertools.compress(paths, present))))


def fingerprint_options(values: Iterable[Any]) -> str:
    """One digest of the files that a reader's or a component's parameters name."""
    paths = []
    for value in values:
        items = value if isinstance(value, list | tuple) else [value]
        paths += [item for item in items if isinstance(item, Path)]
    return fingerprint_all(paths)


def change_stamps(stats: Iterable[os.stat_result]) -> list[tuple[int, ...]]:
    """For each file, numbers of which at least one changes whenever the file does."""
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats]


def _remembered(files: Sequence[Path | str]) -> str:
    """The files' digest. That of large files is noted in the cache, and serves until one of them changes."""
    stats = [os.stat(file) for file in files]
    settled = all(time.time() - max(stat.st_mtime, stat.st_ctime) > SETTLED_SECONDS for stat in stats)
    if not settled or sum(stat.st_size + 4096 for stat in stats) < REMEMBER_FROM_BYTES:
        return _digest(files)
    note = cache.folder() / "fingerprints" / cache.key_of([str(file) for file in files], change_stamps(stats))
    with suppress(OSError, ValueError):
        known = bytes.fromhex(note.read_text())
        if len(known) == 32:
            return known.hex()
    digest = _digest(files)
    if cache.is_writable():
        with suppress(Failure), replacing(note, sync=False) as stream:
            stream.write(digest.encode())
    return digest


def _digest(files: Sequence[Path | str]) -> str:
    digests = []
    for file in files:
        with open(file, "rb") as stream:
            digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
    return digests[0] if len(digests) == 1 else cache.key_of(digests)
