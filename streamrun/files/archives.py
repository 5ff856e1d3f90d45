"""Unpacks zip and tar archives into the cache: plain files only, all inside one folder, and of a bounded size."""

import errno
import lzma
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from stat import S_ISLNK
from typing import Any, NamedTuple

from streamrun.errors import Mistake, Problem, shown
from streamrun.files import cache
from streamrun.files.fingerprints import fingerprint

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_RATIO = 200
ALWAYS_ALLOWED_BYTES = 2**28
MAX_DEPTH = 64

_BLOCK = 4096  # what even an empty file or a folder takes on disk
_DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    struct.error,
    OverflowError,
    IndexError,  # zipfile, on an empty name
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
)


class _Member(NamedTuple):
    name: str
    size: int
    is_plain: bool
    open: Callable[[], Any] | None  # None for a folder


class _BoundedInfo(tarfile.TarInfo):
    """tarfile reads a member's long name or attributes into memory, however large the header says they are."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # the method that tarfile offers to subclasses
        if self.size < 0 or (self.type in (b"x", b"X", b"g", b"L", b"K") and self.size > 2**20):
            raise ValueError("a header has an impossible size")
        return super()._proc_member(tar)  # type: ignore[misc]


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
            if member.open and parts[:1] != ("__MACOSX",):
                target.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as content, target.open("wb") as stream:
                    shutil.copyfileobj(content, stream, 2**20)
    except (*_DAMAGE, FileExistsError, NotADirectoryError, IsADirectoryError) as error:
        raise refuse(f"it is damaged or encrypted ({[*str(error).splitlines(), 'cut short'][0].rstrip(':')})") from None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL, errno.ENAMETOOLONG):  # the disk's fault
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
    with tarfile.open(archive, tarinfo=_BoundedInfo) as tar:
        for item in tar:
            content = None if item.isdir() else partial(tar.extractfile, item)
            yield _Member(item.name, item.size, item.isfile() or item.isdir(), content)
        tar.fileobj.read(2**20)  # the checksum of a compressed stream comes after the last member
