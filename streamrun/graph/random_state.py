"""The random state of torch, NumPy and Python, any of which a component may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from streamrun.seeds import generator

_CPU = torch.device("cpu")


def seed_all(device: torch.device, seed: int, *purpose: str | int) -> None:
    number = int(generator(seed, *purpose).integers(2**32))
    random.seed(number)
    np.random.seed(number)
    for source in _torch_generators(device).values():
        source.manual_seed(number)


def get_state(device: torch.device) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    numpy_state: Any = np.random.get_state()
    return {
        "python": [version, torch.from_numpy(np.array(words, np.int64)), gauss],
        "numpy": [numpy_state[0], torch.from_numpy(numpy_state[1].astype(np.int64)), *numpy_state[2:]],
        **{kind: source.get_state() for kind, source in _torch_generators(device).items()},
    }


def set_state(device: torch.device, state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    name, key, *rest = state["numpy"]
    np.random.set_state((name, key.numpy().astype(np.uint32), *rest))
    for kind, source in _torch_generators(device).items():
        if kind in state:
            source.set_state(state[kind])


@contextmanager
def preserved(device: torch.device = _CPU) -> Iterator[None]:
    """Whatever the block draws or seeds, the random state is as before when it ends."""
    state = get_state(device)
    try:
        yield
    finally:
        set_state(device, state)


def device_generator(device: torch.device) -> torch.Generator:
    """The one that torch draws from on this device."""
    return _torch_generators(device)[device.type]


def _torch_generators(device: torch.device) -> dict[str, torch.Generator]:
    generators = {"cpu": torch.default_generator}
    if device.type == "cuda":
        torch.cuda.init()  # until then, torch has made no generators for it
        generators["cuda"] = torch.cuda.default_generators[device.index]
    return generators
