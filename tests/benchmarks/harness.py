"""Runs contenders as processes of their own, and prints one table row for each comparison."""

import itertools
import os
import subprocess
import sys
from typing import NamedTuple

from tests.support import ROOT

# A fresh process measures its child's peak alone. A large parent's memory would count from the fork.
_MEASURED = (
    "import resource, subprocess, sys, time; start = time.perf_counter(); status = subprocess.call(sys.argv[1:]);"
    "print('', time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr);"
    "sys.exit(status)"
)


class Process(NamedTuple):
    seconds: float
    peak_mb: float
    stdout: str


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self._numbers = itertools.count()

    def fresh(self, stem="run"):
        """A path that does not exist yet."""
        return self.folder / f"{stem}{next(self._numbers)}"

    def python(self, *arguments, repeats=1):
        """The run with the median time. Bytecode is kept, as it is for users."""
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
        command = [sys.executable, "-S", "-c", _MEASURED, sys.executable, *map(str, arguments)]
        found = []
        for _ in range(repeats):
            result = subprocess.run(
                command, cwd=self.folder, env=environment | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
            )
            if result.returncode:
                raise RuntimeError(f"{arguments} failed:\n{result.stderr[-3000:]}")
            seconds, kilobytes = result.stderr.split()[-2:]
            found.append(Process(float(seconds), int(kilobytes) / 1024, result.stdout))
        return sorted(found)[repeats // 2]

    def streamrun(self, *arguments, repeats=1):
        return self.python("-m", "streamrun", *arguments, repeats=repeats)

    def compare(self, work, ours, peer, theirs, at_least=None, unit="s"):
        """Both figures are costs, so the ratio is the peer's over ours."""
        target, verdict = (
            (f"{at_least:.3g}x", "met" if theirs / ours >= at_least else "MISSED") if at_least else ("", "")
        )
        self._row(work, _figure(ours, unit), peer, _figure(theirs, unit), f"{theirs / ours:.2f}x", target, verdict)

    def report(self, work, ours, unit="s", at_most=None):
        target, verdict = (_figure(at_most, unit), "met" if ours <= at_most else "MISSED") if at_most else ("", "")
        self._row(work, _figure(ours, unit), "", "", "", target, verdict)

    def not_run(self, work, why):
        self._row(work, "", "", "", "", "", f"not run: {why}")

    def _row(self, *cells):
        print("| " + " | ".join(cells) + " |", flush=True)


def _figure(value, unit):
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"
