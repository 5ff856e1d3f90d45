"""Shows the progress of downloads and of other slow work on data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import click

from streamrun.cli.shared import printable
from streamrun.files.progress import Advance


@contextmanager
def watcher(title: str, total: int | None) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        click.echo(f"{printable(title)}.", err=True)
        yield lambda amount: None
        return
    from rich import progress as rich
    from rich.console import Console

    columns = [
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(bar_width=20),
        rich.TaskProgressColumn(),
        rich.TimeRemainingColumn(),
    ]
    with rich.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(title), total=total)
        yield lambda amount: bar.advance(task, amount)
