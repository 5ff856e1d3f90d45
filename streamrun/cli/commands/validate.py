from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from streamrun.cli.commands.test import checkpoint_option, print_scores
from streamrun.cli.shared import existing, json_option, load_libraries, overrides_argument, printable

if TYPE_CHECKING:
    from streamrun.jobs.build import Setup


@click.command()
@click.argument("source", metavar="CONFIG|RUN", type=click.Path(path_type=Path))
@overrides_argument
@json_option
@checkpoint_option
@click.option(
    "--graph",
    "graph_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Draw a config's graph: .mmd or .md for Mermaid, .dot or .svg.",
)
def command(
    source: Path, overrides: tuple[str, ...], as_json: bool, checkpoint: str | None, graph_file: Path | None
) -> None:
    """Check a config with its data, or score a run on the validation split."""
    if existing(source).is_dir():
        if graph_file:
            raise click.UsageError(f"--graph draws a config. Give {source / 'config.yaml'}.")
        return print_scores(source, overrides, "validation", as_json, checkpoint)
    if as_json or checkpoint:
        raise click.UsageError(
            f"{'--json' if as_json else '--checkpoint'} is for the scores of a run. This is a config."
        )
    load_libraries()
    from streamrun.cli.display import print_table
    from streamrun.engine.device import torch_settings
    from streamrun.engine.distributed import Distributed
    from streamrun.files.atomic import replacing
    from streamrun.graph.declaration import LOSS
    from streamrun.jobs.assemble import assemble
    from streamrun.jobs.build import prepare
    from streamrun.jobs.splits import data_notes, encode_splits
    from streamrun.tools.describe import findings
    from streamrun.tools.draw import boxes_of, drawer_for

    draw = graph_file and drawer_for(graph_file)
    setup = prepare(source, overrides)
    trains = bool(setup.graph.having(LOSS)) or any(
        w.requires_grad for n in setup.graph.nodes.values() for w in n.weights
    )
    with torch_settings(setup.experiment.training, setup.graph.device):
        stores = assemble(setup, Distributed(), to_check=True).splits if trains else encode_splits(setup)
        choosing = [f"data.{column}" for dataset in setup.datasets.values() for column in dataset.config.columns]
        choosing += map(setup.graph.wiring.resolve, setup.experiment.training.streams_named())
        notes = [*data_notes(stores), *findings(setup.graph, stores, choosing)]
    print_table(
        ["stream", "made by", "type", f"rows ({' / '.join(setup.splits)})", "weights", "inputs"], _streams(setup)
    )
    click.echo()
    for note in notes:
        click.echo(printable(note))
    if graph_file and draw:
        with replacing(graph_file) as stream:
            stream.write(draw(boxes_of(setup.graph)).encode())
    click.echo(f"{source} is valid{'.' if trains else ', and has nothing to train.'}")


def _streams(setup: "Setup") -> Iterator[list[str]]:
    from streamrun.graph.declaration import ENCODER, MODEL
    from streamrun.graph.routing import RowSubset
    from streamrun.graph.wiring import column_of

    graph, several = setup.graph, len(setup.datasets) > 1

    def rows(cover: RowSubset) -> str:
        covered = [name for index, name in enumerate(graph.datasets) if index in cover.datasets]
        sizes = (
            sum(part.size for name, part in setup.rows(split).items() if name in covered) for split in setup.splits
        )
        masks = sorted(mask.removesuffix(".#rows") for mask in cover.masks)
        text = " / ".join(f"{size:,}" for size in sizes) + f" of {', '.join(covered)}" * several
        return f"up to {text}, by {', '.join(masks)}" if masks else text

    for stream in graph.covers:
        if column := column_of(stream):
            yield [
                stream if column in graph.nodes else column,
                "data",
                str(graph.column_spec(stream)),
                rows(graph.covers[stream]),
                "",
                "",
            ]
    for node in graph.nodes.values():
        sources = [column_of(source) or source for source in node.sources]
        inputs = ", ".join(sources if len(sources) < 7 else [*sources[:4], f"and {len(sources) - 4} more"])
        size = 0 if node.common.like else sum(weight.numel() for weight in node.weights)
        weights = f"{size:,}{' frozen' * node.common.freeze}" if size else ""
        for stream in () if column_of(node.name) else node.outputs or [node.name]:
            kind = node.role
            if node.role in (ENCODER, MODEL):
                spec = graph.specs[stream]
                kind = f"{spec} of {spec.size:,}" if spec.vocabulary and spec.element != "float" else str(spec)
            yield [stream, node.declaration.name, kind, rows(node.cover), weights * (stream == node.name), inputs]
