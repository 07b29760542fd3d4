"""Many searches in rounds, each at its own pace."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool
from queue import SimpleQueue
from typing import Any

from sbs_decode.errors import ChangedModelError, EngineError, UnfinishedError
from sbs_decode.samples import Samples
from sbs_decode.search.checks import check_count, check_k
from sbs_decode.search.distinct import Selection, Text
from sbs_decode.search.noise import Seed, root_keys
from sbs_decode.strategies.distinct import count_draws, tally_for
from sbs_decode.strategies.rounds.interface import Continue, Request
from sbs_decode.strategies.rounds.rows import as_samples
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
    in_use: Callable[[], AbstractContextManager[None]] = nullcontext
    """Stands around the requests of each run."""

    def __post_init__(self) -> None:
        self._finished: dict[int, Samples] = {}
        self._running: dict[int, tuple[Rounds[Samples], list[Request]]] = {}
        self._tally = tally_for(self.selection, self.text, self.sizes, self.repeats, earlier=self.earlier)

    def run(self) -> Samples:
        """After an `UnfinishedError`, another call goes on from where each search stopped."""
        try:
            self._run_searches(self._finished.__setitem__)
        except EngineError as error:
            done = sorted(self._finished)
            samples = self._joined().select(done) if done else None
            raise UnfinishedError(str(error), done, samples, self.run) from error
        return self._joined()

    def run_each(self, report: Callable[[int, Samples], None]) -> None:
        """Hand over each search's sample as soon as it is done, and keep none."""
        self._run_searches(lambda index, draws: report(index, self.finish(draws, [index])))

    def _joined(self) -> Samples:
        """A finished search stands in for any other, so that each input has all its repeats."""
        searches, stand_in = [*range(len(self.keys))], self._finished[min(self._finished)]
        return self.finish(Samples.cat(self._finished.get(index, stand_in) for index in searches), searches)

    def _run_searches(self, keep: Callable[[int, Samples], None]) -> None:
        """Only the requests run in other threads. The first failure is raised at once."""
        waiting = deque(sorted(set(range(len(self.keys))) - self._finished.keys() - self._running.keys()))
        answers: SimpleQueue[Any] = SimpleQueue()

        def send(request: Request) -> Any:
            try:
                return self.continue_prefix(request)
            except BaseException as error:
                answers.put(error)

        def ask(index: int) -> None:
            pool.map_async(send, self._running[index][1], 1, lambda replies: answers.put((index, replies)))

        # Unlike a ThreadPoolExecutor, this pool does not wait for its requests when Python exits on Ctrl-C.
        with self.in_use(), ThreadPool(self.concurrency) as pool:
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

    def _search(self, index: int) -> Rounds[Samples]:
        size, earlier = self.sizes[index], self.earlier and self.earlier.select(index)
        search = Search(index // self.repeats, self.keys[index], earlier)
        if not self.selection.reads_text:
            yield from search.grow(size)
            return as_samples(search, size)
        if earlier is not None:
            search = yield from self._resumed(index, earlier)
        wanted = self.selection.first_round(size)
        while wanted:
            yield from search.grow(wanted)
            draws, more = count_draws(as_samples(search), self._tally, index, size)
            wanted = more and len(search.leaves) + more
        return draws

    def _resumed(self, index: int, earlier: Samples) -> Rounds[Search]:
        """The earlier draws stopped because the next had a new key. That one is gone, so it is drawn again
        until they would stop at the same place. Any other would give the old keys a second chance."""
        count, tally = int(earlier.valid.sum()), copy(self._tally)  # it shares the verdicts and keys
        tally.selection = replace(self.selection, max_draws=earlier.settings["max_draws"])
        for attempt in range(_MAX_ATTEMPTS):
            search = Search(index // self.repeats, self.keys[index] + attempt, earlier)
            yield from search.grow(count + 1)
            draws, _ = count_draws(as_samples(search), tally, index, int(earlier["keys_wanted"]))
            if draws.valid.sum() <= count:
                return search
        raise ChangedModelError
