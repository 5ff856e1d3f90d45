"""Asks Optuna for the next point. Each answer depends only on the seed and the points so far, so a search resumes."""

from collections.abc import Sequence
from typing import Any

from streamrun.errors import import_extra
from streamrun.tools.sweep.space import Point, Space, Span

ATTEMPTS = 200  # to find a point that has not been tried


class Search:
    def __init__(self, space: Space, method: str, points: int, seed: int) -> None:
        self.optuna = import_extra("optuna", "search")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.axes, self.seed = space.axes, seed
        self.distributions = {key: self._distribution(axis) for key, axis in space.axes.items()}
        self.random_points = points if method == "random" else min(10, max(2, points // 3))

    def propose(self, tried: Sequence[Point], costs: Sequence[float | None]) -> Point | None:
        """A cost is None while its trials run. Returns None when every point has been tried."""
        seed = (self.seed + len(tried) * ATTEMPTS) % 2**32
        if len(tried) >= self.random_points:
            point = self._ask(self._tpe_study(tried, costs, seed))
            if point not in tried:
                return point
        study = self.optuna.create_study(sampler=self.optuna.samplers.RandomSampler(seed))
        for _ in range(ATTEMPTS):
            point = self._ask(study)
            if point not in tried:
                return point
        return None

    def _tpe_study(self, tried: Sequence[Point], costs: Sequence[float | None], seed: int) -> Any:
        optuna = self.optuna
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=1, seed=seed))
        for point, cost in zip(tried, costs, strict=True):
            state = optuna.trial.TrialState["RUNNING" if cost is None else "COMPLETE"]
            values = {key: self._value(key, text) for key, text in point.items()}
            trial = optuna.trial.create_trial(state=state, value=cost, params=values, distributions=self.distributions)
            study.add_trial(trial)
        return study

    def _ask(self, study: Any) -> Point:
        values = study.ask(self.distributions).params
        return {key: self._text(axis, values[key]) for key, axis in self.axes.items()}

    def _text(self, axis: list[str] | Span, value: Any) -> str:
        if not isinstance(axis, Span) or axis.is_whole:
            return str(value)
        rounded = float(f"{value:.4g}")  # four digits can be read and typed again
        return repr(float(min(max(rounded, axis.low), axis.high)))

    def _value(self, key: str, text: str) -> Any:
        axis = self.axes[key]
        if not isinstance(axis, Span):
            return text
        return int(text) if axis.is_whole else float(text)

    def _distribution(self, axis: list[str] | Span) -> Any:
        distributions = self.optuna.distributions
        if not isinstance(axis, Span):
            return distributions.CategoricalDistribution(axis)
        if axis.is_whole:
            return distributions.IntDistribution(axis.low, axis.high, log=axis.log)
        return distributions.FloatDistribution(axis.low, axis.high, log=axis.log)
