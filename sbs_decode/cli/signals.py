"""Ctrl-C, SIGTERM and SIGHUP unwind the program, so that it can write what it has decoded."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def stopping_on_signals() -> AbstractContextManager[None]:
    """Each raises a `KeyboardInterrupt` with its number."""
    last = -math.inf

    def stop(number: int, frame: Any) -> None:
        nonlocal last
        # A closing terminal or a launcher sends its signal twice, and the second must not cut the unwinding.
        if time.monotonic() - last > 1:
            last = time.monotonic()
            raise KeyboardInterrupt(number)

    return _handling(stop)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold signals back until the block has ended, so that no record is written in part."""
    received: list[int] = []
    with _handling(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    # Only the main thread may set handlers. A signal that is ignored, as under nohup, stays so.
    numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else []
    handled = [number for number in numbers if signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, handler) for number in handled}
    try:
        yield
    finally:
        for number, original in previous.items():
            signal.signal(number, original)
