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
    step: int  # above 0 when the run is resumed. Whatever was logged after this step is void.


class Tracker:
    """Every method is optional. The constructor runs also under `validate`, so connect and write only from `start`."""

    wants_tensors = False

    def start(self, run: RunInfo) -> None:
        """Training starts, or goes on."""

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """Keys are `step/NAME` at the logging interval, and `SPLIT/NAME` after a pass over a split."""

    def tensors(self, step: int, values: Mapping[str, np.ndarray]) -> None:
        """With `wants_tensors`, copies of `weights/NAME` and `gradients/NAME` after each epoch."""

    def close(self, status: str) -> None:
        """The run is finished, failed or interrupted."""
