"""The random state of torch, NumPy and Python, any of which a component may draw from."""

import random
from typing import Any

import numpy as np
import torch

from streamrun.seeds import generator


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


def _torch_generators(device: torch.device) -> dict[str, torch.Generator]:
    on_gpu = {"cuda": torch.cuda.default_generators[device.index]} if device.type == "cuda" else {}
    return {"cpu": torch.default_generator} | on_gpu
