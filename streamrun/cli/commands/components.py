import json
from pathlib import Path

import click

from streamrun.cli.shared import load_libraries


@click.command()
@click.argument("name", metavar="[TYPE]", required=False)
@click.option("--markdown", is_flag=True, help="Print the whole reference as a page.")
@click.option("--schema", is_flag=True, help="Print a JSON Schema of configs, for editors.")
def command(name: str | None, markdown: bool, schema: bool) -> None:
    """List the components and formats, or describe one."""
    load_libraries()
    from streamrun.cli.display import print_table
    from streamrun.tools import reference
    from streamrun.tools.schema import config_schema

    if schema:
        click.echo(json.dumps(config_schema()))
        return
    entries = [reference.entry(name, [Path.cwd()])] if name else reference.entries(built_in_only=markdown)
    if markdown:
        click.echo(reference.as_markdown(entries), nl=False)
    elif name is None:
        print_table(["type", "kind", "what it does"], ([entry.name, entry.kind, entry.summary] for entry in entries))
    else:
        (entry,) = entries
        click.echo(f"{entry.name} ({entry.kind})\n\n{entry.description}")
        for header, rows in (reference.PORT_HEADER, entry.ports), (reference.PARAMETER_HEADER, entry.parameters):
            if rows:
                click.echo()
                print_table(header, rows)
