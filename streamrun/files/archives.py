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

from streamrun.errors import Mistake, mistake_at
from streamrun.files import cache
from streamrun.files.fingerprints import fingerprint

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_RATIO = 200
ALWAYS_ALLOWED_BYTES = 2**28
MAX_DEPTH = 64

_DISK_BLOCK = 4096  # what even an empty file or a folder takes on disk
_TAR_METADATA_TYPES = (b"x", b"X", b"g", b"L", b"K")  # pax attributes and GNU long names
_DAMAGE = (  # what unpacking raises on a damaged or encrypted archive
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
    FileExistsError,
    NotADirectoryError,
    IsADirectoryError,
)


class _Member(NamedTuple):
    name: str
    size: int
    is_plain: bool  # a file or a folder, and no link or device
    open: Callable[[], Any] | None  # None for a folder


class _BoundedInfo(tarfile.TarInfo):
    """tarfile reads a member's long name or attributes into memory, however large the header says they are."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # the method that tarfile offers to subclasses
        if self.size < 0 or (self.type in _TAR_METADATA_TYPES and self.size > 2**20):
            raise ValueError("a header has an impossible size")
        return super()._proc_member(tar)  # type: ignore[misc]


def is_archive(file: Path) -> bool:
    return file.name.lower().endswith(ENDINGS) and file.is_file()


def unpacked(archive: Path) -> Path:
    """The folder of an archive's files."""
    return cache.entry("unpacked", fingerprint(archive), partial(_unpack, archive)) / "files"


def _unpack(archive: Path, entry: Path) -> None:
    try:
        _extract(archive, entry / "files")
    except _DAMAGE as error:
        lines = str(error).splitlines()
        reason = lines[0].rstrip(":") if lines else "cut short"
        raise _refusal(archive, f"it is damaged or encrypted ({reason})") from None
    except OSError as error:
        if error.errno not in (None, errno.EINVAL, errno.ENAMETOOLONG):  # the disk's fault
            raise
        raise _refusal(archive, f"it is damaged ({error})") from None


def _extract(archive: Path, root: Path) -> None:
    """One set of checks serves zip and tar. tarfile's own filter would let links through, and bounds no size."""
    root.mkdir()
    limit = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size)
    total = 0
    for member in _members(archive):
        path = PurePosixPath(member.name.replace("\\", "/"))
        if _leaves_its_folder(path):
            raise _refusal(archive, f"'{member.name:.200}' would land outside its folder")
        if not member.is_plain:
            raise _refusal(archive, f"'{member.name:.200}' is a link or a device, not a file")
        if len(path.parts) > MAX_DEPTH:
            raise _refusal(archive, f"it nests more than {MAX_DEPTH} folders")
        target = root.joinpath(*path.parts)
        new_entries = 1 if target.parent.is_dir() else len(path.parts)
        total += member.size + _DISK_BLOCK * new_entries
        if total > limit:
            raise _refusal(archive, f"it would grow past {limit / 1e6:,.0f} MB. If you trust it, unpack it yourself")
        if member.open and not path.is_relative_to("__MACOSX"):
            target.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as content, target.open("wb") as stream:
                shutil.copyfileobj(content, stream, 2**20)


def _leaves_its_folder(path: PurePosixPath) -> bool:
    has_drive = bool(path.parts and PureWindowsPath(path.parts[0]).drive)
    return path.is_absolute() or has_drive or ".." in path.parts


def _refusal(archive: Path, reason: str) -> Mistake:
    return mistake_at(archive, None, f"is not unpacked: {reason}.")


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
