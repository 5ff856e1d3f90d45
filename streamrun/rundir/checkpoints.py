"""A checkpoint is one safetensors file: tensors, and JSON for the rest. It carries its own SHA-256."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from streamrun.errors import Mistake, shown

FROZEN = "frozen.safetensors"  # weights that never change are written once, beside the checkpoints

_MARK = b"sha256:"
_BLANK = b"0" * 64
_TENSOR = "#tensor"


def pack(weights: dict[str, Any], state: dict[str, Any]) -> bytes:
    """A snapshot that later steps cannot change. `state` may hold tensors at any depth."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    state = state | {"extra_state": {name: value for name, value in weights.items() if name not in tensors}}

    def refer(tensor: Tensor) -> dict[str, str]:
        tensors[name := f"#{len(tensors)}"] = tensor
        return {_TENSOR: name}

    text = json.dumps({"checksum": (_MARK + _BLANK).decode(), **state}, default=refer)
    return safetensors.torch.save(dict(zip(tensors, _apart(tensors.values()), strict=True)), {"streamrun": text})


def _apart(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """safetensors takes only packed tensors that share no memory. The others are copied."""
    seen = set()
    for tensor in tensors:
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        yield tensor.clone() if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes else tensor
        seen.add(storage.data_ptr())


def with_checksum(content: bytes) -> bytes:
    """Fills in the checksum, which is that of the content with zeros in its place."""
    return content.replace(_MARK + _BLANK, _MARK + hashlib.sha256(content).hexdigest().encode(), 1)


def read_checked(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise Mistake(f"cannot read {shown(path)}: {error.strerror}.") from None
    start = content.find(_MARK) + len(_MARK)
    digest = hashlib.sha256(content[:start] + _BLANK)
    digest.update(memoryview(content)[start + len(_BLANK) :])
    if digest.hexdigest().encode() != content[start : start + len(_BLANK)]:
        raise Mistake(f"{shown(path)} fails its checksum: it is damaged, or streamrun did not write it.")
    return content


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights, frozen ones included, and the rest."""
    weights, state = unpack(read_checked(path))
    return (read(path.with_name(FROZEN))[0] if state.get("frozen") else {}) | weights, state


def unpack(content: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    tensors = safetensors.torch.load(content)
    state = json.loads(
        header["__metadata__"]["streamrun"], object_hook=lambda o: tensors.pop(o[_TENSOR]) if _TENSOR in o else o
    )
    return tensors | state.pop("extra_state"), state


def pack_json(value: dict[str, Any]) -> bytes:
    return json.dumps({"checksum": (_MARK + _BLANK).decode(), **value}).encode()
