"""How a job tells its caller what is happening. The base class hears nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # commands that need no torch print through listeners too
    from streamrun.engine.metrics import Metrics
    from streamrun.engine.trainer import Progress
    from streamrun.jobs.assemble import Assembly
    from streamrun.jobs.build import Setup
    from streamrun.rundir.directory import RunDirectory


class Listener:
    def say(self, message: str) -> None:
        """A line of plain text."""

    def opened(self, directory: RunDirectory, setup: Setup, step: int) -> None:
        """The run directory is ready. Training goes on after `step`, and what was logged past it will come again."""

    def assembled(self, assembly: Assembly) -> None:
        """All that training needs is ready, and no step has been taken."""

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
        """The last call after `opened`: the run is finished, failed or interrupted."""


def together(*listeners: Listener) -> Listener:
    """One listener that passes everything on to all of these."""

    def tell(methods: list[Callable[..., None]], *arguments: Any, **named: Any) -> None:
        for method in methods:
            method(*arguments, **named)

    joined = Listener()
    for name in vars(Listener):
        if not name.startswith("_"):
            setattr(joined, name, partial(tell, [getattr(listener, name) for listener in listeners]))
    return joined


def describe(scores: Metrics) -> str:
    """The scores of a pass in one line. One that left rows out says how many it counted."""
    parts = []
    for name, value in scores.values.items():
        if "/" not in name:
            counted, covered = scores.counts.get(name, 0), scores.covered.get(name, 0)
            share = f" ({counted:,.0f} of {covered:,} rows)" if 0 < counted < covered else ""
            parts.append(f"{name} {'empty' if value is None else format(value, '#.4g')}{share}")
    return ", ".join(parts)
