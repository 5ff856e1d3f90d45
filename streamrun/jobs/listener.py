"""How a job tells its caller what is happening. The base class hears nothing."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # commands that need no torch print through listeners too
    from streamrun.engine.metrics import Metrics
    from streamrun.engine.trainer import Progress


class Listener:
    def say(self, message: str) -> None:
        """A line of plain text."""

    def training(self, progress: Progress, total_steps: int) -> None:
        """Training starts. `progress` is kept up to date, and may be read from another thread."""

    def live(self, values: dict[str, float | None]) -> None:
        """The latest losses and metrics."""

    def stepped(self, epoch: int, step: int, losses: dict[str, float | None], rate: float) -> None:
        """A row of `steps.csv`."""

    def passed(self, split: str, epoch: int, step: int, scores: Metrics) -> None:
        """A row of `metrics.csv`."""

    def trained(self) -> None:
        """Training has ended, for whatever reason."""

    def closed(self, status: str) -> None:
        """The last call: the run is finished, failed or interrupted."""
