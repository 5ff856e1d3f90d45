"""The golden file: an npz with an array for each `batch/stream/part`, and JSON in `header`."""

import io
import json
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from urllib.parse import quote, unquote

import numpy as np

from streamrun.errors import Mistake, Problem, shown
from streamrun.files.atomic import replacing
from streamrun.tools.golden.parts import Parts
from streamrun.tools.golden.settings import Settings

FORMAT = 1

_UNREADABLE = (OSError, EOFError, KeyError, TypeError, ValueError, RuntimeError, MemoryError, SyntaxError, TokenError)


class Recorded:
    """A golden file that is open for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._members: dict[int, list[str]] = defaultdict(list)
        with self._reading():
            self._archive = zipfile.ZipFile(path)
            header = json.loads(self._array("header.npy").item())
            if header["streamrun_golden"] != FORMAT:
                message = f"it has format {header['streamrun_golden']}, and this streamrun reads format {FORMAT}."
                raise Mistake(Problem(message, shown(path)))
            self.settings = Settings(**header["settings"])
            self.streams, self.batches = [str(name) for name in header["streams"]], int(header["batches"])
            for member in self._archive.namelist():
                if member != "header.npy":
                    self._members[int(member.partition("/")[0])].append(member)

    def batch(self, number: int) -> dict[str, Parts]:
        streams: dict[str, Parts] = {}
        with self._reading():
            for member in self._members[number]:
                _, name, part = member.removesuffix(".npy").split("/")
                streams.setdefault(unquote(name), {})[part] = self._array(member)
        return streams

    def close(self) -> None:
        self._archive.close()

    def _array(self, member: str) -> np.ndarray:
        with self._archive.open(member) as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (*_UNREADABLE, zipfile.BadZipFile, zlib.error):
            message = "this is not a golden file, or it is damaged. It was left alone: delete it, or choose another."
            raise Mistake(Problem(message, shown(self.path))) from None


class Recording:
    """A golden file that is being written."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive, self.batches = archive, 0

    def add(self, streams: dict[str, Parts]) -> None:
        for name, parts in streams.items():
            for part, array in parts.items():
                self.write(f"{self.batches}/{quote(name, safe=' ')}/{part}", array)
        self.batches += 1

    def write(self, name: str, array: np.ndarray) -> None:
        member = zipfile.ZipInfo(f"{name}.npy")  # with a fixed date, so that the same batches make the same file
        content = io.BytesIO()
        np.lib.format.write_array(content, array, allow_pickle=False)
        self._archive.writestr(member, content.getvalue(), zipfile.ZIP_DEFLATED, compresslevel=1)


@contextmanager
def recording(path: Path, settings: Settings, streams: list[str]) -> Iterator[Recording]:
    with replacing(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        written = Recording(archive)
        yield written
        given = settings.model_dump(exclude_defaults=True)
        header = {"streamrun_golden": FORMAT, "settings": given, "streams": streams, "batches": written.batches}
        written.write("header", np.array(json.dumps(header)))
