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
    return min(MAX_WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


def in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`, errors included, and never far ahead of the caller."""
    items, count = iter(items), workers()
    first = list(itertools.islice(items, count))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, items))
        return
    pool = ThreadPoolExecutor(count)
    try:
        pending = deque(pool.submit(function, item) for item in first)
        while pending:
            pending.extend(pool.submit(function, item) for item in itertools.islice(items, 1))
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
