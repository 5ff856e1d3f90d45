"""The trials' scores: a row for each, and for each point the mean and spread over its seeds and folds."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from streamrun.engine.early_stopping import Monitor
from streamrun.rundir.summary import Row, Summary, joined
from streamrun.tools.sweep.space import Point


@dataclass
class Trial:
    name: str  # of its directory
    point: Point
    repeat: Point  # its seed and fold
    status: str = "waiting"
    reason: str | None = None
    run: Summary | None = None

    @property
    def labels(self) -> Point:
        """With one `fold` for all data sets."""
        return self.point | {key.rpartition(".")[2]: value for key, value in self.repeat.items()}

    def score(self, split: str, name: str | None) -> float | None:
        """No name stands for the weighted sum of the validation losses."""
        if self.status != "finished" or not self.run:
            return None
        value = self.run.scores.get(split, {}).get(name) if name else self.run.best.get("objective")
        return value if value is not None and math.isfinite(value) else None


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample's standard deviation

    def __str__(self) -> str:
        return f"{self.mean:#.4g}" + ("" if self.deviation is None else f" ± {self.deviation:.2g}")


@dataclass
class Group:
    """The trials of one point."""

    trials: list[Trial]

    def spread(self, split: str, name: str | None) -> Spread | None:
        """None unless every trial has the score: a mean over some of the folds could not be compared."""
        values = [value for trial in self.trials if (value := trial.score(split, name)) is not None]
        if len(values) < len(self.trials):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if values[1:] else None)

    def cost(self, goal: Monitor | None) -> float:
        """On validation, signed so that lower is better."""
        spread = goal and self.spread("validation", goal.name)
        return goal.sign * spread.mean if goal and spread else math.inf

    def names(self, split: str) -> list[str]:
        return [
            name for trial in self.trials if trial.run for name in trial.run.scores.get(split, ()) if "/" not in name
        ]


def ranked(groups: list[Group], goal: Monitor | None) -> list[tuple[int | None, Group]]:
    in_order = sorted(groups, key=lambda group: group.cost(goal))
    return [(rank if group.cost(goal) < math.inf else None, group) for rank, group in enumerate(in_order, 1)]


def summary_rows(groups: list[Group], goal: Monitor | None) -> list[Row]:
    trials = [(rank, trial) for rank, group in ranked(groups, goal) for trial in group.trials]
    finished = [trial.run if trial.status == "finished" else None for _, trial in trials]
    return joined(
        [{"trial": trial.name, "rank": rank, "status": trial.status, **trial.labels} for rank, trial in trials],
        [{"epoch": run.best.get("epoch"), **run.score_cells()} if run else {} for run in finished],
        [{"reason": trial.reason} for _, trial in trials],
    )
