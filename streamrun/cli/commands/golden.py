from pathlib import Path
from typing import Any

import click

from streamrun.cli.shared import existing, load_libraries, names, overrides_argument, printable

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@click.argument("source", metavar="CONFIG|RUN", type=click.Path(path_type=Path))
@overrides_argument
@click.option("--file", required=True, type=_FILE, help="The golden file, an npz.")
@click.option("--update", is_flag=True, help="Record the file in place of comparing with it.")
@click.option("--streams", multiple=True, metavar="A,B", help="By default all.")
@click.option("--split", type=click.Choice(["train", "validation", "test"]), help="By default train.")
@click.option("--batches", type=click.IntRange(1), metavar="N", help="Only the first N. By default a whole epoch.")
@click.option("--evaluation", is_flag=True, default=None, help="Switch off dropout and augmentation on train too.")
@click.option("--digest/--no-digest", default=None, help="Record digests in place of values.")
@click.option("--rtol", type=click.FloatRange(0), help="The relative tolerance for floats.")
@click.option("--atol", type=click.FloatRange(0), help="The absolute tolerance for floats.")
@click.option("--image-mse", type=click.FloatRange(0), help="The mean squared error that an image may have.")
@click.option("--image-mae", type=click.FloatRange(0), help="The mean absolute error that an image may have.")
@click.option("--plot", type=_FILE, help="Write expected and found images side by side.")
def command(
    source: Path, overrides: tuple[str, ...], file: Path, update: bool, plot: Path | None, **settings: Any
) -> None:
    """Compare batches of streams with a recorded file.

    The file keeps the options that it was recorded with, and they are the defaults from then on.
    """
    existing(source)
    load_libraries()
    from streamrun.cli.display import Lines
    from streamrun.tools.golden import golden

    settings["streams"] = names(settings["streams"]) or None
    given = {key: value for key, value in settings.items() if value is not None}
    outcome = golden(source, overrides, file, given, Lines(), update=update, plot=plot)
    batches = "1 batch" if outcome.batches == 1 else f"{outcome.batches:,} batches"
    streams = "1 stream" if len(outcome.streams) == 1 else f"{len(outcome.streams)} streams"
    what = f"{batches} of {streams}"
    prefix = "changed" if update else file
    for line in outcome.differences or ():
        click.echo(printable(f"{prefix}: {line}"))
    if update:
        click.echo(printable(f"Recorded {what} in {file} ({file.stat().st_size / 1000:,.0f} kB)."))
    elif outcome.differences:
        click.echo(printable(f"{file} differs. If the change is meant, run this again with --update."), err=True)
        raise click.exceptions.Exit(1)
    else:
        click.echo(printable(f"{file} matches: {what}."))
