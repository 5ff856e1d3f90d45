"""Sums small tensors among processes forked from one. Through gloo, that takes a fifth of a small model's step."""

import mmap
import os
import socket
import time
from contextlib import suppress

import torch
from torch import Tensor

_HALF_BYTES = 2**23
_SPIN_SECONDS = 0.01  # a process that sleeps is slow to wake


class Neighbours:
    """Made before the fork. Each rank writes its part into shared memory, waits for the others, and adds all parts."""

    def __init__(self, size: int) -> None:
        self.size, self.rank, self.timeout = size, 0, 0.0
        self._memory = mmap.mmap(-1, 2 * _HALF_BYTES)
        self._pairs = [socket.socketpair() for _ in range(1, size)]
        self._links: list[socket.socket] = []
        self._turn = 0

    def become(self, rank: int) -> None:
        """Closes the others' ends, so that a link ends when the process at its far end does."""
        self.rank = rank
        self._links = [self._pairs[rank - 1][1]] if rank else [leaders for leaders, _ in self._pairs]
        for end in (end for pair in self._pairs for end in pair if end not in self._links):
            end.close()

    def close(self) -> None:
        for link in self._links:
            link.close()

    def can_sum(self, own: Tensor) -> bool:
        return own.is_cpu and 0 < own.nbytes * self.size <= _HALF_BYTES

    def sum(self, own: Tensor) -> Tensor:
        # The halves take turns: a quick rank may write the next sum while a slow one still reads this.
        self._turn ^= 1
        count, offset = own.numel() * self.size, self._turn * _HALF_BYTES
        parts = torch.frombuffer(self._memory, dtype=own.dtype, count=count, offset=offset).chunk(self.size)
        parts[self.rank].copy_(own)
        try:
            self._meet()
        except OSError as error:
            raise RuntimeError(str(error)) from error  # as torch.distributed does
        return sum(parts[1:], parts[0])

    def _meet(self) -> None:
        for link in self._links if self.rank == 0 else ():
            self._hear(link)
        for link in self._links:
            link.send(b".")
        if self.rank:
            self._hear(self._links[0])

    def _hear(self, link: socket.socket) -> None:
        heard, patience = None, time.monotonic() + _SPIN_SECONDS
        while heard is None:
            link.settimeout(0 if time.monotonic() < patience else self.timeout)
            with suppress(BlockingIOError):
                heard = link.recv(1)
            os.sched_yield()  # there may be more ranks than cores
        if not heard:
            raise ConnectionResetError
