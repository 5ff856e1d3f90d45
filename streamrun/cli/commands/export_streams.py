import click

from streamrun.cli.commands.test import checkpoint_option
from streamrun.cli.shared import load_libraries, names, printable, split_source


@click.command()
@click.argument("words", nargs=-1, metavar="[RUN|CONFIG] [KEY=VALUE]...", type=click.Path())
@click.option("--streams", multiple=True, metavar="A,B", help="The streams to write. By default, the exporters run.")
@click.option(
    "--split", type=click.Choice(["train", "validation", "test"]), help="By default the last of these that there is."
)
@click.option("--data", multiple=True, metavar="[COLUMN=]FILE", help="New rows to run on, with labels or without.")
@click.option("--dataset", help="Whose reader options --data uses, where there are several data sets.")
@click.option("--output", "-o", metavar="FILE", help="Its extension picks the format; - is standard output.")
@click.option("--exact", is_flag=True, help="Write CSV text as it is, even where a spreadsheet would run it.")
@checkpoint_option
def command(
    words: tuple[str, ...],
    streams: tuple[str, ...],
    split: str | None,
    data: tuple[str, ...],
    dataset: str | None,
    output: str | None,
    exact: bool,
    checkpoint: str | None,
) -> None:
    """Write streams to a file. With no argument, run the exporters of the latest run."""
    source, overrides = split_source(words)
    if data and split:
        raise click.UsageError("give --split or --data, not both.")
    if dataset and not data:
        raise click.UsageError("--dataset goes with --data.")
    is_run = source is None or source.is_dir()
    if checkpoint and not (is_run and output):
        raise click.UsageError("--checkpoint needs a RUN, and --output: the run's own exports are of its best weights.")
    load_libraries()
    from streamrun.cli.display import Lines
    from streamrun.errors import shown
    from streamrun.formats import writers
    from streamrun.jobs.export_streams import ExportRequest, export_streams
    from streamrun.jobs.predict import Predictor
    from streamrun.tools.sweep.ledger import latest_runs

    listener = Lines()
    if output not in (None, "-") and writers.format_of(str(output)) not in ("csv", "tsv") and exact:
        raise click.UsageError("--exact has no effect: only CSV and TSV are guarded against formulas.")
    if source is None:
        source = latest_runs()[0]
        listener.say(f"The latest run is {shown(source)}.")
    request = ExportRequest(names(streams), split, data, dataset, output, exact)
    predictor = Predictor.open(source, overrides, listener, request.streams, prune=True, checkpoint=checkpoint)
    predictor.warn_if_unfinished()
    for file in export_streams(predictor, request):
        click.echo(printable(shown(file)))
