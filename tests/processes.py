"""Commands as real processes, forked from one that has imported torch, and what their runs leave."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from multiprocessing import forkserver
from pathlib import Path

from streamrun.rundir import checkpoints
from tests.support import ROOT, read_csv

_CONTEXT = multiprocessing.get_context("forkserver")
PATIENCE = 120  # seconds


class Command:
    """`before` is called in the new process, with `given`."""

    def __init__(self, *arguments, environment=None, before=None, given=()):
        _CONTEXT.set_forkserver_preload(["tests.warm", "tests.processes", "pytest"])
        with contextlib.chdir(ROOT):
            forkserver.ensure_running()
        descriptor, self._output = tempfile.mkstemp(".log", dir=Path.cwd())
        os.close(descriptor)
        environment = dict(os.environ) | (environment or {})
        self.process = _CONTEXT.Process(
            target=_main, args=(list(map(str, arguments)), environment, self._output, before, given)
        )
        self.process.start()

    @property
    def output(self):
        return Path(self._output).read_text()

    def send(self, number):
        os.kill(self.process.pid, number)

    def wait(self):
        """The exit status, or minus the signal that killed it."""
        self.process.join(PATIENCE)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.output)
        return self.process.exitcode

    def ends(self, status=0):
        assert self.wait() == status, f"{self.process.exitcode}: {self.output}"
        return self.output


def _main(arguments, environment, output, before, given):
    from streamrun.cli.main import cli

    os.environ.update(environment)
    file = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(file, 1)
    os.dup2(file, 2)
    if before:
        before(*given)
    cli(arguments, prog_name="streamrun")


def die_before_rename(number, folder):
    """The file is then written whole, and does not have its name yet."""
    left = [number]

    def hear(event, arguments):
        if event == "os.rename" and str(arguments[1]).startswith(str(folder)):
            left[0] -= 1
            if not left[0]:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hear)


def limit_files(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def until(condition, pause=0.005):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def record(run):
    return json.loads((run / "run.json").read_text())


def weights(run, name="last"):
    return checkpoints.read(run / "checkpoints" / f"{name}.safetensors")[0]


def remains(run):
    """All that a run leaves, but for times and places."""
    found = {"files": sorted(str(file.relative_to(run)) for file in run.rglob("*") if "__pycache__" not in file.parts)}
    for file in (run / "checkpoints").glob("*.safetensors"):
        tensors, state = checkpoints.read(file)
        found[file.name] = (
            state.get("step"),
            state.get("scores"),
            {key: t.numpy().tobytes() for key, t in tensors.items()},
        )
    found["metrics"] = [row | {"seconds": None} for row in read_csv(run / "metrics.csv")]
    found |= {file.name: file.read_bytes() for file in (run / "steps.csv", *run.glob("exports/*"))}
    return found | {key: record(run)[key] for key in ("status", "reason", "best", "scores")}
