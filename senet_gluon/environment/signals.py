"""SIGINT and SIGTERM as `Interrupted`, raised immediately or at a point that the caller chooses."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from senet_gluon.errors import Interrupted


@dataclass
class StopSignals:
    """The signal is also recorded, since an exception is discarded if it is raised inside `__del__`."""

    received: int | None = None
    is_deferred: bool = False

    def __call__(self, signal_number: int, frame: FrameType | None) -> None:
        self.received = self.received or signal_number
        if not self.is_deferred:
            self.raise_if_received()

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(f"Stopped by {signal.Signals(self.received).name}.", self.received)

    @contextmanager
    def defer(self) -> Iterator[None]:
        self.is_deferred = True
        try:
            yield
        finally:
            self.is_deferred = False


@contextmanager
def capture_stop_signals() -> Iterator[StopSignals]:
    """Nested calls share one handler. Other threads receive no signals."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    current = signal.getsignal(signal.SIGTERM)
    signals = current if is_main_thread and isinstance(current, StopSignals) else StopSignals()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = [signal.signal(number, signals) for number in numbers]
    try:
        yield signals
    finally:
        for number, handler in zip(numbers, previous_handlers):
            signal.signal(number, handler)
    signals.raise_if_received()
