"""The result of a pass over data: mapped from the cache if it is large, and held in memory if not."""

import io
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from streamrun.errors import Failure
from streamrun.files import cache

LARGE_BYTES = 2**25

Open = Callable[[str], IO[bytes]]  # a new part, by name
Make = Callable[[Open], Any]  # writes the parts, and returns facts that JSON can hold


class Bundle(NamedTuple):
    facts: Any
    parts: dict[str, np.ndarray]  # bytes, which nobody may write to


def cached_arrays(kind: str, key: Callable[[], str] | None, make: Make, large: bool) -> Bundle:
    """What `make` writes, mapped from the cache if the data is `large` and has a key.

    `key` is a function, so that small data never pays for hashing its files.
    """
    if key is None:
        return _held(make)
    if large and (cache.is_writable() or (cache.folder() / kind / key()).is_dir()):
        return _mapped(kind, key(), make)
    memory = cache.memory.get()
    if memory is None:
        return _held(make)
    name = f"{kind}/{key()}"
    if name not in memory:
        memory[name] = _held(make)
    found: Bundle = memory[name]
    return found


def _held(make: Make) -> Bundle:
    streams: dict[str, io.BytesIO] = {}
    facts = make(lambda name: streams.setdefault(name, io.BytesIO()))
    return Bundle(facts, {name: np.frombuffer(stream.getbuffer(), np.uint8) for name, stream in streams.items()})


def _mapped(kind: str, key: str, make: Make) -> Bundle:
    def fill(entry: Path) -> None:
        with ExitStack() as files:
            facts = make(lambda name: files.enter_context((entry / name).open("wb")))
        sizes = {file.name: file.stat().st_size for file in entry.iterdir()}
        (entry / "facts.json").write_text(json.dumps({"facts": facts, "sizes": sizes}))

    for _ in range(2):  # an entry that is cut short, or that was just removed, is made again
        entry = cache.entry(kind, key, fill)
        with suppress(FileNotFoundError, ValueError):
            saved = json.loads((entry / "facts.json").read_text())
            return Bundle(saved["facts"], {name: _map(entry / name, size) for name, size in saved["sizes"].items()})
        cache.remove(entry)
    raise Failure(f"cannot read back what was written to the cache in {cache.folder()}.")


def _map(file: Path, size: int) -> np.ndarray:
    if not size:  # an empty file cannot be mapped
        return np.empty(0, np.uint8)
    return np.asarray(np.memmap(file, np.uint8, "r", shape=size))
