"""A checkpoint is one safetensors file: tensors, and JSON for the rest. It carries its own SHA-256."""

import hashlib
import json
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from streamrun.errors import Mistake, shown

FROZEN = "frozen.safetensors"  # weights that never change are written once, beside the checkpoints

_MARK = b"sha256:"
_BLANK = b"0" * 64
_BLANK_CHECKSUM = _MARK + _BLANK
_TENSOR = "#tensor"


def pack(weights: dict[str, Any], state: dict[str, Any]) -> bytes:
    """Serialises a snapshot, which later steps cannot change. `state` may hold tensors at any depth."""
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    extra_state = {name: value for name, value in weights.items() if name not in tensors}

    def store_tensor(tensor: Tensor) -> dict[str, str]:
        name = f"#{len(tensors)}"
        tensors[name] = tensor
        return {_TENSOR: name}

    text = json.dumps({"checksum": _BLANK_CHECKSUM.decode(), **state, "extra_state": extra_state}, default=store_tensor)
    return safetensors.torch.save(_without_shared_memory(tensors), {"streamrun": text})


def _without_shared_memory(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors takes only contiguous tensors that share no memory, so views and tied weights are copied."""
    separate = {}
    seen = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        is_shared = storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone() if is_shared else tensor
        seen.add(storage.data_ptr())
    return separate


def with_checksum(content: bytes) -> bytes:
    """Fills in the checksum, which is that of the content with zeros in its place."""
    return content.replace(_BLANK_CHECKSUM, _MARK + hashlib.sha256(content).hexdigest().encode(), 1)


def read_checked(path: Path) -> bytes:
    """The file's content, once its checksum is verified."""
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
    """Returns the weights, frozen ones included, and the state that was saved with them."""
    weights, state = unpack(read_checked(path))
    if state.get("frozen"):
        frozen_weights, _ = read(path.with_name(FROZEN))
        weights = frozen_weights | weights
    return weights, state


def unpack(content: bytes) -> tuple[dict[str, Any], dict[str, Any]]:
    """The inverse of `pack`."""
    header_size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    tensors = safetensors.torch.load(content)

    def restore_tensor(entry: dict[str, Any]) -> Any:
        return tensors.pop(entry[_TENSOR]) if _TENSOR in entry else entry

    state = json.loads(header["__metadata__"]["streamrun"], object_hook=restore_tensor)
    extra_state = state.pop("extra_state")
    return tensors | extra_state, state


def pack_json(value: dict[str, Any]) -> bytes:
    """JSON with a blank checksum, for `with_checksum` to fill in."""
    return json.dumps({"checksum": _BLANK_CHECKSUM.decode(), **value}).encode()
