"""Turns SIGINT and SIGTERM into a request that the loop can honour between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._deferring = True

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Only the main thread can hear signals."""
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
        """For work that has nothing to save."""
        self._deferring = False
        try:
            if self.received:
                raise Stop(self.received)
            yield
        finally:
            self._deferring = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        impatient = number == self.received == signal.SIGINT
        self.received = number
        if impatient or not self._deferring:
            raise Stop(number)


class Stop(KeyboardInterrupt):
    """As a KeyboardInterrupt, it passes through a component's `except Exception`."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.signal = number
