"""The entry point. Each command imports torch only once it runs, so that `--help` answers at once."""

import gc
import importlib
import os
import pkgutil
import signal
import sys
from typing import Any

import click

import streamrun
from streamrun.cli import commands
from streamrun.cli.shared import printable
from streamrun.cli.waiting import watcher
from streamrun.errors import Failure, Interrupted, Mistake, suggest
from streamrun.files.progress import watched_by


class _Commands(click.Group):
    """Finds the commands in the package `commands`, where each module defines one named `command`."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name.replace("_", "-") for module in pkgutil.iter_modules(commands.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        found: click.Command = importlib.import_module(f"{commands.__name__}.{cmd_name.replace('-', '_')}").command
        return found

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not ctx.resilient_parsing and not args[0].startswith("-") and args[0] not in self.list_commands(ctx):
            ctx.fail(f"no command is named '{args[0]}'.{suggest(args[0], self.list_commands(ctx))}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with watched_by(watcher):
                return super().invoke(ctx)
        except (Mistake, Failure, Interrupted) as error:
            click.echo(printable(str(error)), err=True)
            ctx.exit(_exit_status(error))
        except KeyboardInterrupt:
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(141)
        except MemoryError:
            click.echo("Out of memory.", err=True)
            ctx.exit(1)


def _exit_status(error: Mistake | Failure | Interrupted) -> int:
    if isinstance(error, Interrupted):
        return 128 + error.signal
    return 2 if isinstance(error, Mistake) else 1


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(streamrun.__version__, prog_name="streamrun")
def cli() -> None:
    """Runs PyTorch experiments that a YAML file describes."""


def main() -> None:
    try:
        cli(prog_name="streamrun")
    finally:
        gc.freeze()  # spares the exit a walk over all of torch's objects
