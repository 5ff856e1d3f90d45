"""A digest of the code that makes a cached result, so that no result outlives its code."""

import functools
import inspect
import marshal
import secrets
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

import numpy
import PIL
import pyarrow

import streamrun
from streamrun.files.cache import key_of
from streamrun.files.fingerprints import fingerprint_all

_THIS_PROCESS = secrets.token_hex()


def code_version(target: object) -> str:
    """Covers streamrun and its libraries and, for a class or function from elsewhere, the modules around its own."""
    owners = [owner for owner in getattr(target, "__mro__", [target]) if _is_foreign(owner)]
    codes = [code for owner in owners for code in _code_objects(owner)]
    files = {Path(code.co_filename) for code in codes}
    roots = sorted({_root(file) for file in files if file.is_file()})
    return key_of(
        _own_version(),
        f"{getattr(target, '__module__', '')}.{getattr(target, '__qualname__', '')}",
        [marshal.dumps(code, 2).hex() for code in codes],  # its file may have changed since it was imported
        [fingerprint_all(_modules(root)) for root in roots],
        _THIS_PROCESS if owners and not roots else None,  # typed into a notebook
    )


def _code_objects(owner: object) -> Iterator[CodeType]:
    """The code of a function, or of a class's own methods."""
    for member in (owner, *getattr(owner, "__dict__", {}).values()):
        if callable(member):
            function = inspect.unwrap(member)
            if inspect.isfunction(function):
                yield function.__code__


@functools.cache
def _own_version() -> str:
    libraries = [library.__version__ for library in (numpy, pyarrow, PIL)]
    return key_of(sys.version, libraries, fingerprint_all(_modules(Path(streamrun.__file__).parent)))


def _is_foreign(owner: object) -> bool:
    package = str(getattr(owner, "__module__", "")).partition(".")[0]
    return package not in ("streamrun", "torch", "builtins", "abc", "typing")


def _root(file: Path) -> Path:
    """The folder of a module, or of the outermost package that holds it."""
    folder = file.parent
    while (folder / "__init__.py").exists() and (folder.parent / "__init__.py").exists() and folder != folder.parent:
        folder = folder.parent
    return folder


def _modules(folder: Path) -> list[Path]:
    """The Python files in a folder and in its packages."""
    files = sorted(folder.glob("*.py"))
    if not folder.name.endswith("-packages"):  # site-packages holds every other library too
        for init_file in sorted(folder.glob("*/__init__.py")):
            files += _modules(init_file.parent)
    return files
