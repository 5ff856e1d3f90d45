import json
import re
import shlex
from pathlib import Path

import click

from streamrun.cli.shared import load_libraries, printable
from streamrun.errors import Mistake

BUILT_IN = "builtin:digits"


@click.command()
@click.argument("file", required=False)
@click.option(
    "--target", metavar="COLUMN", help="The column to predict: its name, or its number from 1 (-1 is the last)."
)
@click.option("--task", type=click.Choice(["classification", "regression"]), help="By default judged from the target.")
@click.option("--format", help="By default judged from the file.")
@click.option(
    "--output", "-o", type=click.Path(dir_okay=False, path_type=Path), help="By default the file's name with .yaml."
)
@click.option("--force", is_flag=True, help="Replace the config if it exists.")
def command(
    file: str | None, target: str | None, task: str | None, format: str | None, output: Path | None, force: bool
) -> None:
    """Write a config for a table, a text file or an image folder. With no file, for the built-in digits."""
    if file is None:
        if target or format:
            raise click.UsageError("--target and --format go with a FILE.")
        file, target = BUILT_IN, "digit"
    output = output or _config_named_after(file)
    if output.exists() and (not force or output.resolve() == Path(file).resolve()):
        raise Mistake(f"{output} exists already. Give another --output, or --force to replace it.")
    load_libraries()
    from streamrun.files.atomic import replacing
    from streamrun.tools.init.inspection import look_at
    from streamrun.tools.init.template import SCHEMA_FILE, Draft
    from streamrun.tools.schema import config_schema

    draft = Draft(look_at(file, target, format), task)
    files = {output: draft.text(output.parent), output.with_name(SCHEMA_FILE): json.dumps(config_schema())}
    for path, text in files.items():
        with replacing(path) as stream:
            stream.write(text.encode())
    for line in draft.summary():
        click.echo(printable(line))
    click.echo(printable(f"Wrote {output}. To train: streamrun train {shlex.quote(str(output))}"))


def _config_named_after(file: str) -> Path:
    stem = Path(file.removeprefix("builtin:")).resolve().name.partition(".")[0]
    name = re.sub(r"[*?]", "", stem) or "config"
    return Path(f"{name}.yaml")
