"""From what a split names to files on disk."""

import glob
import gzip
import re
import shutil
import sys
from pathlib import Path
from typing import IO, cast

from streamrun.config.tree import Text
from streamrun.config.values import resolve_path
from streamrun.errors import STANDARD_INPUT, Mistake, nearest, shown, suggest
from streamrun.files import downloads
from streamrun.files.archives import is_archive, unpacked
from streamrun.files.fingerprints import files_in

BUILT_IN = {"builtin:digits": Path(__file__).with_name("digits.npz")}

_SHARDS = re.compile(r"(.*)@(\d{1,5})(\.[^/@]*)?")


def anchored(name: Text) -> str:
    """The name as a saved config holds it: the same files from any working directory."""
    if downloads.is_url(name):
        downloads.parse(name)
    elif name != "-" and not name.startswith("builtin:"):
        return str(resolve_path(name))
    return str(name)


def base_name(name: str) -> str:
    """The last part of an anchored name, without looking at any file."""
    if downloads.is_url(name):
        url, _, inside = downloads.parse(name)
        name = inside or downloads.file_name(url)
    return Path(name).name


def expand(name: str, folders: bool = False) -> list[Path]:
    """The files that an anchored name stands for, in a fixed order. With `folders`, an archive counts as one."""
    found = matches(name)
    if folders:
        return [unpacked(path) if is_archive(path) else path for path in found]
    files = [_only_file(path) if is_archive(path) else path for path in found if not path.is_dir()]
    if files:
        return files
    raise Mistake(
        f"{shown(found[0])} is a folder. Name the files in it, as in {base_name(name)}/*{_suffix_in(found[0])}"
    )


def matches(name: str) -> list[Path]:
    """All that a name stands for, files and folders alike."""
    if name.startswith("builtin:"):
        if name not in BUILT_IN:
            raise Mistake(f"no data set is built in as '{name}'.{suggest(name, BUILT_IN)}")
        return [BUILT_IN[name]]
    try:
        if downloads.is_url(name):
            url, sha256, inside = downloads.parse(name)
            return _within(downloads.downloaded(url, sha256), Path(inside).parts, name)
        return _within(Path(Path(name).anchor), Path(name).parts[1:], name)
    except OSError as error:
        raise Mistake(f"cannot read {name}: {error.strerror}.") from None


def is_pattern(name: str) -> bool:
    """Whether a name is a glob."""
    return bool(re.search(r"[*?[]", name.rpartition("#")[2])) and not Path(name).exists()


def spooled(name: str, folder: Path) -> Path:
    """A copy of what can be read only once: standard input, or a pipe."""
    if name == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise Mistake("'-' reads standard input, and nothing is piped to it.")
    copy = folder / (STANDARD_INPUT if name == "-" else Path(name).name)
    with copy.open("wb") as stream:
        if name == "-":
            shutil.copyfileobj(sys.stdin.buffer, stream, 2**20)
        else:
            with open(name, "rb") as pipe:
                shutil.copyfileobj(pipe, stream, 2**20)
    if not copy.stat().st_size:
        raise Mistake(f"{shown(copy)} is empty. It can be read only once.")
    return copy


def is_stream(name: str) -> bool:
    return name == "-" or (not downloads.is_url(name) and (Path(name).is_fifo() or Path(name).is_socket()))


def open_bytes(file: Path) -> IO[bytes]:
    """A file's content, decompressed if its name ends in .gz."""
    if file.suffix.lower() == ".gz":
        return cast(IO[bytes], gzip.open(file))
    return file.open("rb")


def _within(start: Path, parts: tuple[str, ...], name: str) -> list[Path]:
    """The paths that `parts` lead to from `start`. They may enter an archive, and may end in a glob or in shards.

    A part that exists is taken as it is spelt, so a folder may have brackets in its name.
    """
    archive = None
    while parts:
        if is_archive(start):
            archive, start = start, unpacked(start)
        if not (start / parts[0]).exists():
            break
        start, parts = start / parts[0], parts[1:]
    if not parts:
        return [start]
    rest = "/".join(parts)
    shards = _SHARDS.fullmatch(rest)
    if shards:
        return _shards(start, shards[1], int(shards[2]), shards[3] or "")
    found = sorted(glob.glob(rest, root_dir=start, recursive=True))
    if found:
        return [start / file for file in dict.fromkeys(found)]
    neighbours = [path.name for path in start.iterdir()] if start.is_dir() else []
    # The user can list a folder, but cannot so easily look into an archive.
    hint = suggest(parts[0], neighbours) if archive or nearest(parts[0], neighbours) else ""
    raise Mistake(f"there is no file {name}{hint}")


def _shards(folder: Path, stem: str, count: int, ending: str) -> list[Path]:
    files = [folder / f"{stem}-{index:05}-of-{count:05}{ending}" for index in range(count)]
    if not files:
        raise Mistake(f"{stem}@0 names no shard.")
    missing = [file for file in files if not file.exists()]
    if missing:
        others = f" So are {len(missing) - 1:,} more of the {count:,}." if len(missing) > 1 else ""
        raise Mistake(f"the shard {shown(missing[0])} is missing.{others}")
    return files


def _only_file(archive: Path) -> Path:
    root = unpacked(archive)
    files = files_in(root)
    if len(files) == 1:
        return files[0]
    message = f"{archive.name} holds {len(files):,} files."
    if files:
        names = [file.relative_to(root).as_posix() for file in files[:8]]
        if len(files) > 8:
            names.append("...")
        message += f" Add the path of one after a slash: {', '.join(names)}"
    raise Mistake(message)


def _suffix_in(folder: Path) -> str:
    return next((file.suffix for file in sorted(folder.iterdir()) if file.suffix), "")
