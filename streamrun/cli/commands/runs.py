import json
import math
import sys
from pathlib import Path

import click

from streamrun.cli.shared import existing, printable
from streamrun.errors import Mistake


@click.command()
@click.argument("folders", nargs=-1, metavar="[FOLDER]...", type=click.Path(path_type=Path))
@click.option("--sort", default="started", metavar="COLUMN", help="Lowest first. The end of a name will do, as in lr.")
@click.option("--reverse", "-r", is_flag=True, help="Highest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list, with a flat object for each run.")
def command(folders: tuple[Path, ...], sort: str, reverse: bool, as_csv: bool, as_json: bool) -> None:
    """List runs with their best scores and the settings that differ."""
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both.")
    from streamrun.cli.display import print_table
    from streamrun.rundir import summary
    from streamrun.rundir.directory import ROOT

    runs = []
    for path in summary.find_runs(map(existing, folders) if folders else [ROOT]):
        try:
            runs.append(summary.Summary.read(path))
        except Mistake as mistake:
            click.echo(printable(f"Left out: {mistake}"), err=True)
    if not runs:
        click.echo(printable(f"There is no run under {', '.join(map(str, folders or [ROOT]))}."), err=True)
        click.echo("[]" * as_json, nl=as_json)
        return
    tables = [summary.run_rows(group, as_csv or as_json) for group in summary.by_data(runs)]
    everything = summary.joined([row for rows in tables for row in rows])
    column = summary.column_named(sort, list(everything[0]))
    everything = summary.sorted_rows(everything, column, reverse)
    if as_csv:
        summary.write_rows(sys.stdout.buffer, everything)
    elif as_json:
        finite = [
            {
                key: None if isinstance(value, float) and not math.isfinite(value) else value
                for key, value in row.items()
            }
            for row in everything
        ]
        click.echo(json.dumps(finite, indent=2))
    else:
        for number, rows in enumerate(tables):
            header = [key for key in rows[0] if key not in ("name", "started")]
            rows = summary.sorted_rows(rows, column, reverse)
            click.echo(nl=number > 0)
            print_table(header, ([summary.cell_text(row[key], 4) for key in header] for row in rows))
