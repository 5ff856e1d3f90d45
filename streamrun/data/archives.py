"""Unpacks zip and tar archives into the cache: plain files only, all inside one folder, and of a bounded size."""

import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from stat import S_ISLNK
from typing import Any, NamedTuple

from streamrun.config.tree import shown
from streamrun.data import cache
from streamrun.data.fingerprints import fingerprint
from streamrun.errors import Mistake, Problem

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_RATIO = 200
ALWAYS_ALLOWED_BYTES = 2**28
MAX_DEPTH = 64

_BLOCK = 4096  # what even an empty file or a folder takes on disk
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


class _Member(NamedTuple):
    name: str
    size: int
    is_plain: bool
    open: Callable[[], Any]


def is_archive(file: Path) -> bool:
    return file.name.lower().endswith(ENDINGS) and file.is_file()


def unpacked(archive: Path) -> Path:
    """The folder of an archive's files."""
    return cache.entry("unpacked", fingerprint(archive), partial(_unpack, archive)).joinpath("files")


def _unpack(archive: Path, entry: Path) -> None:
    (root := entry / "files").mkdir()
    left = limit = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size)

    def refuse(reason: str) -> Mistake:
        return Mistake(Problem(f"is not unpacked: {reason}.", shown(archive)))

    try:
        for member in _members(archive):
            parts = PurePosixPath(name := member.name.replace("\\", "/")).parts
            if name.startswith("/") or ".." in parts or any(PureWindowsPath(part).drive for part in parts[:1]):
                raise refuse(f"'{member.name:.200}' would land outside its folder")
            if not member.is_plain:
                raise refuse(f"'{member.name:.200}' is a link or a device, not a file")
            if len(parts) > MAX_DEPTH:
                raise refuse(f"it nests more than {MAX_DEPTH} folders")
            target = root.joinpath(*parts)
            if (left := left - member.size - _BLOCK * (1 if target.parent.is_dir() else len(parts))) < 0:
                raise refuse(f"it would grow past {limit / 1e6:,.0f} MB. If you trust it, unpack it yourself")
            if parts[:1] != ("__MACOSX",):
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as content, target.open("wb") as stream:
                    shutil.copyfileobj(content, stream, 2**20)
    except (*_DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise refuse(f"it is damaged or encrypted ({str(error).splitlines()[0].rstrip(':')})") from None
    except OSError as error:
        if error.errno:  # the disk's fault, and not the decompressor's
            raise
        raise refuse(f"it is damaged ({error})") from None


def _members(archive: Path) -> Iterator[_Member]:
    """Neither library reads past the size that a member states."""
    if archive.suffix.lower() == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for info in zipped.infolist():
                if not info.is_dir():
                    is_link = S_ISLNK(info.external_attr >> 16)
                    yield _Member(info.filename, info.file_size, not is_link, partial(zipped.open, info))
        return
    with tarfile.open(archive) as tar:
        for item in tar:
            if not item.isdir():
                yield _Member(item.name, item.size, item.isfile(), partial(tar.extractfile, item))
        tar.fileobj.read(2**20)  # the checksum of a compressed stream comes after the last member
