import json
from collections.abc import Sequence
from pathlib import Path

import click

from streamrun.cli.shared import existing, finite_or_null, json_option, load_libraries, overrides_argument

checkpoint_option = click.option("--checkpoint", metavar="NAME", help="Other weights than the best: last, or step-N.")


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
@overrides_argument
@json_option
@checkpoint_option
def command(run: Path, overrides: tuple[str, ...], as_json: bool, checkpoint: str | None) -> None:
    """Score a run's best weights on the test split."""
    print_scores(existing(run), overrides, "test", as_json, checkpoint)


def print_scores(run: Path, overrides: Sequence[str], split: str, as_json: bool, checkpoint: str | None) -> None:
    load_libraries()
    from streamrun.cli.display import Lines, print_table
    from streamrun.jobs.predict import Predictor
    from streamrun.rundir.directory import RunDirectory

    listener = Lines()
    RunDirectory.open(run)  # a config has no weights to score
    predictor = Predictor.open(run, overrides, listener, checkpoint=checkpoint)
    predictor.warn_if_unfinished()
    scores = predictor.score(split)
    if any(0 < scores.counts.get(name, 0) < covered for name, covered in scores.covered.items()):
        listener.say(f"{split}: {scores.describe()}")
    if as_json:
        click.echo(json.dumps({"rows": scores.rows, **finite_or_null(scores.values)}))
    else:
        values = ((name, "empty" if value is None else f"{value:.6g}") for name, value in scores.values.items())
        print_table([split, ""], [("rows", scores.rows), *values])
