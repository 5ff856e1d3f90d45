"""Finds a class or function by name: built in, offered through an entry point, or in the user's own module."""

import importlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

from streamrun.errors import Mistake, suggest

_BESIDE_A_CONFIG = "__streamrun_local__"  # the attribute that marks a module imported from a config's folder


class Catalog:
    """The names that `package`'s modules list in `__all__`, in snake case, and the entry points of that group."""

    def __init__(self, package: str, noun: str, folders: Sequence[Path] = ()) -> None:
        self.package, self.noun, self.folders = package, noun, list(folders)
        self.local_files: dict[Path, Path] = {}  # each file imported from `folders`, by its path inside its folder
        self._modules: dict[str, ModuleType] = {}

    @cached_property
    def built_in(self) -> dict[str, Any]:
        package = importlib.import_module(self.package)
        found = {}
        for info in pkgutil.walk_packages(package.__path__, f"{self.package}."):
            module = importlib.import_module(info.name)
            for name in getattr(module, "__all__", ()):
                found[_snake_case(name)] = getattr(module, name)
        return found

    @cached_property
    def entry_points(self) -> dict[str, Any]:
        from importlib.metadata import entry_points  # slow, and seldom needed

        return {point.name: point for point in entry_points(group=self.package)}

    def names(self) -> list[str]:
        return list(self.built_in | self.entry_points)

    def find(self, name: str) -> Any:
        if name.lower() in self.built_in:
            return self.built_in[name.lower()]
        module_name, _, attribute = name.rpartition(".")
        if not module_name and name not in self.entry_points:
            raise Mistake(f"no {self.noun} is named '{name}'.{suggest(name, self.names())}")
        try:
            if not module_name:
                return self.entry_points[name].load()
            module = self._import(module_name)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
                raise Mistake(f"no module '{module_name}' lies beside the config or is installed.") from None
            raise Mistake(f"importing '{name}' failed: {describe(error)}") from None
        if not callable(getattr(module, attribute, None)):
            public = [other for other in dir(module) if not other.startswith("_") and other != attribute]
            raise Mistake(f"'{module_name}' has no class or function '{attribute}'.{suggest(attribute, public)}")
        return getattr(module, attribute)

    def _import(self, name: str) -> ModuleType:
        # Another experiment in this process may have had a different module of the same name beside its config.
        for other, module in list(sys.modules.items()):
            if _BESIDE_A_CONFIG in getattr(module, "__dict__", ()):
                del sys.modules[other]
        sys.modules.update(self._modules)
        imported_before = set(sys.modules)
        search_path = sys.path
        sys.path = [*map(str, self.folders), *search_path]
        try:
            importlib.invalidate_caches()
            return importlib.import_module(name)
        finally:
            sys.path = search_path
            for new in sys.modules.keys() - imported_before:
                self._note_if_local(new, sys.modules[new])

    def _note_if_local(self, name: str, module: ModuleType) -> None:
        # Through __dict__, since a lazy module imports more on any attribute access.
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        for folder in self.folders:
            stem = folder.joinpath(*name.split("."))
            if file.parent / file.stem in (stem, stem / "__init__"):
                setattr(module, _BESIDE_A_CONFIG, True)
                self._modules[name] = module
                self.local_files[file.relative_to(folder)] = file


def users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The part of a traceback that lies outside streamrun, torch and the import system."""
    roots = [Path(__file__).parent, *map(Path, getattr(sys.modules.get("torch"), "__path__", ()))]
    return [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "importlib" not in frame.filename and not any(Path(frame.filename).is_relative_to(root) for root in roots)
    ]


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's code that it passed."""
    frames = users_frames(error)
    where = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{where}"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
