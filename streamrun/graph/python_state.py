"""Finds what a component keeps in Python between calls. Neither a replayed step nor a cached result would follow it."""

import gc
import io
import logging
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodDescriptorType,
    ModuleType,
)
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Result = TypeVar("Result")

_MOST_OBJECTS = 20_000  # several times what a large transformer has
_LARGEST_ARRAY = 2**24  # bytes
_TOO_MUCH = "holds too much data in Python to tell whether it changes"

_VALUES = {bool, int, float, complex, str, bytes, type(None)}
_CONTAINERS = (dict, list, tuple, set, deque)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_KNOWN_BY_IDENTITY = (
    type,
    ModuleType,
    BuiltinFunctionType,
    MethodDescriptorType,
    np.ufunc,
    torch.dtype,
    torch.device,
    torch.memory_format,
)
# Their objects are looked into, and their own globals are not.
_LIBRARIES = sys.stdlib_module_names | {"torch", "numpy", "streamrun"}


class CodeRun:
    """The Python functions that some calls have run, each with its globals."""

    def __init__(self) -> None:
        self.functions: dict[CodeType, dict[str, Any]] = {}

    def watch(self, call: Callable[[], Result], on_c_call: Callable[[FrameType, Any], None] | None = None) -> Result:
        """Python has room for one profiler and cannot put every kind back. So under another, this sees nothing."""

        def note(frame: FrameType, event: str, called: Any) -> None:
            if event == "call" and not _is_library(frame.f_globals.get("__name__")):
                self.functions[frame.f_code] = frame.f_globals
            elif event == "c_call" and on_c_call:
                on_c_call(frame, called)

        if sys.getprofile():
            return call()
        was_collecting = gc.isenabled()
        gc.disable()  # a collection would run other code, such as finalizers, in the middle of the call
        sys.setprofile(note)
        try:
            return call()
        finally:
            sys.setprofile(None)
            if was_collecting:
                gc.enable()


class PythonState:
    """A snapshot of what some components can reach: attributes, containers, closures, and the globals of their code.

    The values in tensors are not part of it, since a replay does follow those.
    """

    def __init__(self, components: Iterable[Any], functions: dict[CodeType, dict[str, Any]]) -> None:
        """`functions` are those of a `CodeRun` of the components."""
        self._components, self._functions = list(components), dict(functions)
        self._names = sorted({name for code in functions for name in code.co_names})
        self.tensors: list[Tensor] = []
        self.blind_spot: str | None = None  # why it may have missed something
        self._values: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())]
        self._walk([*self._components, *self._globals()])
        self._storage = [(id(tensor), _address(tensor), tensor.requires_grad) for tensor in self.tensors]

    def again(self) -> "PythonState":
        """A snapshot of the same things, as they are now."""
        return PythonState(self._components, self._functions)

    def has_other_values(self, earlier: "PythonState") -> bool:
        return self._values != earlier._values

    def change_since(self, earlier: "PythonState") -> str | None:
        """What the components have done meanwhile that a replay would not repeat, if anything."""
        if self.has_other_values(earlier):
            return "keeps state or draws random numbers in Python"
        if self._storage != earlier._storage:
            return "replaces a tensor that it keeps, in place of changing it with copy_(), or sets its requires_grad"
        return self.blind_spot

    def _globals(self) -> Iterator[Any]:
        """What the code names: its globals, and modules that it may import as it runs."""
        for code, own_globals in self._functions.items():
            yield sys.modules.get(own_globals.get("__package__") or "")
            for name in code.co_names:
                yield own_globals.get(name, sys.modules.get(name))

    def _walk(self, pending: list[Any]) -> None:
        numbers: dict[int, int] = {}  # of the objects met, by id. `pending` holds them, so no id is used twice.
        for found in pending:
            if type(found) in _VALUES:
                self._values.append(repr(found) if isinstance(found, float) else found)  # NaN differs from itself
            elif type(found) in (dict, OrderedDict, set, tuple) and not found:  # a module has a dozen of these
                self._values.append(())
            elif id(found) in numbers:
                self._values.append((numbers[id(found)],))
            elif len(numbers) == _MOST_OBJECTS:
                self.blind_spot = _TOO_MUCH
                return
            else:
                numbers[id(found)] = len(numbers)
                self._values.append(_identity(found))
                if not self._note_whole(found):
                    pending += self._parts_of(found)

    def _note_whole(self, found: Any) -> bool:
        """Notes an object that is not looked into, and returns whether it is one."""
        if isinstance(found, Tensor):
            self.tensors.append(found)
        elif isinstance(found, np.ndarray | np.generic):
            if found.nbytes > _LARGEST_ARRAY:
                self.blind_spot = _TOO_MUCH
            else:
                self._values.append(hash(found.tobytes()))
        elif isinstance(found, torch.Generator):
            self._values.append(found.get_state().numpy().tobytes())
        elif isinstance(found, torch.jit.ScriptModule):
            self.blind_spot = "is TorchScript, whose attributes cannot be watched"
        elif isinstance(found, io.IOBase | logging.Logger | CodeType):
            pass
        elif isinstance(found, random.SystemRandom | Iterator) and not isinstance(found, GeneratorType):
            self._values.append(object())  # Python does not show its state, so it always counts as changed
        elif isinstance(found, _GENERATORS):
            self._values.append(pickle.dumps(found))
        else:
            return False
        return True

    def _parts_of(self, found: Any) -> list[Any]:
        if isinstance(found, ModuleType):
            names = [] if _is_library(found.__name__) else self._names
            return [vars(found)[name] for name in names if name in vars(found)]
        if isinstance(found, FunctionType):
            return [found.__closure__, found.__defaults__, found.__kwdefaults__, vars(found)]
        if isinstance(found, type):
            own = [base for base in found.__mro__ if not _is_library(base.__module__)]
            return [value for base in own for name, value in vars(base).items() if name != "__slotnames__"]
        if isinstance(found, GeneratorType):
            return [found.gi_frame.f_lasti if found.gi_frame else None, *gc.get_referents(found)]
        # Python makes this dict on first use, which would otherwise look like a change.
        attributes = vars(found) if hasattr(found, "__dict__") else {}
        if not isinstance(found, _CONTAINERS):
            return gc.get_referents(found)
        items = [*found.keys(), *found.values()] if isinstance(found, dict) else list(found)
        if _VALUES.issuperset(map(type, items)):  # such as a vocabulary, which is quicker to take at once
            self._values.append(items)
            return [attributes]
        return [len(items), attributes, *items]


def _identity(found: Any) -> Any:
    """What tells an object from another with the same parts: mostly its type, and for code the object itself."""
    if isinstance(found, FunctionType):
        return found.__code__
    return found if isinstance(found, _KNOWN_BY_IDENTITY) else type(found)


def _is_library(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def _address(tensor: Tensor) -> int | None:
    try:
        return tensor.data_ptr()
    except (RuntimeError, ValueError):  # it is sparse, or a lazy layer's
        return None
