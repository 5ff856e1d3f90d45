import json
import sys
from pathlib import Path

import click

from streamrun.cli.shared import existing, finite_or_null, printable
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
        if as_json:
            click.echo("[]")
        return
    tables = [summary.run_rows(group, as_csv or as_json) for group in summary.by_data(runs)]
    all_rows = summary.joined([row for rows in tables for row in rows])
    column = summary.column_named(sort, list(all_rows[0]))
    all_rows = summary.sorted_rows(all_rows, column, reverse)
    if as_csv:
        summary.write_rows(sys.stdout.buffer, all_rows)
    elif as_json:
        click.echo(json.dumps([finite_or_null(row) for row in all_rows], indent=2))
    else:
        for number, rows in enumerate(tables):
            header = [key for key in rows[0] if key not in ("name", "started")]
            rows = summary.sorted_rows(rows, column, reverse)
            if number > 0:
                click.echo()
            print_table(header, ([summary.cell_text(row[key], 4) for key in header] for row in rows))
