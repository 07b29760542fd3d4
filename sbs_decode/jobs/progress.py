"""Progress on standard error: a bar on a terminal, and occasional plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tqdm import tqdm

FIRST_LINE_SECONDS = 10
_LONGEST_PAUSE_SECONDS = 300


@contextmanager
def progress_bar(
    label: str, total: int, completed: int = 0, shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the progress by so many items."""
    if shown and not sys.stderr.isatty():
        yield _log(label, total, completed)
    else:
        with tqdm(desc=label, total=total, initial=completed, leave=False, disable=not shown) as bar:
            yield bar.update


def _log(label: str, total: int, completed: int) -> Callable[[int], None]:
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
            print(f"{label}: {done}/{total}, {times}", file=sys.stderr, flush=True)

    return advance
