import functools
from pathlib import Path

import click

from streamrun.cli.shared import existing, load_libraries, printable


@click.command()
@click.argument("words", nargs=-1, type=click.Path(), metavar="[CONFIG] [KEY=VALUE]...")
@click.option(
    "--run-dir",
    type=click.Path(path_type=Path),
    help="Where the run goes, in place of runs/NAME/TIME. The same command again continues an unfinished run.",
)
@click.option("--resume", "run", type=click.Path(path_type=Path), metavar="RUN", help="Continue this run.")
@click.option(
    "--devices", type=click.IntRange(1, 256), default=1, help="Share each batch among so many GPUs or CPU processes."
)
@click.option("--profile", is_flag=True, help="Say where the time goes, and write a Chrome trace.")
def command(words: tuple[str, ...], run_dir: Path | None, run: Path | None, devices: int, profile: bool) -> None:
    """Train, then score the test split and run the exporters."""
    names_a_config = bool(words) and "=" not in words[0]
    if run and (run_dir or names_a_config):
        raise click.UsageError("--resume takes no CONFIG and no --run-dir: the run has its own.")
    if not run and not words:
        raise click.UsageError("give a CONFIG, or --resume RUN.")
    source = existing(run or words[0])
    if not run and source.is_dir():
        raise click.UsageError(f"{source} is a directory. To continue a run, give --resume {source}.")
    load_libraries()
    from streamrun.cli.display import display, print_table
    from streamrun.engine.distributed import Distributed, launched_size
    from streamrun.jobs.profile import HEADER, Profile
    from streamrun.jobs.train import resume, train

    if profile and (devices > 1 or launched_size() > 1):
        raise click.UsageError("--profile times one rank. Leave out --devices or torchrun.")
    profiler = Profile()
    callbacks = [profiler] if profile else []
    if run:
        job = functools.partial(resume, run, words, display(), callbacks=callbacks)
    else:
        job = functools.partial(train, source, words[1:], run_dir, display(), callbacks=callbacks)
    if devices == 1:
        with Distributed.of_launcher() as ranks:
            outcome = job(ranks=ranks)
    elif launched_size() == 1:
        from streamrun.cli.launch import on_this_machine

        outcome = on_this_machine(devices, job)
    else:
        raise click.UsageError(
            "torchrun has started the ranks already. Use its --nproc-per-node in place of --devices."
        )
    for line in outcome.summary:
        click.echo(printable(line))
    if profile:
        click.echo()
        print_table(HEADER, profiler.rows())
        click.echo(printable("\n".join(profiler.write_trace(outcome.directory))))
