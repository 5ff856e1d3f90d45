"""The trials' scores: a row for each, and for each point the mean and spread over its seeds and folds."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from streamrun.engine.monitor import Monitor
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
        """Its settings as they are shown, with one `fold` in place of each data set's `data.NAME.fold`."""
        return self.point | {key.rpartition(".")[2]: value for key, value in self.repeat.items()}

    def score(self, split: str, name: str | None) -> float | None:
        """None unless the trial finished with a finite score. Without a name, the weighted validation loss."""
        if self.status != "finished" or not self.run:
            return None
        value = self.run.scores.get(split, {}).get(name) if name else self.run.best.get("objective")
        return value if value is not None and math.isfinite(value) else None


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # the sample's standard deviation

    def __str__(self) -> str:
        if self.deviation is None:
            return f"{self.mean:#.4g}"
        return f"{self.mean:#.4g} ± {self.deviation:.2g}"


@dataclass
class Group:
    """The trials of one point."""

    trials: list[Trial]

    @property
    def has_ended(self) -> bool:
        return all(trial.status not in ("waiting", "running") for trial in self.trials)

    def spread(self, split: str, name: str | None) -> Spread | None:
        """None unless every trial has the score: a mean over some of the folds could not be compared."""
        scores = [trial.score(split, name) for trial in self.trials]
        values = [score for score in scores if score is not None]
        if len(values) < len(scores):
            return None
        return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)

    def cost(self, goal: Monitor | None) -> float:
        """The mean validation score, signed so that lower is better. Infinite where there is none."""
        if goal is None:
            return math.inf
        spread = self.spread("validation", goal.name)
        return math.inf if spread is None else goal.sign * spread.mean

    def names(self, split: str) -> list[str]:
        """The names of its trials' scores, without those of groups."""
        runs = [trial.run for trial in self.trials if trial.run]
        return [name for run in runs for name in run.scores.get(split, ()) if "/" not in name]


def ranked(groups: list[Group], goal: Monitor | None) -> list[tuple[int | None, Group]]:
    """The best group first, each with its rank. Groups without a score come last, and have no rank."""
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
