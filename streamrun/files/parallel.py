"""Work on chunks of data, spread over the cores. Arrow, NumPy and Pillow let threads run side by side."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_WORKERS = 8  # each holds a chunk in memory


def workers() -> int:
    if hasattr(os, "sched_getaffinity"):
        return min(MAX_WORKERS, len(os.sched_getaffinity(0)))
    return min(MAX_WORKERS, os.cpu_count() or 1)


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on threads. Results and errors come in order, and the threads stay only a few items ahead."""
    items = iter(items)
    count = workers()
    first = list(itertools.islice(items, count))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool = ThreadPoolExecutor(count)
    try:
        pending = deque(pool.submit(function, item) for item in first)
        for item in items:
            pending.append(pool.submit(function, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
