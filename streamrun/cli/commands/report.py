from pathlib import Path

import click

from streamrun.cli.shared import existing, load_libraries, printable
from streamrun.errors import Mistake


@click.command()
@click.argument("folders", nargs=-1, metavar="[RUN]...", type=click.Path(path_type=Path))
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), default="report.html", show_default=True
)
@click.option(
    "--split",
    type=click.Choice(["train", "validation", "test"]),
    help="For the confusion matrix and the worst rows. By default the last of these that the run scored.",
)
@click.option("--worst", type=click.IntRange(0, 1000), default=12, show_default=True, help="How many rows to show.")
@click.option(
    "--details", type=click.IntRange(0), default=3, show_default=True, help="How many runs to show in detail."
)
def command(folders: tuple[Path, ...], output: Path, split: str | None, worst: int, details: int) -> None:
    """Write one HTML page about runs, or about all that a folder holds. With no argument, about the latest."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"--output should end in .html, and is '{output}'.")
    if split and not details:
        raise click.UsageError("--split has no effect with --details 0.")
    load_libraries()
    from streamrun.cli.display import Lines
    from streamrun.files.atomic import replacing
    from streamrun.rundir.summary import Summary, find_runs
    from streamrun.tools.report.page import page
    from streamrun.tools.sweep.ledger import best_first, latest_runs

    paths: list[Path] = []
    for folder in map(existing, folders or latest_runs()):
        found = find_runs([folder])
        if not found:
            raise Mistake(f"{folder} is not a run directory, and holds none.")
        paths += [path.resolve() for path in best_first(folder, found)]
    runs = [Summary.read(path) for path in dict.fromkeys(paths)]
    content = page(runs, split, worst, details, Lines())
    with replacing(output) as stream:
        stream.write(content)
    click.echo(printable(str(output)))
