"""Finds what a component keeps in Python between calls. Neither a replayed step nor a cached result would follow it."""

import gc
import io
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from types import CodeType, FunctionType, GeneratorType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_MOST_OBJECTS = 100_000  # far past any counter or cache, and short of walking a whole program
_MOST_ITEMS = 2_000  # of one container or array, which may be a whole vocabulary

_VALUES = (bool, int, float, complex, str, bytes, type(None))
_CONTAINERS = (dict, list, tuple, set, deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
# Their objects are looked into, and their own globals are not.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "streamrun"}


class PythonState:
    """A snapshot of all that some components can reach: attributes, containers, closures and globals.

    The values in tensors are not part of it, since a replay does follow those.
    """

    def __init__(self, components: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self._values: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())]
        seen: dict[int, Any] = {}  # it holds the objects too, so that no id is used twice
        pending = list(components)
        for found in pending:  # breadth first, so that the limit cuts off only what lies far away
            if type(found) in _VALUES:
                self._values.append(repr(found) if isinstance(found, float) else found)  # NaN differs from itself
            elif id(found) not in seen and len(seen) < _MOST_OBJECTS:
                seen[id(found)] = found
                pending += self._look_into(found)
        self._storage = [(id(tensor), _address(tensor), tensor.requires_grad) for tensor in self.tensors]

    def has_other_values(self, earlier: "PythonState") -> bool:
        return self._values != earlier._values

    def change_since(self, earlier: "PythonState") -> str | None:
        """What the components have done meanwhile that a replay would not repeat, if anything."""
        if self.has_other_values(earlier):
            return "keeps state or draws random numbers in Python"
        if self._storage != earlier._storage:
            return "replaces a tensor that it keeps, in place of changing it with copy_(), or sets its requires_grad"
        return None

    def _look_into(self, found: Any) -> list[Any]:
        """Notes what the object itself holds, and returns the objects that it leads to."""
        if isinstance(found, Tensor):
            self.tensors.append(found)
            return []
        if isinstance(found, np.ndarray):
            self._values.append(found.flat[:_MOST_ITEMS].tobytes())
            return []
        if isinstance(found, np.generic):
            self._values.append(found.tobytes())
            return []
        if isinstance(found, _GENERATORS):
            self._values.append(pickle.dumps(found))
            return []
        if isinstance(found, ModuleType | CodeType | io.IOBase | logging.Logger):
            return []
        if isinstance(found, FunctionType):
            return _used_by(found)
        if isinstance(found, type):
            own = [base for base in found.__mro__ if not _is_library(base.__module__)]
            return [value for base in own for name, value in vars(base).items() if name != "__slotnames__"]
        if isinstance(found, GeneratorType):
            self._values.append(found.gi_frame.f_lasti if found.gi_frame else None)
        elif isinstance(found, Iterator):
            # Python does not show how far other iterators have come, so one that is kept always counts as changed.
            self._values.append(object())
            return []
        if isinstance(found, _CONTAINERS):
            self._values.append(len(found))
            items = chain.from_iterable(found.items()) if isinstance(found, dict) else found
            return list(islice(items, _MOST_ITEMS))
        if hasattr(found, "__dict__"):
            vars(found)  # Python makes this dict on first use, which would otherwise look like a change
        return gc.get_referents(found)


def _used_by(function: FunctionType) -> list[Any]:
    """Its closure and defaults, and the globals and module attributes that its code names."""
    used: list[Any] = [function.__closure__, function.__defaults__, function.__kwdefaults__, vars(function)]
    if _is_library(function.__globals__.get("__name__")):
        return used
    names = _names_in(function.__code__)
    named = [function.__globals__[name] for name in names if name in function.__globals__]
    for module in [value for value in named if isinstance(value, ModuleType)]:
        if not _is_library(module.__name__):
            named += [vars(module)[name] for name in names if name in vars(module)]
    if "site-packages" in function.__code__.co_filename:  # a package's code leads on to all the rest of it
        named = [value for value in named if type(value) in _VALUES or isinstance(value, _CONTAINERS)]
    return used + named


def _names_in(code: CodeType) -> list[str]:
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _names_in(inner))]


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr()
    except (RuntimeError, ValueError):  # it is sparse, or a lazy layer's
        return None
