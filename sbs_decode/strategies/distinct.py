"""Draw until k distinct keys are accepted, from any source of sequences in Gumbel order.

The largest Gumbel among a key's sequences is Gumbel(log of the key's probability). So the first k keys that
turn up are an ordered sample without replacement from the distribution over keys.

The draws stop just before the first sequence of a further key. Whether a sequence is among them then depends
on a threshold that its own Gumbel has no part in, so they keep the unbiased weights of an ordinary sample.
"""

import math
import re
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch.nn.functional as F

from sbs_decode.core.checks import MAX_K, as_python, check_count
from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.samples import Samples

DistinctBy = Literal["tokens", "text"] | Callable[[str], Any]
Accept = Callable[[int, str], Any]
More = Callable[[Samples, list[int]], Samples]
"""The sample with up to that many more draws for each input. An input's draws come before its fillers."""
Text = Callable[[int, tuple[int, ...]], str]
"""The text of these generated tokens, given the index of their input."""

_MIN_DEFAULT_DRAWS = 128
_DEFAULT_DRAWS_PER_KEY = 16
# A further key may not exist. The search for it ends once the unsampled mass is below these multiples of
# the lightest key and of all keys. In a conditional search most of that mass is invalid, and it falls slowly.
_NEGLIGIBLE, _NEGLIGIBLE_IF_CONDITIONAL = (1e-4, 1e-4), (4.0, 0.05)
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


def recorded_selection(samples: Samples, arguments: Mapping[str, Any]) -> Selection:
    """The selection that a sample was drawn under, with the functions that `arguments` must hold again."""
    recorded = _RECORDED_DEFAULTS | {
        name: samples.settings[name] for name in _RECORDED_DEFAULTS.keys() & samples.settings
    }
    given = {name: arguments[name] for name in recorded if arguments.get(name) is not None}
    for name, placeholder in (("distinct_by", "function"), ("accept", True)):
        if recorded[name] == placeholder and name not in given:
            raise InputError(f"the sample was drawn with `{name}`, which it cannot record: pass it again")
    selection = Selection(**recorded | {"accept": None} | given)
    for name in ("distinct_by", "accept"):
        if (_RECORDED_DEFAULTS | selection.settings)[name] != recorded[name]:
            raise InputError(f"the sample was drawn with {name}={recorded[name]!r}, which cannot change")
    return selection


def draw_until_distinct(
    draws: Samples,
    more: More,
    text: Text,
    selection: Selection,
    k: int | Sequence[int],
    repeats: int = 1,
    *,
    earlier: Samples | None = None,
) -> Samples:
    """Go on from `draws`, and return those that make up k keys. `Samples.by_key` turns them into rows.

    Args:
        k: The number of keys, for all of the B samples or for each.
        repeats: How many of the B samples belong to each input.
        earlier: The draws of a result under the same selection, whose verdicts are not asked for again.
    """
    sizes = list(k) if isinstance(k, Sequence) else [k] * len(draws.valid)
    judge = _Judge(selection, text, repeats)
    if earlier is not None:
        judge.remember(earlier)
    negligible = _NEGLIGIBLE_IF_CONDITIONAL if draws.settings.get("conditional") else _NEGLIGIBLE
    walks = [_Walk(size, selection.cap(size), negligible) for size in sizes]
    while True:
        rows = zip(walks, _sequences(draws), draws.log_probs.tolist(), _log_mass_left(draws), strict=True)
        for search, (walk, sequences, log_probs, log_left) in enumerate(rows):
            while walk.goes_on(log_left[place := len(walk.ranks)]) and place < len(sequences):
                walk.visit(judge, search, sequences[place], log_probs[place])
        if all(walk.is_done for walk in walks):
            break
        draws = more(draws, [walk.next_round() for walk in walks])

    draws = draws.cut([len(walk.ranks) for walk in walks])
    ranks = [walk.ranks + [-1] * (draws.valid.shape[1] - len(walk.ranks)) for walk in walks]
    return replace(
        draws,
        key_ranks=draws.lengths.new_tensor(ranks),
        keys_wanted=draws.lengths.new_tensor(sizes),
        settings=draws.settings | selection.settings,
    )


class _Judge:
    """Calls the user's functions, once for each distinct text of an input."""

    def __init__(self, selection: Selection, text: Text, repeats: int) -> None:
        self._selection, self._text, self._repeats = selection, text, repeats
        self._verdicts: dict[tuple[int, str], bool] = {}
        self._keys: dict[str, Hashable] = {}

    def remember(self, draws: Samples) -> None:
        if self._selection.accept is None:
            return
        for search, (sequences, ranks) in enumerate(
            zip(_sequences(draws), draws["key_ranks"].tolist(), strict=True)
        ):
            index = search // self._repeats
            for tokens, rank in zip(sequences, ranks, strict=False):
                self._verdicts[index, self._text(index, tokens)] = rank >= 0

    def accepts(self, search: int, tokens: tuple[int, ...]) -> bool:
        if self._selection.accept is None:
            return True
        index = search // self._repeats
        case = index, self._text(index, tokens)
        if case not in self._verdicts:
            self._verdicts[case] = _verdict(self._selection.accept(*case))
        return self._verdicts[case]

    def key(self, search: int, tokens: tuple[int, ...]) -> Hashable:
        distinct_by = self._selection.distinct_by
        if distinct_by in (None, "tokens"):
            return tokens
        text = self._text(search // self._repeats, tokens)
        if text not in self._keys:
            self._keys[text] = _hashable(distinct_by(text)) if callable(distinct_by) else text
        return self._keys[text]


@dataclass
class _Walk:
    """One sample's way through its draws. Where it stops does not depend on the rounds that they came in."""

    k: int
    cap: int
    negligible: tuple[float, float]
    is_done: bool = False
    ranks: list[int] = field(default_factory=list)
    """For each draw that is kept, how many keys came before its own, or -1 if it was rejected."""
    _rank_of: dict[Hashable, int] = field(default_factory=dict)
    _log_masses: dict[int, float] = field(default_factory=dict)

    def visit(self, judge: _Judge, search: int, tokens: tuple[int, ...], log_prob: float) -> None:
        if len(self.ranks) == self.cap:
            self.is_done = True
            return
        rank = -1
        if judge.accepts(search, tokens):
            rank = self._rank_of.setdefault(judge.key(search, tokens), len(self._rank_of))
            if rank == self.k:
                self.is_done = True
                return
            self._log_masses[rank] = np.logaddexp(self._log_masses.get(rank, -math.inf), log_prob)
        self.ranks.append(rank)

    def goes_on(self, log_mass_left: float) -> bool:
        if not self.is_done and len(self._rank_of) == self.k:
            masses = [*self._log_masses.values()]
            of_lightest, of_all = map(math.log, self.negligible)
            self.is_done = log_mass_left < min(
                min(masses) + of_lightest, np.logaddexp.reduce(masses) + of_all
            )
        self.is_done |= log_mass_left == -math.inf
        return not self.is_done

    def next_round(self) -> int:
        if self.is_done:
            return 0
        drawn, found = len(self.ranks), len(self._rank_of)
        missing = self.k + 1 - found
        expected = math.ceil(1.5 * missing * drawn / (found + 0.5))  # new keys grow rarer
        return min(max(missing, min(expected, _MAX_GROWTH * drawn)), self.cap + 1 - drawn)


def _sequences(draws: Samples) -> list[list[tuple[int, ...]]]:
    rows = zip(draws.tokens.tolist(), draws.lengths.tolist(), strict=True)
    return [[tuple(ids[:length]) for ids, length in zip(*row, strict=True) if length] for row in rows]


def _log_mass_left(draws: Samples) -> list[list[float]]:
    """For each input, the log of the mass that is unsampled after 0, 1, ... of its draws."""
    later = F.pad(draws.log_probs, (0, 1), value=-math.inf).flip(1).logcumsumexp(1).flip(1)
    return later.logaddexp(draws["log_unsampled_mass"][:, None]).tolist()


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
