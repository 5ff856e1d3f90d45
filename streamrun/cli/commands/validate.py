from pathlib import Path

import click

from streamrun.cli.commands.test import checkpoint_option, print_scores
from streamrun.cli.shared import existing, json_option, load_libraries, overrides_argument, printable


@click.command()
@click.argument("source", metavar="CONFIG|RUN", type=click.Path(path_type=Path))
@overrides_argument
@json_option
@checkpoint_option
@click.option(
    "--graph",
    "graph_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw a config's graph: .mmd or .md for Mermaid, .dot or .svg.",
)
def command(
    source: Path, overrides: tuple[str, ...], as_json: bool, checkpoint: str | None, graph_file: Path | None
) -> None:
    """Check a config with its data, or score a run on the validation split."""
    if existing(source).is_dir():
        if graph_file:
            raise click.UsageError(f"--graph draws a config. Give {source / 'config.yaml'}.")
        print_scores(source, overrides, "validation", as_json, checkpoint)
        return
    if as_json or checkpoint:
        option = "--json" if as_json else "--checkpoint"
        raise click.UsageError(f"{option} is for the scores of a run. This is a config.")
    load_libraries()
    from streamrun.cli.display import print_table
    from streamrun.files.atomic import replacing
    from streamrun.tools.draw import boxes_of, drawer_for
    from streamrun.tools.validate import validate_config

    draw = drawer_for(graph_file) if graph_file else None  # refuses an unknown extension before the slow work
    config = validate_config(source, overrides)
    print_table(config.header, config.streams)
    click.echo()
    for note in config.notes:
        click.echo(printable(note))
    if graph_file and draw:
        with replacing(graph_file) as stream:
            stream.write(draw(boxes_of(config.graph)).encode())
    click.echo(f"{source} is valid." if config.trains else f"{source} is valid, and has nothing to train.")
