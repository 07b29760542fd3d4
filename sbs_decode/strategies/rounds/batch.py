"""Many searches in rounds, each at its own pace."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

from sbs_decode.core.checks import check_count, check_k
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.errors import ChangedModelError, EngineError, UnfinishedError
from sbs_decode.samples import Samples
from sbs_decode.strategies.distinct import More, Selection, Text, draw_until_distinct
from sbs_decode.strategies.rounds.interface import Continue
from sbs_decode.strategies.rounds.rows import Result, as_samples, result_of, rows_of
from sbs_decode.strategies.rounds.search import Ask, Search
from sbs_decode.strategies.rounds.threads import Caller, Threads

DEFAULT_CONCURRENCY = 128
_MAX_ATTEMPTS = 10_000


def sample_in_rounds(
    continue_prefix: Continue,
    k: int,
    batch_size: int = 1,
    seed: Seed = None,
    concurrency: int = DEFAULT_CONCURRENCY,
) -> Samples:
    """Draw k sequences without replacement for each input, with at most `concurrency` requests at once."""
    check_k(k)
    check_count("batch_size", batch_size)
    check_count("concurrency", concurrency)
    keys = root_keys(seed, batch_size).flatten().tolist()
    return Batch(continue_prefix, keys, [k] * batch_size, concurrency).run()


@dataclass
class Batch:
    """One search for each key. `sizes` are their numbers of rows, those of `earlier` included."""

    continue_prefix: Continue
    keys: Sequence[int]
    sizes: Sequence[int]
    concurrency: int = DEFAULT_CONCURRENCY
    repeats: int = 1
    earlier: Samples | None = None
    """The draws to go on from."""
    selection: Selection = field(default_factory=Selection)
    text: Text = lambda index, tokens: ""
    finish: Callable[[Samples, list[int]], Samples] = lambda draws, searches: draws
    """Makes the result from the draws of the searches with these indices."""

    def __post_init__(self) -> None:
        self._results: dict[int, Result] = {}
        self._started: dict[int, Search] = {}
        self._rows = [] if self.earlier is None else rows_of(self.earlier)
        # Every walk through the draws shares these, so that a user's function sees each text once.
        self._functions = {
            name: cache(function)
            for name in ("accept", "distinct_by")
            if callable(function := getattr(self.selection, name))
        }

    def run(self) -> Samples:
        """After an `UnfinishedError`, another call goes on from where each search stopped."""
        try:
            self._run_searches(self._results.__setitem__)
        except EngineError as error:
            finished = dict(sorted(self._results.items()))
            samples = self._samples(finished) if finished else None
            raise UnfinishedError(str(error), [*finished], samples, self.run) from error
        return self._samples(dict(sorted(self._results.items())))

    def run_each(self, report: Callable[[int, Samples], None]) -> None:
        """Hand over each search's sample as soon as it is done, and keep none."""
        self._run_searches(lambda index, result: report(index, self._samples({index: result})))

    def _run_searches(self, keep: Callable[[int, Result], None]) -> None:
        """A failure stops further searches from starting, and lets those that run go on."""
        waiting = deque(index for index in range(len(self.keys)) if index not in self._results)
        requests, searches, caller = Threads(self.concurrency), Threads(self.concurrency), Caller()
        ask = partial(requests.map, self.continue_prefix)
        running: set[int] = set()
        failures: list[EngineError] = []

        def collect(index: int, future: Future[Result]) -> None:
            running.remove(index)
            if isinstance(error := future.exception(), EngineError):
                failures.append(error)
                waiting.clear()
            else:
                keep(index, future.result())
                del self._started[index]

        try:
            while waiting or running:
                if waiting and len(running) < self.concurrency:
                    running.add(index := waiting.popleft())
                    future = searches.start(self._search, index, ask, caller)
                    future.add_done_callback(partial(caller.post, collect, index))
                else:
                    caller.serve()
        finally:
            requests.is_closed = True
            caller.close()
        if failures:
            raise failures[0]

    def _search(self, index: int, ask: Ask, caller: Caller) -> Result:
        if index not in self._started:
            self._started[index] = self._start(index, ask, caller)
        search, size = self._started[index], self.sizes[index]
        if not self.selection.reads_text:
            search.grow(size, ask)
            return result_of(search)

        def grown(size: int) -> Samples:
            search.grow(size, ask)
            return as_samples([result_of(search)])

        def more(_: Samples, counts: list[int]) -> Samples:
            return grown(len(search.leaves) + counts[0])

        self._select(
            grown(self.selection.first_round(size)), [index], [size], more, caller.relayed, self.selection
        )
        return result_of(search)

    def _start(self, index: int, ask: Ask, caller: Caller) -> Search:
        if self.earlier is None:
            return Search(index // self.repeats, self.keys[index])
        rows, threshold = self._rows[index], float(self.earlier["threshold"][index])
        if not self.selection.reads_text:
            return Search(index // self.repeats, self.keys[index], rows, threshold)

        # The earlier draws stopped because the next had a new key. That one is gone, so it is drawn again
        # until they would stop at the same place. Any other would give the old keys a second chance.
        size = int(self.earlier["keys_wanted"][index])
        selection = replace(self.selection, max_draws=self.earlier.settings["max_draws"])
        for attempt in range(_MAX_ATTEMPTS):
            search = Search(index // self.repeats, self.keys[index] + attempt, rows, threshold)
            search.grow(len(rows) + 1, ask)
            draws = as_samples([result_of(search)])
            if self._select(draws, [index], [size], _no_more, caller.relayed, selection).valid.sum() <= len(
                rows
            ):
                return search
        raise ChangedModelError

    def _samples(self, finished: dict[int, Result]) -> Samples:
        searches, results = [*finished], [*finished.values()]
        sizes = [self.sizes[index] for index in searches]
        if not self.selection.reads_text:
            return self.finish(as_samples(results, max(sizes)), searches)
        # Each search has drawn enough, so this second walk only cuts the draws and ranks their keys.
        draws = self._select(
            as_samples(results), searches, sizes, _no_more, lambda each: each, self.selection
        )
        return self.finish(draws, searches)

    def _select(
        self,
        draws: Samples,
        searches: list[int],
        sizes: list[int],
        more: More,
        relayed: Callable[..., Any],
        selection: Selection,
    ) -> Samples:
        """Walk through the draws of some searches. `accept` gets the indices of the whole batch."""
        inputs = [index // self.repeats for index in searches]
        functions = {name: relayed(function) for name, function in self._functions.items()}
        if accept := functions.get("accept"):
            functions["accept"] = lambda place, text: accept(inputs[place], text)
        return draw_until_distinct(
            draws,
            more,
            lambda place, tokens: self.text(inputs[place], tokens),
            replace(selection, **functions),
            sizes,
            earlier=None if self.earlier is None else self.earlier.select(searches),
        )


def _no_more(draws: Samples, counts: list[int]) -> Samples:
    """Ends a walk at the last of the draws."""
    return replace(draws, log_unsampled_mass=draws["log_unsampled_mass"] - math.inf)
