"""Ordered pivotal sampling (Deville and Tillé 1998), in the stratum form of Chauvet (2012)."""

import torch
from torch import Generator, Tensor
from torch.nn.functional import pad
from torch.special import entr

from .line import LineDesign
from .numerics import TINY, pick


class Pivotal(LineDesign):
    """Units duel in their given order. A duel moves probability between two until one holds 0 or 1.

    The marginals are p. Like systematic sampling it spreads the sample along the order, but with fresh noise
    in each stratum. A unit that reaches a stratum's end has a head a inside it and a tail b in the next.
    """

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        # The odds of a duel do not depend on who won the earlier ones, so all strata are played at once.
        starts = self._stratum_starts.expand(*self.batch_shape, 1, self.k)
        crosser = self._units_at(starts + self._stratum - 1)
        head, tail = (part[..., None, :].gather(-1, crosser) for part in self._heads_and_tails())

        # The duels inside a stratum leave one survivor, in proportion to length. It then meets the crosser.
        depth = self._uniform(count, self.k, generator) * (1 - head)
        survivor = self._units_at(starts + (depth * self._stratum).long())
        crosser_wins = self._uniform(count, self.k, generator) * (1 - tail) < head

        # The loser carries the tail onward, so a survivor found in that tail is really the last loser.
        carried = survivor == _previous(crosser)
        loser = torch.where(crosser_wins, survivor.masked_fill(carried, -1), crosser).cummax(-1).values
        return torch.where(crosser_wins, crosser, torch.where(carried, _previous(loser), survivor))

    def _heads_and_tails(self) -> tuple[Tensor, Tensor]:
        """a and b, [..., n]. A unit within one stratum is all head."""
        head = self._ticks.minimum(self._stratum - self._starts % self._stratum)
        return self._length(head), self._length(self._ticks - head)

    def _joints(self, units: Tensor) -> Tensor:
        # -Cov(i, j) is what leaves i, times what passes each crosser between the two, times what reaches j.
        a, b = self._heads_and_tails()
        p = a + b
        crosses = self._ends // self._stratum > self._starts // self._stratum
        leaves = p.where(~crosses, _ratio(b * (1 - p), 1 - b))
        reaches = p.where(~crosses, _ratio(a * (1 - p), 1 - a))
        passes = _ratio(a * b, (1 - a) * (1 - b)).where(crosses, 1)
        index = torch.arange(self.n, device=p.device)
        beyond = index > units[..., None] + 1
        between = pick(_previous(passes)[..., None, :].where(beyond, 1).cumprod(-1), units[..., None, :])
        p, leaves, reaches = (pick(each, units) for each in (p, leaves, reaches))
        return p[..., :, None] * p[..., None, :] - leaves[..., :, None] * between * reaches[..., None, :]

    def _log_prob(self, chosen: Tensor) -> Tensor:
        # The r-th chosen unit fills stratum r, with its head or its tail. These picks form a Markov chain.
        a, b = self._heads_and_tails()
        strata_late = chosen.cumsum(-1) - 1 - self._starts // self._stratum
        if_chosen = _ratio(a, 1 - b) * (strata_late == 0) + _ratio(b, 1 - a) * (strata_late == 1)
        if_not = _ratio(1 - a - b, (1 - a) * (1 - b))
        return torch.where(chosen, if_chosen, if_not).log().sum(-1)

    def _entropy(self) -> Tensor:
        a, b = self._heads_and_tails()
        return (entr(a) + entr(b) + entr(1 - a - b) - entr(1 - a) - entr(1 - b)).sum(-1)


def _previous(values: Tensor) -> Tensor:
    return pad(values[..., :-1], (1, 0), value=-1)


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    return top / bottom.clamp(min=TINY)
