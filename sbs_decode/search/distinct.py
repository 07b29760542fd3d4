"""Draw until k distinct keys are accepted, from any source of sequences in Gumbel order.

The largest Gumbel among a key's sequences is Gumbel(log of the key's probability). So the first k keys that
turn up are an ordered sample without replacement from the distribution over keys.

The draws stop just before the first sequence of a further key. Whether a sequence is among them then depends
on a threshold that its own Gumbel has no part in, so they keep the unbiased weights of an ordinary sample.
"""

import inspect
import math
import re
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import numpy as np

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.search.checks import MAX_K, as_python, check_count

DistinctBy = Literal["tokens", "text"] | Callable[[str], Any] | Callable[[int, str], Any]
Accept = Callable[[int, str], Any]
Text = Callable[[int, tuple[int, ...]], str]
"""The text of these generated tokens, given the index of their input."""

_MIN_DEFAULT_DRAWS = 128
_DEFAULT_DRAWS_PER_KEY = 16
# A further key may not exist. The search for it ends once the unsampled mass is this share of the lightest.
_LOG_NEGLIGIBLE = math.log(1e-4)
# Under a condition that mass is mostly invalid, and depends on the order of the search. So the search ends
# once the Gumbels fall to this share of the lightest key, which the draws alone decide.
_LOG_FLOOR = math.log(0.01)
_MAX_GROWTH = 2
_RECORDED_DEFAULTS: dict[str, Any] = {"distinct_by": "tokens", "accept": False, "max_draws": None}


@dataclass(frozen=True)
class Selection:
    """Which draws become rows: the likeliest of each key, among those that are accepted."""

    distinct_by: DistinctBy | None = None
    accept: Accept | None = None
    max_draws: int | None = None

    def __post_init__(self) -> None:
        if not callable(self.distinct_by) and self.distinct_by not in (None, "tokens", "text"):
            raise InputError(
                f'distinct_by must be "tokens", "text" or a function of the text, got {self.distinct_by!r}'
            )
        if self.accept is not None and not callable(self.accept):
            raise InputTypeError(f"accept must be a function of an index and a text, got {self.accept!r}")
        if self.max_draws is not None:
            check_count("max_draws", self.max_draws)
            if not self.reads_text:
                raise InputError(
                    "`max_draws` limits the search of `distinct_by` or `accept`: pass one of them"
                )

    @property
    def reads_text(self) -> bool:
        """False if every draw is a row, as in a plain sample."""
        return self.distinct_by not in (None, "tokens") or self.accept is not None

    @property
    def settings(self) -> dict[str, Any]:
        """What a sample records of it."""
        distinct_by = "function" if callable(self.distinct_by) else self.distinct_by or "tokens"
        settings = {
            "distinct_by": distinct_by,
            "accept": self.accept is not None,
            "max_draws": self.max_draws,
        }
        return settings if self.reads_text else {}

    def cap(self, k: int) -> int:
        """The most draws that are kept for k keys."""
        if self.max_draws is None:
            return max(k, min(max(_MIN_DEFAULT_DRAWS, _DEFAULT_DRAWS_PER_KEY * k), MAX_K - 1))
        if not k <= self.max_draws < MAX_K:
            raise InputError(f"max_draws must be at least k={k} and below {MAX_K}, got {self.max_draws}")
        return self.max_draws

    def first_round(self, k: int) -> int:
        """How many draws to begin with: one shows where to stop, and a large k gets a few to spare."""
        return min(k + 1 + k // 32, self.cap(k) + 1)


def recorded_selection(settings: Mapping[str, Any], arguments: Mapping[str, Any]) -> Selection:
    """The selection that a sample was drawn under, with the functions that `arguments` must hold again."""
    recorded = {name: settings.get(name, default) for name, default in _RECORDED_DEFAULTS.items()}
    given = {name: arguments[name] for name in recorded if arguments.get(name) is not None}
    for name, placeholder in (("distinct_by", "function"), ("accept", True)):
        if recorded[name] == placeholder and name not in given:
            raise InputError(f"the sample was drawn with `{name}`, which it cannot record: pass it again")
    selection = Selection(**recorded | {"accept": None} | given)
    for name in ("distinct_by", "accept"):
        if (_RECORDED_DEFAULTS | selection.settings)[name] != recorded[name]:
            raise InputError(f"the sample was drawn with {name}={recorded[name]!r}, which cannot change")
    return selection


@dataclass
class Count:
    """One search's way through its draws."""

    k: int
    is_done: bool = False
    ranks: list[int] = field(default_factory=list)
    """For each draw that is kept, how many keys came before its own, or -1 if it was rejected."""
    rank_of: dict[Hashable, int] = field(default_factory=dict)
    log_masses: dict[int, float] = field(default_factory=dict)
    last_gumbel: float = math.inf

    def add(self, rank: int, log_prob: float, gumbel: float) -> None:
        self.ranks.append(rank)
        self.last_gumbel = gumbel
        if rank >= 0:
            self.log_masses[rank] = np.logaddexp(self.log_masses.get(rank, -math.inf), log_prob)

    @property
    def log_lightest(self) -> float:
        """The log-mass of the lightest key, once there are k."""
        return min(self.log_masses.values()) if len(self.log_masses) == self.k else -math.inf

    @property
    def floor(self) -> float:
        """The Gumbel at which a conditional search gives up on a further key. It is then the threshold."""
        return min(self.log_lightest + _LOG_FLOOR, self.last_gumbel)


def replayed(k: int, ranks: list[int], log_probs: list[float], gumbels: list[float]) -> Count:
    """Where a conditional search for k keys stops, given the draws of one for as many or more."""
    count = Count(k)
    for rank, log_prob, gumbel in zip(ranks, log_probs, gumbels, strict=True):
        if rank >= k or gumbel <= count.floor:
            break
        count.add(rank, log_prob, gumbel)
    return count


class Tally:
    """Reads the draws of searches until search s has `sizes[s]` keys. `repeats` searches share an input.

    It calls the user's functions once for each distinct text of an input, and only on one that `fits`. Any
    other is its own key, and fails a verifier.
    """

    def __init__(
        self,
        selection: Selection,
        text: Text,
        sizes: Sequence[int],
        repeats: int,
        is_conditional: bool,
        fits: Accept | None = None,
    ) -> None:
        self.selection, self._text, self._repeats = selection, text, repeats
        self.counts, self.has_floor = [*map(Count, sizes)], is_conditional and selection.reads_text
        self._fits, self._takes_index = fits, takes_index(selection.distinct_by)
        self._verdicts: dict[tuple[int, str], bool] = {}
        self._keys: dict[tuple[int, str], Hashable] = {}

    def shown(self, index: int, tokens: tuple[int, ...]) -> str:
        return repr(self._text(index, tokens))

    def remember(self, search: int, sequences: Sequence[tuple[int, ...]], ranks: Sequence[int]) -> None:
        """Take the verdicts on an earlier result's draws, so that they are not asked for again."""
        index = search // self._repeats
        for tokens, rank in zip(sequences, ranks, strict=False) if self.selection.accept else ():
            self._verdicts[index, self._text(index, tokens)] = rank >= 0

    def read(
        self,
        search: int,
        sequences: Sequence[tuple[int, ...]],
        log_probs: Sequence[float],
        log_rest: float,
        gumbels: Sequence[float],
    ) -> int:
        """Take a search's next draws and the log of the mass after them. It returns how many more to draw.

        `gumbels` ends with the largest after them. Where it stops does not depend on how they were handed in.
        """
        count = self.counts[search]
        cap, left = self.selection.cap(count.k), np.logaddexp.accumulate([log_rest, *log_probs[::-1]])[::-1]
        for place, (log_left, gumbel) in enumerate(zip(left.tolist(), gumbels, strict=True)):
            count.is_done |= (
                gumbel <= count.floor if self.has_floor else log_left <= count.log_lightest + _LOG_NEGLIGIBLE
            )
            if count.is_done or place == len(sequences):
                break
            rank = count.k if len(count.ranks) == cap else self._rank(search, sequences[place])
            if rank == count.k:
                count.is_done = True
                break
            count.add(rank, log_probs[place], gumbel)

        drawn, found = len(count.ranks), len(count.rank_of)
        missing = count.k + 1 - found
        expected = math.ceil(1.5 * missing * drawn / (found + 0.5))  # new keys grow rarer
        return 0 if count.is_done else min(max(missing, min(expected, _MAX_GROWTH * drawn)), cap + 1 - drawn)

    def _rank(self, search: int, tokens: tuple[int, ...]) -> int:
        accept, distinct_by = self.selection.accept, self.selection.distinct_by
        index, key = search // self._repeats, cast(Hashable, tokens)
        text = self._text(index, tokens) if self.selection.reads_text else ""
        fits = not (accept or callable(distinct_by)) or self._fits is None or self._fits(index, text)
        if accept is not None:
            if (index, text) not in self._verdicts:
                self._verdicts[index, text] = fits and _verdict(accept(index, text))
            if not self._verdicts[index, text]:
                return -1
        if callable(distinct_by) and fits:
            if (case := (index * self._takes_index, text)) not in self._keys:
                self._keys[case] = _hashable(cast(Any, distinct_by)(*case[not self._takes_index :]))
            key = self._keys[case]
        elif distinct_by not in (None, "tokens"):
            key = Text, text  # which no function's key equals
        rank_of = self.counts[search].rank_of
        return rank_of.setdefault(key, len(rank_of))


def takes_index(function: Any) -> bool:
    """Whether it needs two arguments. `json.loads` and `str.strip` need one."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return sum(each.default is each.empty and each.kind < each.VAR_POSITIONAL for each in parameters) == 2


def _verdict(result: Any) -> bool:
    """Much is true in Python that says nothing, such as a coroutine, the text "no" or a score of 0.01."""
    value = as_python(result)
    if isinstance(value, re.Match | None) or (isinstance(value, int | float) and value in (0, 1)):
        return bool(value)
    raise InputTypeError(f"accept must return True or False, got {_described(value)}")


def _hashable(key: Any) -> Hashable:
    """The key in a form that hashes by value, so that `json.loads` can be a key function."""
    key = as_python(key)
    if isinstance(key, Mapping):
        return Mapping, frozenset((_hashable(name), _hashable(value)) for name, value in key.items())
    if isinstance(key, list | tuple):
        return tuple(map(_hashable, key))
    if isinstance(key, set | frozenset):
        return frozenset(map(_hashable, key))
    if isinstance(key, bool):  # which equals 1 or 0
        return bool, key
    if not isinstance(key, Hashable) or isinstance(key, Awaitable | Iterator | re.Match):
        raise InputTypeError(
            f"distinct_by must return a key that can be hashed by value, got {_described(key)}"
        )
    return None if isinstance(key, float) and math.isnan(key) else key


def _described(result: Any) -> str:
    if isinstance(result, Coroutine):
        result.close()  # or Python would warn of it later
        return "a coroutine: wrap an `async` function in `asyncio.run`"
    return f"the {type(result).__name__} {result!r:.40}"
