"""Turns SIGINT and SIGTERM into a request that the loop can honour between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the latest signal's number
        self._deferring = True

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Installs the handlers. Python allows that only in the main thread, so elsewhere it does nothing."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            self._deferring = True
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """In this block a signal raises `Stop` immediately. It is for work that has nothing to save."""
        self._deferring = False
        try:
            if self.received:
                raise Stop(self.received)
            yield
        finally:
            self._deferring = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_interrupt = number == self.received == signal.SIGINT
        self.received = number
        if is_second_interrupt or not self._deferring:
            raise Stop(number)


class Stop(KeyboardInterrupt):
    """As a KeyboardInterrupt, it passes through a component's `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number
