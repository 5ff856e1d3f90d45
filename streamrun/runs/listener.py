"""How a job tells its caller what is happening. The base class hears nothing."""

from streamrun.engine.loop import Progress
from streamrun.engine.tally import Scores


class Listener:
    def say(self, message: str) -> None:
        """A line of plain text."""

    def training(self, progress: Progress, total_steps: int) -> None:
        """Training starts. `progress` is kept up to date, and may be read from another thread."""

    def live(self, values: dict[str, float | None]) -> None:
        """The latest losses and metrics."""

    def trained(self) -> None:
        """Training has ended, for whatever reason."""


def describe(scores: Scores) -> str:
    """The scores of a pass in one line. One that left rows out says how many it counted."""
    parts = []
    for name, value in scores.values.items():
        if "/" not in name:
            counted, covered = scores.counts.get(name, 0), scores.covered.get(name, 0)
            share = f" ({counted:,.0f} of {covered:,} rows)" if 0 < counted < covered else ""
            parts.append(f"{name} {'empty' if value is None else format(value, '#.4g')}{share}")
    return ", ".join(parts)
