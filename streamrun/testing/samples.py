"""The small data set, and the streams made of it, that a component under test can be wired to."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamrun.formats.arrow import as_sequences, from_numpy

ROWS = 12

STREAMS = {
    "target": {"type": "labels", "inputs": "category"},
    "logits": {"type": "mlp", "inputs": "vector", "size": "target"},
    "quantity": {"type": "numbers", "inputs": "number"},
    "estimate": {"type": "mlp", "inputs": "vector", "size": "quantity"},
    "tokens": {"type": "tokens", "inputs": "text"},
    "step_target": {"type": "labels", "inputs": "tags"},
    "step_logits": {"type": "mlp", "inputs": "steps", "size": "step_target"},
}


def columns() -> dict[str, pa.Array]:
    random = np.random.default_rng(0)
    lengths = np.array([3, 1, 7, 2, 5, 4, 9, 1, 6, 2, 3, 8])
    words = ["the", "red", "fox", "sees", "a", "slow", "river", "and", "runs"]

    def floats(*shape: int) -> pa.Array:
        return from_numpy(random.normal(size=shape).astype(np.float32))

    return {
        "number": floats(ROWS),
        "flag": pa.array(np.arange(ROWS) % 3 == 1),
        "category": pa.array([("ash", "elm", "oak")[row % 3] for row in random.permutation(ROWS)]),
        "text": pa.array([" ".join(random.choice(words, length)) for length in lengths]),
        "vector": floats(ROWS, 8),
        "other_vector": floats(ROWS, 8),
        "steps": as_sequences(floats(lengths.sum(), 8), lengths),
        "tags": as_sequences(pa.array(random.choice(["B", "I", "O"], lengths.sum())), lengths),
        "maps": floats(ROWS, 3, 8, 8),
        "pixels": from_numpy(random.integers(256, size=(ROWS, 8, 8, 3), dtype=np.uint8)),
    }


def with_their_streams(pipeline: Mapping[str, Any]) -> dict[str, Any]:
    """The pipeline, with those of `STREAMS` that it names."""
    result = dict(pipeline)
    for name in reversed(STREAMS):  # each uses only those before it
        if name not in result and _mentions(list(result.values()), name):
            result[name] = STREAMS[name]
    return result


def _mentions(setting: Any, stream: str) -> bool:
    """Whether the name is a value anywhere in the setting, other than as a component's `type`."""
    if isinstance(setting, Mapping):
        return any(_mentions(value, stream) for key, value in setting.items() if key != "type")
    if isinstance(setting, list | tuple):
        return any(_mentions(value, stream) for value in setting)
    return isinstance(setting, str) and setting == stream
