"""Puts the page together."""

import os
from collections.abc import Iterator, Sequence
from importlib.resources import files
from pathlib import Path

import streamrun
from streamrun.errors import import_extra
from streamrun.jobs.listener import Listener
from streamrun.rundir.summary import Summary, by_data, cell_text, differences, joined
from streamrun.tools.report.curves import charts, colour_of
from streamrun.tools.report.details import details
from streamrun.tools.report.markup import Markup, note, prose, table, tag

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def page(runs: Sequence[Summary], split: str | None, worst: int, detailed: int, listener: Listener) -> bytes:
    """The first `detailed` runs are loaded and run on `split`. The rest of the page needs only the logs."""
    import_extra("matplotlib", "plot")
    title = ", ".join(dict.fromkeys(str(run.config.get("name")) for run in runs))
    labels = [
        tag("span", tag("i", style=f"background:{colour_of(number)}"), name, class_="run")
        for number, name in enumerate(_names(runs))
    ]
    body = [tag("h1", title), *_overview(runs, labels), *_differences(runs, labels), *_curves(runs, labels)]
    for run, label in zip(runs[:detailed], labels, strict=False):
        config = tag("details", tag("summary", "config.yaml"), tag("pre", run.directory.config.read_text("utf-8")))
        body += [tag("h2", label), note(_origin(run)), *details(run, split, worst, listener), config]
    if len(runs) > detailed > 0:
        body.append(note(f"The first {detailed} of {len(runs)} runs are shown in detail. --details shows more."))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", content=_POLICY, **{"http-equiv": "Content-Security-Policy"}),
        tag("title", title),
        tag("style", Markup(files(__package__).joinpath("style.css").read_text("utf-8"))),
    )
    html = tag("html", head, tag("body", *body, tag("footer", f"streamrun {streamrun.__version__}")), lang="en")
    return f"<!doctype html>\n{html}\n".encode(errors="backslashreplace")


def _names(runs: Sequence[Summary]) -> list[str]:
    """Their paths, without the folders that all share."""
    common = Path(os.path.commonpath([run.directory.path.parent for run in runs]))
    return [str(run.directory.path.relative_to(common)) for run in runs]


def _overview(runs: Sequence[Summary], labels: list[Markup]) -> Iterator[Markup]:
    heads = [{"status": run.status, "best epoch": run.best.get("epoch")} for run in runs]
    rows = joined(heads, [run.score_cells(with_groups=False) for run in runs])
    cells = ([label, *(cell_text(value, 4) for value in row.values())] for label, row in zip(labels, rows, strict=True))
    yield table(["run", *(key.replace(".", " ", 1) for key in rows[0])], cells, "numbers")


def _differences(runs: Sequence[Summary], labels: list[Markup]) -> Iterator[Markup]:
    groups = [group for group in by_data(runs) if len(group) > 1]
    if groups:
        yield tag("h2", "Settings that differ")
    for group in groups:
        names = [labels[runs.index(run)] for run in group]
        rows = joined(differences([run.config for run in group]))
        settings = list(rows[0])
        cells = [[prose(cell_text(value)) for value in row.values()] for row in rows]
        if not settings:
            yield note("None.")
        elif len(settings) > len(names):  # the longer side goes down the page
            yield table(["setting", *names], zip(settings, *cells, strict=True))
        else:
            yield table(["run", *settings], ([name, *row] for name, row in zip(names, cells, strict=True)))


def _curves(runs: Sequence[Summary], labels: list[Markup]) -> Iterator[Markup]:
    figures = charts(runs)
    if figures:
        yield tag("h2", "Curves")
        yield tag("p", *labels, tag("span", "solid: validation, dashed: training", class_="note"), class_="legend")
        yield tag("div", *figures, class_="charts")


def _origin(run: Summary) -> str:
    """A line on how the run ended, and when, where and from which commit it was trained."""
    record = run.record
    ending = f"{run.status}: {record['reason']}" if record.get("reason") else run.status
    facts = [ending, f"started {record.get('started')}"]
    if record.get("device"):
        facts.append(record["device"])
    if record.get("git"):
        changes = " with changes" if record["git"]["dirty"] else ""
        facts.append(f"commit {record['git']['commit'][:10]}{changes}")
    return " · ".join(facts)
