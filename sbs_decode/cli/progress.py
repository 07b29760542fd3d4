"""Progress on standard error: a bar on a terminal, and occasional plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

Advance = Callable[[int], None]

FIRST_LINE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 300


def progress_bar(
    description: str, total: int, completed: int = 0, shown: bool = True
) -> AbstractContextManager[Advance]:
    """Gives a function that advances the progress by so many items."""
    if not shown:
        return nullcontext(lambda items: None)
    return (_bar if sys.stderr.isatty() else _log)(description, total, completed)


@contextmanager
def _log(description: str, total: int, completed: int) -> Iterator[Advance]:
    """A short run stays silent. The pause between lines doubles, up to five minutes."""
    start, done, last_line = time.monotonic(), completed, 0.0

    def advance(items: int) -> None:
        nonlocal done, last_line
        done += items
        elapsed = time.monotonic() - start
        is_due = elapsed >= last_line + min(max(last_line, FIRST_LINE_SECONDS), _LONGEST_PAUSE_SECONDS)
        if items and (is_due or (last_line and done == total)):
            last_line, left = elapsed, elapsed * (total - done) / (done - completed)
            times = f"{timedelta(seconds=round(elapsed))} elapsed, {timedelta(seconds=round(left))} left"
            print(f"{description}: {done}/{total}, {times}", file=sys.stderr, flush=True)

    yield advance


@contextmanager
def _bar(description: str, total: int, completed: int) -> Iterator[Advance]:
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "elapsed,",
        progress.TimeRemainingColumn(),
        "left",
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # one batch can outlast the default of 30 seconds
        redirect_stdout=sys.stdout.isatty(),  # rich would divert piped results to the terminal too
    )
    with bar:
        task = bar.add_task(description, total=total, completed=completed)
        bar.advance(task, 0)  # a first point, so that one batch is enough to estimate the time left
        yield lambda items: bar.advance(task, items)
