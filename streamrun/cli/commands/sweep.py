from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamrun.cli.shared import existing, load_libraries, printable, split_source
from streamrun.errors import Failure

if TYPE_CHECKING:
    from streamrun.tools.sweep.job import Sweep
    from streamrun.tools.sweep.results import Group

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("words", nargs=-1, metavar="CONFIG [KEY=A,B]...", type=click.Path())
@click.option("--seeds", type=click.IntRange(1, 10_000), metavar="N", help="Repeat each point with N seeds.")
@click.option("--folds", type=click.IntRange(2, 10_000), metavar="K", help="Cross-validate each point on K folds.")
@click.option("--search", type=click.Choice(["random", "tpe"]), help="Try some points in place of the whole grid.")
@click.option("--trials", type=click.IntRange(1), metavar="N", help="How many points a search tries.")
@click.option("--rank", metavar="SCORE", help="The validation score to rank by. By default that of training.best.")
@click.option("--jobs", "-j", type=click.IntRange(1, 1024), metavar="N", help="How many trials run at a time.")
@click.option("--run-dir", type=_FOLDER, help="Where the sweep goes, in place of runs/NAME/TIME.")
@click.option("--resume", type=_FOLDER, metavar="SWEEP", help="Continue this sweep.")
def command(
    words: tuple[str, ...], jobs: int | None, run_dir: Path | None, resume: Path | None, **options: Any
) -> None:
    """Train a config with many settings, and rank them on validation.

    \b
    training.optimizer.lr=1e-3,1e-2        values to compare
    'pipeline.logits.hidden=[64],[64,64]'  lists go in brackets
    training.optimizer.lr=1e-4..1e-1:log   a range, for --search
    """
    config, settings = split_source(words)
    if resume and (words or run_dir or any(value for name, value in options.items() if name != "trials")):
        raise click.UsageError("--resume takes the sweep as it was. Only --jobs and --trials go with it.")
    if not resume and (config is None or config.is_dir()):
        raise click.UsageError("give a config file, or --resume SWEEP.")
    load_libraries()
    from streamrun.cli.display import Lines
    from streamrun.tools.sweep.job import run_sweep
    from streamrun.tools.sweep.ledger import Ledger, Request

    if resume:
        request = Ledger.read(existing(resume)).request
        request = replace(request, trials=options["trials"] or request.trials)
    else:
        assert config
        request = Request(str(config.resolve()), list(settings), **options)
    if bool(request.search) != bool(request.trials):
        raise click.UsageError("--search and --trials go together.")
    sweep = run_sweep(request, resume or run_dir, jobs, Lines())
    _print_results(sweep)
    failed = sum(trial.status == "failed" for trial in sweep.trials)
    if failed:
        raise Failure(f"{failed} of {len(sweep.trials)} trials failed. The summary says why.")


def _print_results(sweep: "Sweep") -> None:
    from streamrun.cli.display import print_table
    from streamrun.errors import shown
    from streamrun.tools.sweep.results import ranked

    order = ranked(sweep.groups, sweep.goal)
    split = "validation" if sweep.goal else "train"
    scores = list(dict.fromkeys(name for group in sweep.groups for name in group.names(split)))
    rows = []
    for rank, group in order:
        spreads = [group.spread(split, name) or "" for name in scores]
        rows.append([rank or "", *group.trials[0].point.values(), *spreads, _trial_range(group)])
    print_table(["rank", *sweep.space.axes, *(f"{split}.{name}" for name in scores), "trials"], rows)

    rank, best = order[0]
    lines = []
    if not sweep.goal:
        lines.append("Not ranked: there is no validation split. Add one, or give --folds K.")
    if len(sweep.repeats) > 1:
        over = " and ".join(f"{name}s" for name in best.trials[0].labels if name not in sweep.space.axes)
        lines.append(f"Scores are the mean ± standard deviation of {len(sweep.repeats)} trials, over {over}.")
    if rank:
        where = shown(sweep.directory.path / best.trials[0].name)
        if len(best.trials) > 1:
            where += f" to {best.trials[-1].name}"
        lines.append(f"Best on validation, by {sweep.goal}: {where}")
        test_scores = [f"{name} {best.spread('test', name) or 'empty'}" for name in dict.fromkeys(best.names("test"))]
        if test_scores:
            lines.append(f"On test, that gives: {', '.join(test_scores)}")
    lines.append(f"Summary: {shown(sweep.summary)}")
    click.echo()
    click.echo(printable("\n".join(lines)))


def _trial_range(group: "Group") -> str:
    text = group.trials[0].name
    if len(group.trials) > 1:
        text += f"-{group.trials[-1].name}"
    failed = sum(trial.status == "failed" for trial in group.trials)
    if failed:
        text += f" ({failed} failed)"
    return text
