"""Which weights are the best so far, and when to stop before the limit."""

from dataclasses import dataclass, field

from streamrun.config.experiment import Experiment
from streamrun.config.training import Best
from streamrun.engine.metrics import Metrics
from streamrun.errors import Mistake, Problems, suggest
from streamrun.graph.declaration import LOSS
from streamrun.graph.graph import Graph


@dataclass
class Monitor:
    """A score, signed so that lower is better. Without a name it is the weighted sum of the losses."""

    name: str | None
    sign: int

    def of(self, scores: Metrics) -> float | None:
        value = scores.objective if self.name is None else scores.values.get(self.name)
        return None if value is None or value != value else self.sign * value

    def __str__(self) -> str:
        return self.name or "the validation loss"


@dataclass
class Standing:
    """What the validations so far add up to. It is saved with the run."""

    history: list[float] = field(default_factory=list)  # of the goal that picks the best weights
    to_beat: float | None = None  # for early stopping
    without_gain: int = 0


class Judge:
    def __init__(self, experiment: Experiment, graph: Graph, names: list[str], validates: bool) -> None:
        """`names` are the scores that a pass gives."""
        self.graph, self.names, self.stopping = graph, names, experiment.training.early_stopping
        training, problems = experiment.training, Problems()
        for key, is_set in (
            ("best", training.best != Best()),
            ("early_stopping", self.stopping),
            ("validate_every", training.validate_every),
        ):
            if is_set and not validates:
                message = "needs a validation split. Add 'validation: 10%' to a data set."
                problems.add(message, experiment.place(f"training.{key}"), f"training.{key}")
        self.best = self.patient = Monitor(None, 1)
        with problems.collect(experiment.place("training.best"), "training.best"):
            self.best = self.patient = self.goal(training.best)
        if self.stopping and (self.stopping.metric or self.stopping.mode):
            with problems.collect(experiment.place("training.early_stopping"), "training.early_stopping"):
                self.patient = self.goal(Best(metric=self.stopping.metric or self.best.name, mode=self.stopping.mode))
        self.targets = []
        for name, value in training.stop_at.items():
            with problems.collect(experiment.place("training.stop_at"), "training.stop_at"):
                mode = training.best.mode if name == self.best.name else None
                self.targets.append((self.goal(Best(metric=name, mode=mode)), value))
        problems.raise_any()

    def is_best(self, scores: Metrics, standing: Standing) -> bool:
        if (value := self.best.of(scores)) is None:
            return False
        standing.history.append(value)
        return all(value < earlier for earlier in standing.history[:-1])

    def reason_to_stop(self, scores: Metrics, standing: Standing) -> str | None:
        for goal, target in self.targets:
            if (value := goal.of(scores)) is not None and value <= goal.sign * target:
                return f"{goal} reached the target of {target:g}"
        if self.stopping and (value := self.patient.of(scores)) is not None:
            if standing.to_beat is None or value < standing.to_beat - self.stopping.min_delta:
                standing.to_beat, standing.without_gain = value, 0
            else:
                standing.without_gain += 1
            if standing.without_gain >= self.stopping.patience:
                count = standing.without_gain
                return f"stopped early: {self.patient} did not improve in {count} validation{'s' * (count > 1)}"
        return None

    def goal(self, best: Best) -> Monitor:
        higher: bool | None = False
        if best.metric is not None:
            if best.metric not in self.names:
                raise Mistake(f"no loss or metric is named '{best.metric}'.{suggest(best.metric, self.names)}")
            node = self.graph.nodes[best.metric.partition("/")[0]]
            higher = False if node.role == LOSS else getattr(node.instance, "higher_is_better", None)
        if best.mode is None and higher is None:
            raise Mistake(
                f"'{best.metric}' does not say which way is better. Add 'mode: max' or 'mode: min' to 'best'."
            )
        return Monitor(best.metric, -1 if (best.mode == "max" if best.mode else higher) else 1)
