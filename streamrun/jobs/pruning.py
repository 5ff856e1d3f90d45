"""Which components some streams need. The others are not built, and a trained run does without their code."""

import itertools
from collections.abc import Iterable

from streamrun.errors import Problem
from streamrun.graph.declaration import LOSS, METRIC, MODEL
from streamrun.graph.graph import Graph
from streamrun.graph.meaning import lacks_meaning
from streamrun.graph.node import Outline
from streamrun.graph.wiring import Wiring, component_of


class Pruning:
    def __init__(self, wiring: Wiring, streams: Iterable[str], outline: Outline) -> None:
        """Without a run, `outline` is empty."""
        self._outline = outline
        self._required = wiring.with_upstream(component_of(stream) for stream in streams)
        # A prediction may learn its classes or units from a loss or metric, so those on it are built too.
        self.components = self._required
        while scorers := {name for name in outline.keys() - self.components if self._compares(name, self.components)}:
            self.components = wiring.with_upstream(self.components | scorers)

    def can_ignore(self, problem: Problem, graph: Graph) -> bool:
        """Whether a component that could not be declared, as when its library is missing, makes no difference."""
        section, name, *_ = [*problem.key.split("."), ""]
        if section != "pipeline" or not self._outline or name in self._required:
            return False
        if name not in self.components:
            return True
        compared = self._compared_by(name)
        return bool(compared) and not any(lacks_meaning(graph, stream) for stream in compared if stream in graph.specs)

    def _compares(self, scorer: str, components: set[str]) -> bool:
        return any(component_of(stream) in components for stream in self._compared_by(scorer))

    def _compared_by(self, name: str) -> list[str]:
        """For a loss or a metric, those of its prediction and target that might learn from the other."""
        entry = self._outline.get(name)
        if entry is None or entry["role"] not in (LOSS, METRIC):
            return []
        pair = [stream for streams in entry["inputs"].values() for stream in streams][:2]
        return [stream for stream, other in itertools.permutations(pair, 2) if self._might_learn(stream, other)]

    def _might_learn(self, stream: str, target: str) -> bool:
        producer = self._outline.get(component_of(stream))
        if producer is None or producer["role"] != MODEL:
            return False
        is_first_output = stream == component_of(stream)
        return not (is_first_output and target in producer["sized_by"].values())
