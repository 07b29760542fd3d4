"""One input's sample without replacement, drawn in rounds.

Let each sequence arrive again and again, as a Poisson process whose rate is its probability. The first
arrivals, at times t, are a sample without replacement, and the -log t are their Gumbels.

The sequences that have not been seen are split into regions of known mass. A region's arrivals are a Poisson
process too, so their times can be drawn here, and the engine only has to say which sequence each one is. A
round asks about the earliest arrivals. A sequence is final once no region has an arrival before it.

Times are fixed before a request is sent, so the order of the replies cannot matter. Whether to ask about an
arrival never depends on a later one, so the processes start afresh after the last that was looked at.
"""

import heapq
import itertools
import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from sbs_decode.samples import Samples
from sbs_decode.strategies.rounds.interface import Continuation, Request
from sbs_decode.strategies.rounds.trie import Node, log_difference, log_sum

T = TypeVar("T")
Rounds = Generator[list[Request], list[Sequence[Continuation]], T]
"""Yields each round's requests, is sent their replies, and returns a result."""

MASS_TOLERANCE = 3e-3
"""The most by which the unsampled mass may be too large, as a share of itself."""
_MAX_DRAWS_PER_REQUEST = 256
# The last two trade rounds against wasted draws, and have no effect on the distribution.
_MIN_CHANCE_OF_NEW = 0.7
_LOG_TIME_PER_DISCOVERY = math.log(3)


class Leaf(NamedTuple):
    """A whole sequence, at its first arrival."""

    node: Node
    truncated: bool
    log_time: float

    @property
    def log_mass(self) -> float:
        return self.node.log_prob


class _Listed(NamedTuple):
    """The sequences that go on from a prefix with one of some known tokens."""

    node: Node
    tokens: dict[int, float]
    log_mass: float


@dataclass(eq=False, slots=True)
class _Unknown:
    """The sequences that go on from a prefix with a token that is not known. Its mass is an upper bound."""

    node: Node
    log_repeat_chance: float
    """A guess at the probability that two of its arrivals are the same sequence."""
    log_times: list[float] = field(default_factory=list)
    """The arrivals that the engine is asked about."""
    log_known_until: float | None = None

    @property
    def log_mass(self) -> float:
        return self.node.log_prob + self.node.log_most


class _Guess:
    """A sequence that a later round is expected to find. It keeps this round from reaching too far."""


class Search:
    """A sample that can grow, from nothing or from the `earlier` sample of one input."""

    def __init__(self, input_index: int, key: int, earlier: Samples | None = None) -> None:
        self.leaves: list[Leaf] = []
        self.input = input_index
        # An extended sample must not reuse the noise that drew its rows.
        self._random = random.Random(f"{key} {0 if earlier is None else int(earlier.valid.sum())}")
        self._arrivals: list[tuple[float, int, Any]] = []
        self._order = itertools.count()
        if earlier is not None:
            self._restore(earlier)
        else:
            self._schedule(_Unknown(Node(), -math.inf), -math.inf)

    @property
    def threshold(self) -> float:
        return -self._arrivals[0][0] if self._arrivals else -math.inf

    @property
    def log_unsampled_mass(self) -> float:
        return min(0.0, log_sum([region.log_mass for _, _, region in self._arrivals]))

    def grow(self, size: int) -> Rounds[None]:
        """Run rounds until `size` sequences are final, or none is left."""
        if size <= len(self.leaves):
            return
        while regions := self._earliest(size) or self._too_uncertain():
            requests = [self._requests(region) for region in regions]
            replies = iter((yield [*itertools.chain(*requests)]))
            for region, own in zip(regions, requests, strict=True):
                self._explore(region, [draw for _ in own for draw in next(replies)])

    def _earliest(self, size: int) -> list[_Unknown]:
        """Take the sequences that are final. Returns the regions whose arrivals may be among the rest."""
        arrivals = self._arrivals
        while len(self.leaves) < size and arrivals and isinstance(arrivals[0][2], Leaf):
            self.leaves.append(heapq.heappop(arrivals)[2])

        missing, log_time = size - len(self.leaves), -math.inf
        regions: list[_Unknown] = []
        waiting: list[Leaf] = []
        while missing > 0 and arrivals:
            log_time, _, item = heapq.heappop(arrivals)
            if isinstance(item, _Listed):
                self._split(item, log_time)
                continue
            missing -= 1
            if isinstance(item, Leaf):
                waiting.append(item)
            elif isinstance(item, _Guess):
                self._push(log_time + _LOG_TIME_PER_DISCOVERY, item)
            else:
                regions += [] if item.log_times else [item]
                self._pick(item, log_time)

        self._drop_planned()
        for leaf in waiting:
            self._push(leaf.log_time, leaf)
        for region in regions:
            if region.log_known_until is None:
                region.log_known_until = log_time
        return regions

    def _split(self, listed: _Listed, log_time: float) -> None:
        """Give an arrival to one of the tokens, which becomes a region of its own."""
        node, tokens = listed.node, listed.tokens
        shares = [math.exp(node.log_prob + each - listed.log_mass) for each in tokens.values()]
        [token] = self._random.choices([*tokens], shares)
        del tokens[token]
        self._push(log_time, _Unknown(node.child(token), node.log_suffix_prob))
        self._schedule_listed(node, tokens, log_time)

    def _pick(self, region: _Unknown, log_time: float) -> None:
        """Ask about an arrival. Later ones wait for the reply if they are likely to be repeats."""
        region.log_times.append(log_time)
        if (-math.expm1(region.log_repeat_chance)) ** len(region.log_times) >= _MIN_CHANCE_OF_NEW:
            self._schedule(region, log_time)
        else:
            region.log_known_until = log_time
            self._push(log_sum([log_time, _LOG_TIME_PER_DISCOVERY - region.log_mass]), _Guess())

    def _too_uncertain(self) -> list[_Unknown]:
        """The regions whose loose bounds would spoil the unsampled mass. A reply measures a region."""
        errors = [
            (region.node.log_prob + log_difference(region.node.log_most, region.node.log_least), time, region)
            for time, _, region in self._arrivals
            if isinstance(region, _Unknown)
        ]
        log_allowed, total, regions = self.log_unsampled_mass + math.log(MASS_TOLERANCE), 0.0, []
        for log_error, log_time, region in sorted(errors, key=lambda error: error[0]):
            total += math.exp(log_error - log_allowed)
            if total > 1:
                region.log_times, region.log_known_until = [log_time], log_time
                regions.append(region)
        self._drop_planned()
        return regions

    def _requests(self, region: _Unknown) -> list[Request]:
        prefix, banned = tuple(token for _, token in region.node.steps()), dict(region.node.known)
        count, most = len(region.log_times), 1 if banned else _MAX_DRAWS_PER_REQUEST
        return [
            Request(self.input, prefix, banned, min(most, count - start), self._random.getrandbits(62))
            for start in range(0, count, most)
        ]

    def _explore(self, region: _Unknown, draws: Sequence[Continuation]) -> None:
        """Replace a region by the sequences drawn from it, and by the regions that branch off them."""
        start = region.node
        if not draws:
            start.log_most = start.log_least = -math.inf
            return
        # The arrivals were drawn at the rate of an upper bound, so only this share of them is real.
        share = math.exp(min(0.0, draws[0].log_allowed_mass - start.log_most)) if start.known else 1.0
        untaken: dict[Node, dict[int, float]] = {}
        if draws[0].tokens:
            untaken[start] = start.list_tokens(draws[0].top_log_probs[0], draws[0].log_allowed_mass)
        leaves: dict[Node, Leaf] = {}
        for log_time, draw in zip(region.log_times, draws, strict=True):
            if self._random.random() < share:
                end = _follow(start, draw, untaken)
                leaves.setdefault(end, Leaf(end, draw.truncated, log_time))

        assert region.log_known_until is not None
        for leaf in leaves.values():
            self._push(leaf.log_time, leaf)
        for node, tokens in untaken.items():
            self._schedule_listed(node, tokens, region.log_known_until)
            self._schedule(_unknown_after(node), region.log_known_until)

    def _restore(self, earlier: Samples) -> None:
        root, threshold = Node(), float(earlier["threshold"])
        prefixes: dict[Node, None] = {}
        names = ("tokens", "token_log_probs", "token_log_residuals", "lengths", "truncated", "gumbels")
        rows = zip(*(earlier[name][earlier.valid].tolist() for name in names), strict=True)
        for tokens, log_probs, log_residuals, length, truncated, gumbel in rows:
            node, log_suffix_prob = root, sum(log_probs[:length])
            for token, log_prob, log_residual in zip(tokens[:length], log_probs, log_residuals, strict=False):
                prefixes[node] = None
                node.log_suffix_prob = log_suffix_prob = min(0.0, log_suffix_prob - log_prob)
                node = node.restore(token, log_prob, log_residual)
            self.leaves.append(Leaf(node, truncated, -gumbel))
        regions = [_unknown_after(node) for node in prefixes if node.log_most > -math.inf]
        if threshold == -math.inf or not regions:
            return
        # The threshold is the time of the next arrival, in a region that is still to be chosen.
        log_total = log_sum([region.log_mass for region in regions])
        [first] = self._random.choices(regions, [math.exp(each.log_mass - log_total) for each in regions])
        self._push(-threshold, first)
        for region in regions:
            if region is not first:
                self._schedule(region, -threshold)

    def _schedule_listed(self, node: Node, tokens: dict[int, float], after: float) -> None:
        self._schedule(_Listed(node, tokens, node.log_prob + log_sum(tokens.values())), after)

    def _schedule(self, region: _Listed | _Unknown, after: float) -> None:
        """Draw a region's next arrival. Times are logs, since a rate can be as low as e^-1000."""
        if region.log_mass > -math.inf:
            wait = self._random.expovariate(1.0) or math.ulp(1.0)
            self._push(log_sum([after, math.log(wait) - region.log_mass]), region)

    def _push(self, log_time: float, item: object) -> None:
        heapq.heappush(self._arrivals, (log_time, next(self._order), item))

    def _drop_planned(self) -> None:
        """Forget the guesses, and the further arrivals of the regions that are about to be replaced."""
        self._arrivals[:] = [
            (log_time, order, item)
            for log_time, order, item in self._arrivals
            if not (isinstance(item, _Guess) or (isinstance(item, _Unknown) and item.log_times))
        ]
        heapq.heapify(self._arrivals)


def _follow(node: Node, draw: Continuation, untaken: dict[Node, dict[int, float]]) -> Node:
    """Add a draw to the trie, and return its end. `untaken` gathers the listed tokens that no draw took."""
    log_suffix_prob = sum(draw.log_probs)
    for token, log_prob, top in zip(draw.tokens, draw.log_probs, draw.top_log_probs, strict=True):
        node.log_suffix_prob = log_suffix_prob = min(0.0, log_suffix_prob - log_prob)
        if node not in untaken:
            untaken[node] = node.list_tokens(top, 0.0)
        if token not in node.known:
            node.add_drawn(token, log_prob)
        untaken[node].pop(token, None)
        node = node.child(token)
    return node


def _unknown_after(node: Node) -> _Unknown:
    log_share_of_one_token = min(0.0, min(node.known.values(), default=0.0) - node.log_most)
    return _Unknown(node, node.log_suffix_prob + log_share_of_one_token)
