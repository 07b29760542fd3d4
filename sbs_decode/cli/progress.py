"""A progress bar on standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(description: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by so many items. Only a terminal shows the bar."""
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
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=3600,  # one batch can outlast the default of 30 seconds
        redirect_stdout=sys.stdout.isatty(),  # rich would divert piped results to the terminal too
    )
    with bar:
        task = bar.add_task(description, total=total, completed=completed)
        bar.advance(task, 0)  # a first point, so that one batch is enough to estimate the time left
        yield lambda items: bar.advance(task, items)
