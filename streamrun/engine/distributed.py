"""Several processes that share each batch. With one, every method does nothing."""

import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn

from streamrun.engine.neighbours import Neighbours
from streamrun.engine.optim import Gradients
from streamrun.errors import Failure, Mistake
from streamrun.graph.values import Loss

_START_UP = timedelta(minutes=30)  # one rank may be far slower than another at reading the data
_GATHERED_BYTES = 2**19  # below this, gloo gathers in fewer round trips than it reduces in


class RankLost(Failure):
    """Another rank failed, died or fell silent."""


class Distributed:
    def __init__(self, rank: int = 0, size: int = 1, neighbours: Neighbours | None = None) -> None:
        self.rank, self.size, self._neighbours = rank, size, neighbours
        self._store: Any = None
        self.wish: Callable[[], int] = int  # what this rank asks of the loop. It travels with the losses.
        self._wishes = [0.0]
        self._group: Any = None

    @classmethod
    @contextmanager
    def joined(cls, rank: int, size: int, store: Any, neighbours: Neighbours | None = None) -> Iterator["Distributed"]:
        ranks = cls(rank, size, neighbours)
        with ranks._talking():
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
        if self._neighbours:
            self._neighbours.timeout = timeout
        if self.size > 1:
            self.gather(None)
            with self._talking():
                backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
                self._group = distributed.new_group(backend=backend, timeout=timedelta(seconds=timeout))

    def report_error(self, error: BaseException) -> None:
        """Leaves the reason where the others will look once they find this rank gone."""
        if self._store and not isinstance(error, RankLost):
            with suppress(RuntimeError):
                self._store.compare_set("failure", "", f"Rank {self.rank}: {str(error) or 'it was interrupted.'}")

    @contextmanager
    def together(self) -> Iterator[None]:
        """A mistake that any rank meets in the block is raised on all."""
        own = None
        try:
            yield
        except Mistake as mistake:
            own = mistake
        found = self.gather(own and str(own))
        if own:
            raise own
        for rank, message in enumerate(found):
            if message:
                raise Mistake(f"Rank {rank}: {message}")

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self._talking():
                distributed.all_gather_object(values, value, self._group)
        return values

    def broadcast_object(self, value: Any) -> Any:
        """The leader's value, on every rank."""
        values = [value]
        if self.size > 1:
            with self._talking():
                distributed.broadcast_object_list(values, 0, self._group)
        return values[0]

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Gives every rank the leader's values."""
        for tensor in tensors if self.size > 1 else ():
            packed = tensor.detach().contiguous()
            with self._talking():
                distributed.broadcast(packed, 0, self._group)
            tensor.detach().copy_(packed)

    def merge_buffers(self, modules: Iterable[nn.Module]) -> None:
        """Batch norm is averaged over the ranks that ran it most often. Other buffers become the leader's."""
        for part in (part for module in modules for part in module.modules()) if self.size > 1 else ():
            if not isinstance(runs := getattr(part, "num_batches_tracked", None), Tensor):
                self.share(part.buffers(recurse=False))
                continue
            counts = self.gather(int(runs))
            runs.fill_(most := max(counts))
            for buffer in part.buffers(recurse=False) if part.training else ():
                if buffer.is_floating_point():
                    buffer.copy_(self._sum(buffer.reshape(-1) * (counts[self.rank] == most)).view_as(buffer))
                    buffer.div_(counts.count(most))

    def wanted(self) -> int:
        """The strongest wish of any rank, as of the last step."""
        return self.wish() if self.size == 1 else int(max(self._wishes))

    def sum_losses(self, losses: dict[str, Loss], names: list[str], device: torch.device) -> dict[str, Loss]:
        """Each loss over the whole batch. One that no rank has rows for stays absent."""
        if self.size == 1:
            return losses
        return self._read_losses(self._sum(torch.tensor(self._loss_numbers(losses, names), device=device)), names)

    def sum_gradients(self, gradients: Gradients, weights: Sequence[Tensor]) -> Gradients:
        """A gradient that no rank has stays None."""
        return gradients if self.size == 1 else self._sum_with(gradients, weights, [])[0]

    def sum_both(
        self, gradients: Gradients, weights: Sequence[Tensor], losses: dict[str, Loss], names: list[str]
    ) -> tuple[Gradients, dict[str, Loss]]:
        """In one collective, for gradients that did not need the losses' counts."""
        gradients, numbers = self._sum_with(gradients, weights, self._loss_numbers(losses, names))
        return gradients, self._read_losses(numbers, names)

    def _loss_numbers(self, losses: dict[str, Loss], names: list[str]) -> list[float]:
        numbers: list[float] = []
        for name in names:
            numbers += (float(loss.total.sum()), float(loss.count), 1.0) if (loss := losses.get(name)) else (0.0,) * 3
        return numbers + [float(self.wish() if rank == self.rank else 0) for rank in range(self.size)]

    def _read_losses(self, summed: Tensor, names: list[str]) -> dict[str, Loss]:
        numbers = summed.tolist()
        self._wishes = numbers[3 * len(names) :]
        return {name: Loss(summed[3 * i], numbers[3 * i + 1]) for i, name in enumerate(names) if numbers[3 * i + 2]}

    def _sum_with(
        self, gradients: Gradients, weights: Sequence[Tensor], numbers: list[float]
    ) -> tuple[Gradients, Tensor]:
        pairs = zip(gradients, weights, strict=True)
        parts = [w.new_zeros(w.numel()) if g is None else g.to_dense().reshape(-1) for g, w in pairs]
        tail = torch.tensor([*(float(g is not None) for g in gradients), *numbers], device=weights[0].device)
        flat = self._sum(torch.cat([*parts, tail]))
        *sums, present, summed = flat.split([*(weight.numel() for weight in weights), len(weights), len(numbers)])
        found = zip(sums, weights, present.tolist(), strict=True)
        return [s.view(w.shape).to(w.dtype) if p else None for s, w, p in found], summed

    def _sum(self, own: Tensor) -> Tensor:
        with self._talking():
            if self._neighbours and self._neighbours.can_sum(own):
                return self._neighbours.sum(own)
            if own.is_cuda or own.nbytes * self.size > _GATHERED_BYTES:
                self._group.allreduce([own]).wait()
                return own
            parts = [torch.empty_like(own) for _ in range(self.size)]
            self._group.allgather([parts], [own]).wait()
        return sum(parts[1:], parts[0])

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            with suppress(RuntimeError):
                if self._store and self._store.check(["failure"]):
                    raise RankLost(self._store.get("failure").decode()) from error
            if "NCCL" in str(error) or "CUDA" in str(error):  # which may be this rank's own trouble
                raise RankLost(f"The ranks could not exchange their results: {error}") from error
            silent = "imed out" in str(error)
            what = "did not answer in time (training.rank_timeout)" if silent else "died, or cannot be reached"
            raise RankLost(f"Another rank {what}.") from error


def launched_size() -> int:
    return int(os.environ.get("WORLD_SIZE") or 1) if "RANK" in os.environ else 1


def _fresh_part(store: Any, rank: int, size: int) -> Any:
    """torchrun's store may outlive a restart, with the dead ranks' addresses in it. The leader hands out a prefix."""
    token, deadline = secrets.token_hex(8), time.monotonic() + _START_UP.total_seconds()
    if rank:
        store.set(f"streamrun/hello/{rank}", token)
        token = store.get(f"streamrun/reply/{token}").decode()
        store.set(f"streamrun/{token}/arrived/{rank}", "")
    for other in () if rank else range(1, size):
        while not store.check([f"streamrun/{token}/arrived/{other}"]):
            if time.monotonic() > deadline:
                raise RankLost(f"Rank {other} did not start.")
            store.set(f"streamrun/reply/{store.get(f'streamrun/hello/{other}').decode()}", token)
            time.sleep(0.01)
    return distributed.PrefixStore(f"streamrun/{token}", store)
