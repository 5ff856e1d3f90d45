import click

from streamrun.cli.shared import printable
from streamrun.errors import Failure


@click.command()
@click.option("--clear", is_flag=True, help="Remove what was computed from data. Downloads stay.")
@click.option("--clear-all", is_flag=True, help="Remove downloads and unpacked archives too.")
def command(clear: bool, clear_all: bool) -> None:
    """Show where the cache is and what it holds, or clear it."""
    from streamrun.files import cache

    found = {kind: cache.entries(kind) for kind in cache.KINDS}
    click.echo(printable(str(cache.folder())))
    if not (clear or clear_all):
        for kind, entries in found.items():
            click.echo(f"{kind:<12} {len(entries):>6,} {sum(entry.size for entry in entries) / 1e6:>10,.1f} MB")
        return
    kinds = [kind for kind in found if clear_all or kind not in cache.FETCHED]
    chosen = [entry for kind in kinds for entry in found[kind]]
    for entry in chosen:
        try:
            cache.remove(entry.path)
        except OSError as error:
            raise Failure(f"cannot remove {entry.path}: {error.strerror}.") from error
    click.echo(f"Removed {sum(entry.size for entry in chosen) / 1e6:,.1f} MB.")
