"""How lucky a row was in matching the n-grams of its references.

At each step, whether a token of the reference is drawn, less its probability, has mean 0. That still holds
when it is multiplied by anything that the prefix decides, such as whether the token would extend a match.
The constants therefore affect an estimate's variance and never its mean.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.text.references import EOS_END, realigned

_ELEMENTS_AT_ONCE = 2**21
_MOST_CONTEXT = 3  # matched tokens, beyond which one step is as surely at a place as another
# How far, in tokens, a row strays from the reference's pace: at the start, and more with each token.
_DRIFT, _DRIFT_PER_TOKEN = 4, 0.2
_FULL_DOUBT = 2  # nats; where the model is sure, even its second choice does no harm


class Steps(NamedTuple):
    """What the search recorded along k rows."""

    tokens: Tensor
    """`[k, T]`"""
    lengths: Tensor
    """`[k]`"""
    log_probs: Tensor
    """`[k, T]`"""
    entropies: Tensor
    """`[k, T]`"""
    reference_probs: Tensor
    """`[k, M, T]`"""

    def rows_of(self, searches: Tensor, k: int) -> Steps:
        """The first k rows of some searches, from fields that have the search as their first dimension."""
        tokens, lengths, *others = (field[searches, :k].flatten(0, 1) for field in self)
        longest = int(lengths.max())
        return Steps(tokens[:, :longest], lengths, *(field[..., :longest] for field in others))


class Luck(NamedTuple):
    """What happened along k rows. The first three fields are controls, with mean 0."""

    in_spans: Tensor
    """`[k, C]`: for each token of each span, at the steps where it would have brought that span on."""
    in_tokens: Tensor
    """`[k, M]`: for each token of the references, at the steps near its place."""
    surprisal_controls: Tensor
    """`[k, 2]`: surprisal per token of the reference, and EOS, times the share of the output left."""
    is_matched: Tensor
    """`[k, S]`: whether the row holds each span."""
    is_reached: Tensor
    """`[k, M]`: whether the row holds the token before each token."""
    next_probs: Tensor
    """`[k, M]`: the probability of each token there, or 0."""
    best_probs: Tensor
    """`[k, M]`: the highest probability of each token at any step."""


class ReferenceSpans:
    """The n-grams of an input's references, as the spans of tokens that spell them."""

    def __init__(
        self,
        tokens: list[int],
        ends: list[int],
        texts: Sequence[str],
        units: Sequence[list[str]],
        orders: int,
    ) -> None:
        """`units` are the words or characters of each of the `texts`, which `tokens` spell."""
        stops = eos_places(ends)
        starts = [0, *(stop + 1 for stop in stops[:-1])]
        counts: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0] * orders)
        names: list[tuple[tuple[int, ...], int]] = []  # each span's tokens, and how often they came before
        for start, stop, text, parts in zip(starts, stops, texts, units, strict=True):
            edges = realigned([0, *accumulate(map(len, parts))], "".join(parts), "".join(text.split()))
            lasts = [min(bisect_left(ends, edge, start, stop), stop - 1) for edge in edges[1:]]
            for place, edge in enumerate(edges[:-1]):
                first = bisect_right(ends, edge, start, stop)
                for order, last in enumerate(lasts[place : place + orders]):
                    counts[min(first, last), last][order] += 1
            seen: Counter[tuple[int, ...]] = Counter()
            for first, last in [*counts][len(names) :]:
                spelling = tuple(tokens[first : last + 1])
                names.append((spelling, seen[spelling]))
                seen[spelling] += 1

        self.tokens, self.length = torch.tensor(tokens[: stops[-1] + 1]), (stops[-1] + 1) / len(stops)
        self.places = torch.cat(
            [torch.arange(stop + 1 - start) for start, stop in zip(starts, stops, strict=True)]
        )
        self.firsts, self.lasts = torch.tensor([*counts], dtype=torch.long).view(-1, 2).T
        self.earlier = torch.tensor([earlier for _, earlier in names], dtype=torch.int16)
        holders = Counter(names)  # an n-gram of several references counts once
        shares = torch.tensor([1 / holders[name] for name in names])
        self.counts = torch.tensor([*counts.values()]).view(-1, orders) * shares[:, None]
        pairs = [(span, at) for span, (first, last) in enumerate(counts) for at in range(first, last + 1)]
        self.spans, self.ats = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T
        """One control for each token of each span."""

    def luck(self, steps: Steps) -> Luck:
        size = max(1, _ELEMENTS_AT_ONCE // max(1, len(self.ats) * steps.tokens.shape[1]))
        chunks = zip(*(field.split(size) for field in steps), strict=True)
        return Luck(*map(torch.cat, zip(*(self._follow(Steps(*each)) for each in chunks), strict=True)))

    def completion(self, chances: Tensor) -> Tensor:
        """`[..., C]`: that the rest of a span follows, given each token's `chances` `[..., M]` to be next."""
        totals = chances.clamp(1e-4, 1).log().cumsum(-1)
        return (totals[..., self.lasts[self.spans]] - totals[..., self.ats]).exp()

    def _follow(self, steps: Steps) -> Luck:
        probs, times = steps.reference_probs[:, : len(self.tokens)], torch.arange(steps.tokens.shape[1])
        is_real = times < steps.lengths[:, None, None]
        is_drawn = (steps.tokens[:, None] == self.tokens[:, None]) & is_real
        luck = is_drawn.float() - probs
        runs = _runs(is_drawn)
        # How much of the reference is matched just before each step.
        context = F.pad(runs, (1, 0, 1, 0))[:, :-1, :-1] * is_real

        is_complete = runs[:, self.lasts] > (self.lasts - self.firsts)[:, None]
        matches = is_complete.cumsum(2, dtype=torch.int16)
        is_next = matches - is_complete.short() == self.earlier[:, None]
        is_on_track = context[:, self.ats] >= (self.ats - self.firsts[self.spans])[:, None]
        # With no context, a word such as "the" leads into a span only at about the span's place.
        drift = (times - self.places[:, None]) / (_DRIFT + _DRIFT_PER_TOKEN * self.places[:, None])
        leading = luck.where(context > 0, luck * (-drift.square() / 2).exp())
        completes = self.ats == self.lasts[self.spans]
        in_spans = torch.cat([leading, luck], 1)[:, self.ats + len(self.tokens) * completes]

        left = (1 - times / self.length).clamp(min=0)
        doubt = (steps.entropies / _FULL_DOUBT).clamp(max=1)
        surprise = (-(steps.log_probs + steps.entropies) * doubt).float() / self.length
        rank, closest = (probs + 2 * context.clamp(max=_MOST_CONTEXT)).max(2)
        return Luck(
            in_spans=in_spans.mul_(is_on_track & is_next[:, self.spans]).sum(2),
            in_tokens=leading.sum(2),
            surprisal_controls=torch.stack([surprise, luck[:, -1]], 1) @ left,
            is_matched=(matches[..., -1] > self.earlier).float(),
            is_reached=(rank >= 2).float(),
            next_probs=probs.gather(2, closest[..., None])[..., 0] * (rank >= 2),
            best_probs=probs.amax(2),
        )


def eos_places(ends: list[int]) -> list[int]:
    return [place for place, end in enumerate(ends) if end == EOS_END]


def _runs(is_drawn: Tensor) -> Tensor:
    """`[k, M, T]`: how many tokens in a row match the reference, up to each of its places and each step."""
    runs = is_drawn.short()
    array = runs.numpy()  # a view, on which so small a step costs far less
    for place in range(1, array.shape[1]):
        array[:, place, 1:] *= 1 + array[:, place - 1, :-1]
    return runs
