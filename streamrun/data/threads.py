"""Work that Arrow does without the interpreter's lock, spread over a few threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

S = TypeVar("S")
T = TypeVar("T")


def in_parallel(function: Callable[[S], T], items: Iterable[S]) -> Iterator[T]:
    """Like `map`, and never more than a few items ahead."""
    threads = min(4, pa.cpu_count())
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[T]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
