"""`train --profile`: where a run's time goes."""

import json
from collections import defaultdict

from streamrun.engine import fast
from streamrun.engine.profiling import BACKWARD, FORWARD, Profiler
from streamrun.engine.trainer import Trainer
from streamrun.errors import shown
from streamrun.rundir.directory import RunDirectory

HEADER = ("part", "seconds", "share", "forward", "backward")


class Profile(Profiler):
    """As it gets the model between steps, they are not replayed. A replay has no parts to time."""

    def __init__(self) -> None:
        super().__init__()
        self.replay_blocker: str | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        self.replay_blocker = fast.why_not_replayed(trainer)
        super().on_train_start(trainer)

    def rows(self) -> list[tuple[str, ...]]:
        """The costliest part first."""
        by_part: defaultdict[tuple[str, bool], dict[str, float]] = defaultdict(dict)
        for part, seconds in self.seconds.items():
            by_part[part.name, bool(part.direction)][part.direction] = seconds
        whole, rows = sum(self.seconds.values()), []
        for (name, is_component), times in sorted(by_part.items(), key=lambda item: -sum(item[1].values())):
            total = sum(times.values())
            directions = [f"{times.get(way, 0):.3f}" if is_component else "" for way in (FORWARD, BACKWARD)]
            rows.append((name, f"{total:.3f}", f"{total / whole:.1%}", *directions))
        return rows

    def write_trace(self, directory: RunDirectory) -> list[str]:
        """Returns the notes that follow the table."""
        if not self.events:
            return []
        trace = directory.path / "trace.json"
        directory.write(trace, json.dumps({"traceEvents": self.events}).encode())
        verdict = "Without --profile, nothing is known to keep the step from being replayed."
        if self.replay_blocker:
            verdict = f"Without --profile too, the step is not replayed: {self.replay_blocker}."
        return [verdict, f"Chrome trace of the first steps: {shown(trace)}"]
