"""A chart for each loss and metric, with all runs overlaid. Names stay in the HTML, so matplotlib parses none."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamrun.errors import import_extra
from streamrun.jobs.assemble import PASS_COLUMNS, STEP_COLUMNS
from streamrun.rundir.summary import Row, Summary, read_log
from streamrun.tools.report.markup import Markup, tag

COLOURS = ("#2a6fdb", "#e8710a", "#1e9e5a", "#d1344b", "#8a56d6", "#8c613c", "#d65bb0", "#5f6b76", "#a8a315", "#12a7b8")
MOST_POINTS = 400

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
    by_pass: dict[str, list[Line]] = {}
    by_step: dict[str, list[Line]] = {}

    def add(lines: dict[str, list[Line]], title: str, rows: list[Row], name: str, run: int, dashed: bool) -> None:
        if points := [(row["step"], row[name]) for row in rows if row[name] is not None]:
            lines.setdefault(title, []).append(Line(thinned(np.array(points, float)), colour_of(run), dashed))

    for number, run in enumerate(runs):
        passes, steps = read_log(run.directory.metrics), read_log(run.directory.steps)
        for name in passes[0] if passes else ():
            for split in ("validation", "train") if name not in PASS_COLUMNS and "/" not in name else ():
                add(by_pass, name, [row for row in passes if row["split"] == split], name, number, split == "train")
        for name in reversed(steps[0]) if steps[1:] else ():
            if name == "lr" or name not in STEP_COLUMNS:
                add(by_step, "learning rate" if name == "lr" else f"{name}, by batch", steps, name, number, False)
    if all(np.ptp(line.points[:, 1]) == 0 for line in by_step.get("learning rate", ())):
        by_step.pop("learning rate", None)
    return [tag("figure", tag("figcaption", title), _chart(lines)) for title, lines in (by_pass | by_step).items()]


def thinned(points: np.ndarray) -> np.ndarray:
    """The means of equal stretches, where there are more points than a chart can show."""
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
        figure.savefig(
            text := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])
