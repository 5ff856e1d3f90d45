"""The score that a run is judged by, and what its validations have shown so far."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from streamrun.config.training import Best
from streamrun.engine.metrics import Metrics
from streamrun.errors import Mistake, suggest
from streamrun.graph.declaration import LOSS
from streamrun.graph.graph import Graph


@dataclass
class Monitor:
    """A score, signed so that lower is better. Without a name it is the weighted sum of the losses."""

    name: str | None = None
    sign: int = 1

    def of(self, metrics: Metrics) -> float | None:
        value = metrics.objective if self.name is None else metrics.values.get(self.name)
        return None if value is None or math.isnan(value) else self.sign * value

    def __str__(self) -> str:
        return self.name or "the validation loss"


@dataclass
class ValidationHistory:
    """It is saved with the run, under these names."""

    history: list[float] = field(default_factory=list)  # of the score that picks the best weights
    to_beat: float | None = None  # for early stopping
    without_gain: int = 0

    def add(self, score: float | None) -> bool:
        """Returns whether it is better than all before it."""
        if score is None:
            return False
        is_best = all(score < earlier for earlier in self.history)
        self.history.append(score)
        return is_best


def make_monitor(best: Best, graph: Graph, score_names: Sequence[str]) -> Monitor:
    higher_is_better: bool | None = False
    if best.metric is not None:
        if best.metric not in score_names:
            raise Mistake(f"no loss or metric is named '{best.metric}'.{suggest(best.metric, score_names)}")
        node = graph.nodes[best.metric.partition("/")[0]]
        higher_is_better = False if node.role == LOSS else node.hooks.higher_is_better
    if best.mode:
        higher_is_better = best.mode == "max"
    if higher_is_better is None:
        raise Mistake(f"'{best.metric}' does not say which way is better. Add 'mode: max' or 'mode: min' to 'best'.")
    return Monitor(best.metric, -1 if higher_is_better else 1)
