"""From what a split names to files on disk."""

import glob
import gzip
import hashlib
import os
from pathlib import Path
from typing import IO, cast

from streamrun.config.tree import Text
from streamrun.config.values import resolve_path
from streamrun.errors import Mistake, suggest

BUILT_IN = {"builtin:digits": Path(__file__).with_name("digits.npz")}


def anchored(name: Text) -> str:
    """The name as a saved config holds it: the same files from any working directory."""
    return str(name) if name.startswith("builtin:") else str(resolve_path(name))


def expand(name: str) -> list[Path]:
    """The files that an anchored name stands for, in a fixed order."""
    if name.startswith("builtin:"):
        if name not in BUILT_IN:
            raise Mistake(f"no data set is built in as '{name}'.{suggest(name, BUILT_IN)}")
        return [BUILT_IN[name]]
    if found := [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True)):
        return [Path(file) for file in found]
    raise Mistake(f"there is no file {name}")


def open_bytes(file: Path) -> IO[bytes]:
    return cast(IO[bytes], gzip.open(file)) if file.suffix.lower() == ".gz" else file.open("rb")


def fingerprint(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
