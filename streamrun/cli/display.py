"""Messages and progress on standard error, and tables on standard output."""

import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import click

from streamrun.cli.shared import printable
from streamrun.jobs.listener import Listener

if TYPE_CHECKING:
    from streamrun.engine.trainer import Progress

QUIET_SECONDS = 30


def display() -> Listener:
    return Bar() if sys.stderr.isatty() else Lines()


class Lines(Listener):
    """For a log file or a pipe: plain lines, with one on progress when nothing has been said for a while."""

    def __init__(self) -> None:
        self.last_message_at = time.monotonic()

    def say(self, message: str) -> None:
        self.last_message_at = time.monotonic()
        click.echo(printable(message), err=True)

    def training(self, progress: "Progress", total_steps: int) -> None:
        self.progress, self.total_steps = progress, total_steps
        self.started, self.first_step = time.monotonic(), progress.step

    def live(self, values: dict[str, float | None]) -> None:
        if time.monotonic() - self.last_message_at > QUIET_SECONDS:
            step = self.progress.step
            seconds_per_step = (time.monotonic() - self.started) / (step - self.first_step)
            minutes_left = seconds_per_step * (self.total_steps - step) / 60
            self.say(f"step {step:,} of {self.total_steps:,}  {_as_text(values)}  about {minutes_left:.1f} min left")


class Bar(Lines):
    """For a terminal. The bar reads the loop's progress from its own thread, so a step pays nothing for it."""

    def __init__(self) -> None:
        super().__init__()
        self.bar: Any = None
        self.values = ""

    def say(self, message: str) -> None:
        if self.bar:
            self.bar.console.print(printable(message), markup=False, highlight=False, emoji=False, soft_wrap=True)
        else:
            super().say(message)

    def training(self, progress: "Progress", total_steps: int) -> None:
        from rich import progress as rich
        from rich.console import Console

        owner = self

        class PollingProgress(rich.Progress):
            def get_renderables(self) -> Any:
                for task in self.task_ids:
                    self.update(
                        task, completed=progress.step, description=f"epoch {progress.epoch + 1}", values=owner.values
                    )
                return super().get_renderables()

        self.bar = PollingProgress(
            rich.TextColumn("{task.description}"),
            rich.BarColumn(bar_width=20),
            rich.MofNCompleteColumn(),
            rich.TimeRemainingColumn(),
            rich.TextColumn("left  {task.fields[values]}", markup=False),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self.bar.add_task("", total=total_steps, completed=progress.step, values="")
        self.bar.start()

    def live(self, values: dict[str, float | None]) -> None:
        self.values = _as_text(values)

    def trained(self) -> None:
        bar, self.bar = self.bar, None
        if bar:
            bar.stop()


def _as_text(values: dict[str, float | None]) -> str:
    return ", ".join(f"{name} {value:#.4g}" for name, value in values.items() if value is not None)


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Aligned columns that are never cut or wrapped, so that they can be searched."""
    lines = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for number, line in enumerate(lines):
        text = "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        click.echo(click.style(text, bold=True) if number == 0 else text)
