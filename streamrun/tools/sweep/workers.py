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
STOPS = (signal.SIGINT, signal.SIGTERM)
SMALL_BYTES = 2**29
SMALL_TRIALS_ON_A_GPU = 4


class Needs(NamedTuple):
    """Of a trial."""

    threads: int
    device: str
    bytes: float  # on its device, roughly


class Slot(NamedTuple):
    threads: int
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


def machine() -> tuple[int, list[str]]:
    """The cores and the GPUs that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count, visible = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return cores, visible.split(",")[:count] if visible else list(map(str, range(count)))


def choose_slots(needs: list[Needs], trials: int, jobs: int | None, cores: int, gpus: list[str]) -> list[Slot]:
    """A slot runs one trial at a time. Trials that name their GPU keep it; the others are dealt out."""
    devices = {need.device for need in needs} - {"cpu"}
    named = any(":" in device for device in devices)
    if jobs is None:
        jobs = cores // max(need.threads for need in needs)
        if devices and gpus:
            share = SMALL_TRIALS_ON_A_GPU if max(need.bytes for need in needs) <= SMALL_BYTES else 1
            jobs = min(jobs, share * (1 if named else len(gpus)))
    jobs = max(1, min(jobs, trials))
    dealt = gpus if devices and not named else []
    return [Slot(max(1, cores // jobs), dealt[number % len(dealt)] if dealt else None) for number in range(jobs)]


@contextmanager
def forkable() -> Iterator[int]:
    """Gives the threads that torch would have used."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking for a GPU would start CUDA
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield threads
    finally:
        torch.set_num_threads(threads)


class Workers:
    def __init__(self, slots: list[Slot]) -> None:
        self.free = slots[::-1]
        self.running: dict[int, tuple[str, Any, Connection, Slot]] = {}
        self.signal: int | None = None  # the first that arrived
        self._context: Any = multiprocessing.get_context("fork" if FORKS else "spawn")

    def __enter__(self) -> "Workers":
        self._handlers = {number: signal.signal(number, self._pass_on) for number in STOPS}
        return self

    def __exit__(self, *error: Any) -> None:
        for _, process, _, _ in self.running.values():
            process.terminate()
        while self.running:
            self.next_ended()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def start(self, name: str, work: Callable[[], Any]) -> None:
        slot, (reader, writer) = self.free.pop(), self._context.Pipe(duplex=False)
        process = self._context.Process(target=_serve, args=(work, slot, writer))
        signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)  # until the child has dropped this process's handlers
        try:
            process.start()
            self.running[process.sentinel] = name, process, reader, slot
            if self.signal:
                os.kill(process.pid, self.signal)
        except OSError as error:
            raise Failure(f"cannot start trial {name}: {error.strerror}. Try fewer --jobs.") from error
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
            writer.close()

    def next_ended(self) -> tuple[str, str | None]:
        """Waits for a trial to end, and gives its name and, unless it finished, why not."""
        sentinel: Any = wait(list(self.running))[0]
        name, process, reader, slot = self.running.pop(sentinel)
        process.join()
        self.free.append(slot)
        with reader:
            try:
                return name, reader.recv()
            except EOFError:
                code = process.exitcode
                return name, f"its process {f'died: {signal.strsignal(-code)}' if code < 0 else f'exited with {code}'}."

    def _pass_on(self, number: int, frame: Any) -> None:
        self.signal = self.signal or number
        for _, process, _, _ in self.running.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, number)


def _serve(work: Callable[[], Any], slot: Slot, result: Connection) -> None:
    gc.freeze()  # collecting among inherited objects would copy their memory
    os.setpgid(0, 0)  # Ctrl-C then comes once, through the sweep. Twice would mean "do not save".
    for number in STOPS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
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
    result.send(reason and reason[:1000])


def _stop_when_orphaned() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
