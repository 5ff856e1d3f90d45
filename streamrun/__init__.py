"""A command-line experiment runner for PyTorch. The names below are imported on first use, and torch with them."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from streamrun.api import Run as Run
    from streamrun.api import load as load
    from streamrun.api import train as train
    from streamrun.errors import Failure as Failure
    from streamrun.errors import Interrupted as Interrupted
    from streamrun.graph import *  # noqa: F403
    from streamrun.jobs.listener import Listener as Listener
    from streamrun.trackers import RunInfo as RunInfo
    from streamrun.trackers import Tracker as Tracker
else:
    _HOMES = {
        **dict.fromkeys(("Run", "load", "train"), "api"),
        **dict.fromkeys(("Failure", "Interrupted", "Mistake"), "errors"),
        **dict.fromkeys(("RunInfo", "Tracker"), "trackers"),
        "Listener": "jobs.listener",
    }

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(importlib.import_module(f"streamrun.{_HOMES[name]}"), name)
        # What components are written with starts with a capital. A submodule's name is asked for before its import.
        if name[:1].isupper() and name in (graph := importlib.import_module("streamrun.graph")).__all__:
            return getattr(graph, name)
        raise AttributeError(f"module 'streamrun' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({"__version__", *_HOMES, *importlib.import_module("streamrun.graph").__all__})
