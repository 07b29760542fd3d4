"""Threads that wait for an engine on behalf of the caller's thread."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Threads:
    """At most `limit` calls at once. Unlike an executor's, its threads never delay an exit on Ctrl-C."""

    def __init__(self, limit: int) -> None:
        self._slots = threading.Semaphore(limit)
        self.is_closed = False

    def start(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """Wait for a free slot, and begin the call."""
        future: Future[T] = Future()

        def run() -> None:
            _settle(future, function, arguments)
            self._slots.release()

        self._slots.acquire()
        if self.is_closed:
            self._slots.release()
            raise CancelledError
        threading.Thread(target=run, daemon=True).start()
        return future

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return [future.result() for future in [self.start(function, item) for item in items]]


class Caller:
    """Runs functions in the thread that calls `serve`. A user's may be unsafe in others, or need signals."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = SimpleQueue()
        self._unanswered: set[Future[Any]] = set()
        self._is_closed = False

    def post(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._unanswered.add(future)
        self._calls.put((future, function, arguments))
        if self._is_closed:
            future.cancel()
        return future

    def relayed(self, function: Callable[..., T]) -> Callable[..., T]:
        return lambda *arguments: self.post(function, *arguments).result()

    def serve(self) -> None:
        """Wait for one call and run it. Its exception is raised here."""
        future, function, arguments = self._calls.get()
        future.set_result(function(*arguments))
        self._unanswered.discard(future)

    def close(self) -> None:
        """Release the threads that still wait for an answer."""
        self._is_closed = True
        for future in self._unanswered.copy():
            future.cancel()


def _settle(future: Future[T], function: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    try:
        future.set_result(function(*arguments))
    except BaseException as error:  # whoever waits for the future raises it
        future.set_exception(error)
