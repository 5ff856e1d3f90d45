"""Several processes that share each batch. With one, every method does nothing."""

import os
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from streamrun.errors import Failure, Mistake
from streamrun.loader.batch_sampler import Batch

_START_UP = timedelta(minutes=30)  # one rank may be far slower than another at reading the data


class RankLost(Failure):
    """Another rank failed, died or fell silent."""


class Distributed:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.group: Any = None  # the default one until training begins
        self._store: Any = None
        self._timeout = _START_UP

    @classmethod
    @contextmanager
    def joined(cls, rank: int, size: int, store: Any) -> Iterator["Distributed"]:
        ranks = cls(rank, size)
        with ranks.communicating(), _new_threads_wait_their_turn():
            ranks._store = _fresh_part(store, rank, size)
            distributed.init_process_group("gloo", store=ranks._store, rank=rank, world_size=size, timeout=_START_UP)
        try:
            yield ranks
        except BaseException as error:
            ranks.report_error(error)
            raise
        finally:
            distributed.destroy_process_group()

    @classmethod
    @contextmanager
    def of_launcher(cls) -> Iterator["Distributed"]:
        """Those that torchrun started, if it did."""
        if launched_size() == 1:
            yield cls()
            return
        try:
            store, rank, size = next(distributed.rendezvous("env://", timeout=_START_UP))
        except (ValueError, RuntimeError) as error:
            raise Failure(f"WORLD_SIZE is set, and the other ranks cannot be reached: {error}") from error
        with cls.joined(rank, size, store) as ranks:
            yield ranks

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def begin_training(self, device: torch.device, timeout: float) -> None:
        """From here on, a rank that is silent for `timeout` seconds counts as dead."""
        if self.size == 1:
            return
        self.gather(None)  # the slowest rank may take longer than that to get here
        self._timeout = timedelta(seconds=timeout)
        with self.communicating(), _new_threads_wait_their_turn():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            self.group = distributed.new_group(backend=backend, timeout=self._timeout)

    def portions(self, batches: list[Batch]) -> list[Batch]:
        """This rank's share of each batch."""
        return batches if self.size == 1 else [batch.portion(self.rank, self.size) for batch in batches]

    def report_error(self, error: BaseException) -> None:
        """Leaves the reason where the others will look once they find this rank gone."""
        if self._store and not isinstance(error, RankLost):
            with suppress(RuntimeError):
                self._store.compare_set("failure", "", f"Rank {self.rank}: {str(error) or 'it was interrupted.'}")

    @contextmanager
    def sharing_mistakes(self) -> Iterator[None]:
        """A mistake that any rank meets in the block is raised on all."""
        own = None
        try:
            yield
        except Mistake as mistake:
            own = mistake
        found = self.gather(str(own) if own else None)
        if own:
            raise own
        for rank, message in enumerate(found):
            if message:
                raise Mistake(f"Rank {rank}: {message}")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.communicating():
                distributed.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """The main rank's value, on every rank."""
        values = [value]
        if self.size > 1:
            with self.communicating():
                distributed.broadcast_object_list(values, 0, self.group)
        return values[0]

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Gives every rank the main rank's values."""
        if self.size == 1:
            return
        for tensor in tensors:
            packed = tensor.detach().contiguous()
            with self.communicating():
                distributed.broadcast(packed, 0, self.group)
            tensor.detach().copy_(packed)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replaces a tensor's values with their sum over the ranks."""
        if self.size > 1:
            with self.communicating():
                distributed.all_reduce(tensor, group=self.group)
        return tensor

    def max(self, numbers: list[int]) -> list[int]:
        """For each place in the list, the greatest number that any rank has there."""
        if self.size == 1:
            return numbers
        tensor = torch.tensor(numbers, dtype=torch.int64)
        with self.communicating():
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def merge_buffers(self, model: nn.Module) -> None:
        """Batch norm is averaged over the ranks that ran it most often. Other buffers become the main rank's."""
        if self.size == 1:
            return
        for module in model.modules():
            batches_seen = getattr(module, "num_batches_tracked", None)
            if not isinstance(batches_seen, Tensor):
                self.broadcast(module.buffers(recurse=False))
                continue
            counts = self.gather(int(batches_seen))
            most = max(counts)
            batches_seen.fill_(most)
            for buffer in module.buffers(recurse=False):
                if module.training and buffer.is_floating_point():
                    own = buffer.clone() if counts[self.rank] == most else torch.zeros_like(buffer)
                    buffer.copy_(self.sum(own) / counts.count(most))

    @contextmanager
    def communicating(self, runs_users_code: bool = False) -> Iterator[None]:
        """Turns torch's errors on losing another rank into `RankLost`, with that rank's own reason if it left one."""
        started = time.monotonic()
        try:
            yield
        except RuntimeError as error:
            # gloo raises no class of its own, and names its source files.
            is_from_backend = isinstance(error, distributed.DistError) or "gloo" in str(error).lower()
            if runs_users_code and not is_from_backend:
                raise
            raise RankLost(self._why_lost(error, waited=time.monotonic() - started)) from error

    def _why_lost(self, error: RuntimeError, waited: float) -> str:
        with suppress(RuntimeError):
            if self._store and self._store.check(["failure"]):
                return str(self._store.get("failure").decode())
        if waited >= 0.9 * self._timeout.total_seconds():
            return "Another rank did not answer in time (training.rank_timeout)."
        if isinstance(error, distributed.DistBackendError | torch.AcceleratorError | torch.OutOfMemoryError):
            return f"The ranks could not exchange their results: {error}"  # which may be this rank's own trouble
        return "Another rank died, or cannot be reached."


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


@contextmanager
def _new_threads_wait_their_turn() -> Iterator[None]:
    """Threads that start in the block do not push others off a core when they wake.

    Where every core is busy, gloo's network thread would otherwise displace the thread whose lock it then spins on.
    That costs each collective a millisecond, which is half the speed of a small model.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # a sandbox may not allow it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _fresh_part(store: Any, rank: int, size: int) -> Any:
    """torchrun's store may outlive a restart, with the dead ranks' addresses in it. Rank 0 hands out a new prefix."""
    token = secrets.token_hex(8)
    if rank == 0:
        deadline = time.monotonic() + _START_UP.total_seconds()
        for other in range(1, size):
            while not store.check([f"streamrun/{token}/arrived/{other}"]):
                if time.monotonic() > deadline:
                    raise RankLost(f"Rank {other} did not start.")
                their_token = store.get(f"streamrun/hello/{other}").decode()
                store.set(f"streamrun/reply/{their_token}", token)
                time.sleep(0.01)
    else:
        store.set(f"streamrun/hello/{rank}", token)
        token = store.get(f"streamrun/reply/{token}").decode()
        store.set(f"streamrun/{token}/arrived/{rank}", "")
    return distributed.PrefixStore(f"streamrun/{token}", store)
