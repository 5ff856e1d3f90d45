"""Starts the ranks of `train --devices`. This process is rank 0, and keeps the terminal and the exit status."""

import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from streamrun.engine.distributed import Distributed
from streamrun.errors import Failure, Interrupted, Mistake

_EXIT_TIMEOUT_SECONDS = 2


def on_this_machine(size: int, job: Callable[..., Any]) -> Any:
    """Calls `job(ranks=...)` in `size` processes, and returns the main rank's result."""
    # A fork skips the import of torch. Nothing has touched a GPU or started torch's threads yet.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory(prefix="streamrun-") as folder:
        others = [context.Process(target=_run_other_rank, args=(job, rank, size, folder)) for rank in range(1, size)]
        for process in others:
            process.start()
        try:
            return _run_rank(job, 0, size, folder)
        finally:
            for process in others:
                process.join(_EXIT_TIMEOUT_SECONDS)
                process.kill()
                process.join()


def _run_other_rank(job: Callable[..., Any], rank: int, size: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.environ["LOCAL_RANK"] = str(rank)
    with suppress(Mistake, Failure, Interrupted):  # the main rank tells the user
        _run_rank(job, rank, size, folder)


def _run_rank(job: Callable[..., Any], rank: int, size: int, folder: str) -> Any:
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    store = torch.distributed.FileStore(os.path.join(folder, "store"), -1)
    with Distributed.joined(rank, size, store) as ranks:
        return job(ranks=ranks)
