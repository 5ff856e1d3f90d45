"""Trackers pass a run's numbers on to another tool.

A tracker is a subclass of `Tracker` whose keyword-only arguments are its options.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np


class RunInfo(NamedTuple):
    name: str
    directory: Path
    config: dict[str, Any]  # as config.yaml holds it
    step: int  # above 0 when the run is resumed. What was logged after this step is logged again.


class Tracker:
    """Every method is optional. `validate` calls the constructor too, so open files and connections in `start`."""

    wants_tensors = False

    def start(self, run: RunInfo) -> None:
        """Called before the first step, also of a resumed run."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Called with `step/NAME` at the logging interval, and `SPLIT/NAME` after a pass over a split."""

    def tensors(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        """Called after each epoch if `wants_tensors` is true, with copies of `weights/NAME` and `gradients/NAME`."""

    def close(self, status: str) -> None:
        """Called at the end, with "finished", "failed" or "interrupted"."""
