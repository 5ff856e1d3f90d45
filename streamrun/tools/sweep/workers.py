"""Runs each trial in a process of its own, forked from this one, which has torch imported and the data encoded.

A fork is safe only while this process has started neither OpenMP's threads nor CUDA. So it computes on one thread and
on the CPU, and each child picks its own threads and GPU. Arrow starts its threads anew after a fork.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from streamrun.errors import Failure, Interrupted, Mistake
from streamrun.plugins import describe

FORKS = sys.platform == "linux"  # macOS's system libraries do not survive a fork
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SMALL_BYTES = 2**29
SMALL_TRIALS_ON_A_GPU = 4


class Needs(NamedTuple):
    """What a trial needs of the machine."""

    threads: int
    device: str
    bytes: float  # on its device, roughly


class Slot(NamedTuple):
    """A share of the machine, which runs one trial at a time."""

    threads: int
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


class _Worker(NamedTuple):
    name: str
    process: Any
    result: Connection
    slot: Slot


def machine() -> tuple[int, list[str]]:
    """The cores and the GPUs that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count = torch.cuda.device_count()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    return cores, gpus


def choose_slots(needs: list[Needs], trials: int, jobs: int | None, cores: int, gpus: list[str]) -> list[Slot]:
    """The slots take the GPUs in turn, unless the trials name theirs, as in `cuda:1`."""
    uses_gpus = bool(gpus) and any(need.device != "cpu" for need in needs)
    names_gpu = any(":" in need.device for need in needs)
    if jobs is None:
        jobs = cores // max(need.threads for need in needs)
        if uses_gpus:
            per_gpu = SMALL_TRIALS_ON_A_GPU if max(need.bytes for need in needs) <= SMALL_BYTES else 1
            jobs = min(jobs, per_gpu if names_gpu else per_gpu * len(gpus))
    jobs = max(1, min(jobs, trials))
    threads = max(1, cores // jobs)
    if uses_gpus and not names_gpu:
        return [Slot(threads, gpus[number % len(gpus)]) for number in range(jobs)]
    return [Slot(threads, None) for _ in range(jobs)]


@contextmanager
def forkable() -> Iterator[int]:
    """Keeps this process safe to fork, and yields the number of threads that torch would have used."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking for a GPU would start CUDA
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


class Workers:
    """A pool with a new process for each trial, so that one that is killed leaves the others running."""

    def __init__(self, slots: list[Slot]) -> None:
        self.free = slots[::-1]
        self.running: dict[int, _Worker] = {}  # by the sentinel of its process
        self.signal: int | None = None  # the first that arrived
        self._context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")

    def __enter__(self) -> "Workers":
        self._handlers = {number: signal.signal(number, self._forward_signal) for number in STOP_SIGNALS}
        return self

    def __exit__(self, *error: Any) -> None:
        for worker in self.running.values():
            worker.process.terminate()
        while self.running:
            self.next_ended()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, name: str, work: Callable[[], Any]) -> None:
        slot = self.free.pop()
        reader, writer = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_run_in_child, args=(work, slot, writer))
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until the child has dropped this process's handlers
        try:
            process.start()
            self.running[process.sentinel] = _Worker(name, process, reader, slot)
            if self.signal:
                os.kill(process.pid, self.signal)
        except OSError as error:
            raise Failure(f"cannot start trial {name}: {error.strerror}. Try fewer --jobs.") from error
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            writer.close()

    def next_ended(self) -> tuple[str, str | None]:
        """Waits for a trial to end. Returns its name, and the reason if it did not finish."""
        sentinel: Any = wait(list(self.running))[0]
        worker = self.running.pop(sentinel)
        worker.process.join()
        self.free.append(worker.slot)
        with worker.result, suppress(EOFError):
            return worker.name, worker.result.recv()
        code = worker.process.exitcode  # it ended without sending a result
        if code < 0:
            return worker.name, f"its process died: {signal.strsignal(-code)}."
        return worker.name, f"its process exited with {code}."

    def _forward_signal(self, number: int, frame: Any) -> None:
        self.signal = self.signal or number
        for worker in self.running.values():
            with suppress(ProcessLookupError):
                os.kill(worker.process.pid, number)


def _run_in_child(work: Callable[[], Any], slot: Slot, result: Connection) -> None:
    gc.freeze()  # collecting among inherited objects would copy their memory
    os.setpgid(0, 0)  # Ctrl-C then comes once, through the sweep. Twice would mean "do not save".
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    if slot.gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = slot.gpu
    torch.set_num_threads(slot.threads)
    pa.set_cpu_count(slot.threads)
    reason = None
    try:
        work()
    except (Mistake, Failure, Interrupted) as error:
        reason = str(error)
    except (Exception, KeyboardInterrupt) as error:
        reason = describe(error)
    result.send(reason[:1000] if reason else None)  # more could fill the pipe, which is read only after the exit


def _stop_when_orphaned() -> None:
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
