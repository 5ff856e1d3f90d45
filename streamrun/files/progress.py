"""How slow work on data tells whoever started it how far it has come."""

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
    watcher = _watcher.get()
    return watcher(title, total) if watcher and shown else nullcontext(lambda amount: None)
