"""Many searches in rounds, each at its own pace."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

from sbs_decode.core.checks import check_count, check_k
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.errors import ChangedModelError, EngineError, UnfinishedError
from sbs_decode.samples import Samples
from sbs_decode.strategies.distinct import Selection, Text, draw_until_distinct
from sbs_decode.strategies.rounds.interface import Continue, Request
from sbs_decode.strategies.rounds.rows import Result, as_samples, result_of, rows_of
from sbs_decode.strategies.rounds.search import Rounds, Search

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
        self._running: dict[int, tuple[Rounds[Result], list[Request]]] = {}
        self._rows = [] if self.earlier is None else rows_of(self.earlier)
        # Every walk through the draws shares these, so that a user's function sees each text once.
        self._functions: dict[str, Any] = {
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
        """Only the requests run in other threads. The first failure is raised at once."""
        waiting = deque(sorted(set(range(len(self.keys))) - self._results.keys() - self._running.keys()))
        answers: SimpleQueue[Any] = SimpleQueue()

        def send(request: Request) -> Any:
            try:
                return self.continue_prefix(request)
            except BaseException as error:
                answers.put(error)

        def ask(index: int) -> None:
            pool.map_async(send, self._running[index][1], 1, lambda replies: answers.put((index, replies)))

        # Unlike a ThreadPoolExecutor, this pool does not wait for its requests when Python exits on Ctrl-C.
        with ThreadPool(self.concurrency) as pool:
            for index in self._running:
                ask(index)
            while waiting or self._running:
                replies: Any = None
                if waiting and len(self._running) < self.concurrency:
                    rounds = self._search(index := waiting.popleft())
                elif isinstance(answer := answers.get(), BaseException):
                    raise answer
                else:
                    index, replies = answer
                    rounds, _ = self._running.pop(index)
                try:
                    self._running[index] = rounds, rounds.send(replies)
                    ask(index)
                except StopIteration as end:
                    keep(index, end.value)

    def _search(self, index: int) -> Rounds[Result]:
        search, size = (yield from self._start(index)), self.sizes[index]
        yield from search.grow(self.selection.first_round(size) if self.selection.reads_text else size)
        while self.selection.reads_text:
            _, missing = self._walk({index: result_of(search)}, [size], self.selection)
            if not missing:
                break
            yield from search.grow(len(search.leaves) + missing)
        return result_of(search)

    def _start(self, index: int) -> Rounds[Search]:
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
            yield from search.grow(len(rows) + 1)
            draws, _ = self._walk({index: result_of(search)}, [size], selection)
            if draws.valid.sum() <= len(rows):
                return search
        raise ChangedModelError

    def _samples(self, finished: dict[int, Result]) -> Samples:
        sizes = [self.sizes[index] for index in finished]
        if self.selection.reads_text:
            draws, _ = self._walk(finished, sizes, self.selection)
        else:
            draws = as_samples([*finished.values()], max(sizes))
        return self.finish(draws, [*finished])

    def _walk(
        self, results: dict[int, Result], sizes: list[int], selection: Selection
    ) -> tuple[Samples, int]:
        """The draws of these searches that make up their keys, and how many more the selection asks for."""
        inputs, missing = [index // self.repeats for index in results], []
        functions = dict(self._functions)
        if accept := functions.get("accept"):  # it gets the indices of the whole batch
            functions["accept"] = lambda place, text: accept(inputs[place], text)

        def end_the_walk(draws: Samples, counts: list[int]) -> Samples:
            missing.extend(counts)
            return replace(draws, log_unsampled_mass=draws["log_unsampled_mass"] - math.inf)

        draws = draw_until_distinct(
            as_samples([*results.values()]),
            end_the_walk,
            lambda place, tokens: self.text(inputs[place], tokens),
            replace(selection, **functions),
            sizes,
            earlier=None if self.earlier is None else self.earlier.select([*results]),
        )
        return draws, sum(missing)
