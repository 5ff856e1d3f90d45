import sys
from pathlib import Path

import click

from streamrun.cli.commands.test import checkpoint_option
from streamrun.cli.shared import load_libraries, names, printable, split_source
from streamrun.errors import Mistake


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
    if checkpoint and not (output and (source is None or source.is_dir())):
        raise click.UsageError("--checkpoint needs a RUN, and --output: the run's own exports are of its best weights.")
    load_libraries()
    from streamrun.cli.display import Lines
    from streamrun.errors import shown
    from streamrun.formats import writers
    from streamrun.jobs.predict import Streaming, is_data_file
    from streamrun.rundir.directory import RunDirectory
    from streamrun.tools.sweep.ledger import latest_runs

    listener = Lines()
    if output not in (None, "-") and writers.format_of(str(output)) not in ("csv", "tsv") and exact:
        raise click.UsageError("--exact has no effect: only CSV and TSV are guarded against formulas.")
    if source is None:
        source = latest_runs()[0]
        listener.say(f"The latest run is {shown(source)}.")
    job = Streaming(source, overrides, names(streams), listener, checkpoint)
    inputs = job.inputs(split, data, dataset)
    exporters = {label: job.exporters(label, bool(split or data)) for label in inputs if not job.streams}
    for node in job.graph.nodes.values():
        if exact and hasattr(node.instance, "dialect"):
            node.instance.dialect = node.instance.dialect._replace(guard_formulas=False)
    if job.run and exporters and not output:
        for label, rows in inputs.items():
            for file in job.export(exporters[label], rows, label, job.run.directory.exports):
                click.echo(printable(shown(file)))
        return

    files = [(label, node) for label, nodes in exporters.items() for node in nodes if hasattr(node.instance, "dialect")]
    if exporters and len(files) != 1:
        raise Mistake(
            f"the exporters write {len(files)} files, and this writes one. Choose with --streams and --split."
        )
    label, exporter = files[0] if files else (next(iter(inputs)), None)
    dialect = exporter.instance.dialect if exporter else writers.Dialect(guard_formulas=not exact)
    path = Path(output) if output else job.run.directory.exports / f"streams.{label}.csv" if job.run else None
    if path and is_data_file(path, job.setup, inputs):
        raise Mistake(f"{path} is a data file of this experiment. Choose another --output.")
    if path and path.name in ("metrics.csv", "steps.csv") and RunDirectory(path.parent).record.is_file():
        raise Mistake(f"{path} is a run's log. Choose another --output.")
    with job.table(inputs[label], label, exporter) as table:
        if path is None or output == "-":
            writers.write_stream(sys.stdout.buffer, "csv", table.batches(), dialect, listener.say)
            sys.stdout.buffer.flush()
        else:
            writers.write_file(path, table.batches(), dialect, listener.say)
            click.echo(printable(shown(path)))
