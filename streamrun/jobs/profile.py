"""`train --profile`: where a run's time goes."""

import json
import time

from streamrun.engine.profiling import BACKWARD, FORWARD, Profiler
from streamrun.errors import shown
from streamrun.jobs.assemble import Assembly
from streamrun.jobs.build import Setup
from streamrun.jobs.listener import Listener
from streamrun.rundir.directory import RunDirectory

HEADER = ("part", "seconds", "share", "forward", "backward")

_BEFORE, _AFTER = "reading, encoding and building", "test and exports"


class Profile(Listener):
    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.profiler: Profiler | None = None

    def opened(self, directory: RunDirectory, setup: Setup, step: int) -> None:
        self.directory, self.trace = directory, directory.path / "trace.json"

    def assembled(self, assembly: Assembly) -> None:
        self.profiler = Profiler(assembly.loop)
        self.profiler.seconds[_BEFORE, ""] = time.perf_counter() - self.started  # type: ignore[assignment]

    def trained(self) -> None:
        if self.profiler:
            self.profiler.switch((_AFTER, ""))

    def closed(self, status: str) -> None:
        if self.profiler and status == "finished":
            self.profiler.switch((_AFTER, ""))
            self.directory.write(self.trace, json.dumps({"traceEvents": self.profiler.events}).encode())

    def rows(self) -> list[tuple[str, ...]]:
        """The costliest part first."""
        seconds = self.profiler.seconds if self.profiler else {}
        parts = {(name, bool(way)) for name, way in seconds}
        times = {
            part: [seconds.get((part[0], way), 0.0) for way in ((FORWARD, BACKWARD) if part[1] else ("",))]
            for part in parts
        }
        return [
            (
                name,
                f"{sum(own):.3f}",
                f"{sum(own) / sum(seconds.values()):.1%}",
                *([f"{t:.3f}" for t in own] if own[1:] else ["", ""]),
            )
            for (name, _), own in sorted(times.items(), key=lambda entry: -sum(entry[1]))
        ]

    def notes(self) -> list[str]:
        if not self.profiler:
            return []
        blocker = self.profiler.blocker
        return [
            f"On a GPU, the step runs without a CUDA graph: {blocker}."
            if blocker
            else "Nothing prevents capture as a CUDA graph.",
            f"Chrome trace of the first steps: {shown(self.trace)}",
        ]
