"""Progress reports from slow work on data to whoever displays them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

Advance = Callable[[int], None]
Watcher = Callable[[str, int | None], AbstractContextManager[Advance]]  # from a title and a total, if one is known

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def task(title: str, total: int | None, shown: bool = True) -> AbstractContextManager[Advance]:
    """A context that yields a function to call with each amount done. It does nothing where nobody watches."""
    watcher = _watcher.get()
    if watcher and shown:
        return watcher(title, total)
    return nullcontext(lambda amount: None)
