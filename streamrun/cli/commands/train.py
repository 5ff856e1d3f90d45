from pathlib import Path

import click

from streamrun.cli.shared import existing, load_libraries, overrides_argument, printable


@click.command()
@click.argument("config", type=click.Path(dir_okay=False, path_type=Path))
@overrides_argument
@click.option("--run-dir", type=click.Path(path_type=Path), help="Where the run goes, in place of runs/NAME/TIME.")
def command(config: Path, overrides: tuple[str, ...], run_dir: Path | None) -> None:
    """Train, then score the test split and run the exporters."""
    existing(config)
    load_libraries()
    from streamrun.cli.display import display
    from streamrun.runs.training import train

    for line in train(config, overrides, run_dir, display()).summary:
        click.echo(printable(line))
