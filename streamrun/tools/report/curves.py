"""A chart for each loss and metric, with all runs overlaid. Titles are HTML, so matplotlib never parses a name."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from streamrun.errors import import_extra
from streamrun.rundir.logs import PASS_COLUMNS, STEP_COLUMNS
from streamrun.rundir.summary import Row, Summary, read_log
from streamrun.tools.report.markup import Markup, tag

COLOURS = ("#2a6fdb", "#e8710a", "#1e9e5a", "#d1344b", "#8a56d6", "#8c613c", "#d65bb0", "#5f6b76", "#a8a315", "#12a7b8")
MOST_POINTS = 400
LEARNING_RATE = "learning rate"

_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#aab1b9",
    "axes.grid": True,
    "grid.color": "#eceef1",
    "axes.formatter.useoffset": False,
}


class Line(NamedTuple):
    points: np.ndarray  # step and value
    colour: str
    dashed: bool


def colour_of(number: int) -> str:
    """Runs past the first ten are grey."""
    return COLOURS[number] if number < len(COLOURS) else "#c3c9d0"


def charts(runs: Sequence[Summary]) -> list[Markup]:
    """The scores of whole passes come first, and then the losses and the learning rate of single steps."""
    by_pass: dict[str, list[Line]] = {}
    by_step: dict[str, list[Line]] = {}
    for number, run in enumerate(runs):
        for title, line in _pass_lines(read_log(run.directory.metrics), colour_of(number)):
            by_pass.setdefault(title, []).append(line)
        for title, line in _step_lines(read_log(run.directory.steps), colour_of(number)):
            by_step.setdefault(title, []).append(line)
    rate_is_constant = all(np.ptp(line.points[:, 1]) == 0 for line in by_step.get(LEARNING_RATE, ()))
    if rate_is_constant:
        by_step.pop(LEARNING_RATE, None)
    return [tag("figure", tag("figcaption", title), _chart(lines)) for title, lines in (by_pass | by_step).items()]


def _pass_lines(rows: list[Row], colour: str) -> Iterator[tuple[str, Line]]:
    """From metrics.csv, without the scores of groups."""
    if not rows:
        return
    for name in rows[0]:
        if name in PASS_COLUMNS or "/" in name:
            continue
        for split in ("validation", "train"):
            points = _points([row for row in rows if row["split"] == split], name)
            if len(points):
                yield name, Line(points, colour, dashed=split == "train")


def _step_lines(rows: list[Row], colour: str) -> Iterator[tuple[str, Line]]:
    """From steps.csv."""
    if len(rows) < 2:
        return
    for name in reversed(rows[0]):
        if name in STEP_COLUMNS and name != "lr":
            continue
        points = _points(rows, name)
        if len(points):
            yield LEARNING_RATE if name == "lr" else f"{name}, by batch", Line(points, colour, dashed=False)


def _points(rows: list[Row], name: str) -> np.ndarray:
    return thinned(np.array([(row["step"], row[name]) for row in rows if row[name] is not None], float))


def thinned(points: np.ndarray) -> np.ndarray:
    """Averages neighbouring points, where there are more than a chart can show."""
    if len(points) <= MOST_POINTS:
        return points
    return np.array([stretch.mean(0) for stretch in np.array_split(points, MOST_POINTS)])


def _chart(lines: list[Line]) -> Markup:
    with import_extra("matplotlib", "plot").rc_context(_STYLE):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(3.6, 2.5))
        axes = figure.add_axes((0.17, 0.17, 0.79, 0.8))
        axes.set_xlabel("step")
        axes.locator_params("x", nbins=5, integer=True)
        for points, colour, dashed in reversed(lines):
            style = {"linestyle": "--", "linewidth": 1, "alpha": 0.6} if dashed else {"linewidth": 1.5}
            axes.plot(*points.T, color=colour, marker="o" if len(points) == 1 else "", markersize=4, **style)
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return Markup(svg[svg.index("<svg") :])  # without the XML declaration
