"""Sampford sampling (Sampford 1967)."""

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property

from .base import Design
from .numerics import TINY, categorical, log_odds, safe_log
from .poisson_binomial import ExactlyKBesideOne
from .rank_table import RankTable


class Sampford(Design):
    """P(S) ∝ Σ_{i∈S} (1 - p_i) · Π_{i∈S} p_i / (1 - p_i), whose marginals are p. Draws never reject."""

    @lazy_property
    def _table(self) -> RankTable:
        return RankTable.of(log_odds(self.p), self.p, self.k)

    @lazy_property
    def _marks(self) -> Tensor:
        """The weight of each term of the sum, by the rank and position of its unit, band after band."""
        q = (1 - self.p).clamp(min=TINY)
        bands = enumerate(self._table.bands)
        return torch.cat(
            [self._table.log_placements(r).exp() * q[..., b.start : b.stop] for r, b in bands], -1
        )

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        # Each term of the sum marks one unit of a conditional Poisson set. Draw that unit and its rank,
        # and then the units on either side of it, which are independent.
        table, device = self._table, self.p.device
        widths, stops = torch.tensor([(len(band), band.stop) for band in table.bands], device=device).T
        band_ends = widths.cumsum(0)
        mark = categorical(self._marks, count, generator)
        rank = torch.bucketize(mark, band_ends, right=True)
        unit = stops[rank] - (band_ends[rank] - mark)

        before = table.draw_before(unit, generator, size=rank)
        after = table.mirror.draw_before(self.n - 1 - unit, generator, size=self.k - 1 - rank)
        return before.where(
            torch.arange(self.k, device=device) < rank[..., None], self.n - 1 - after.flip(-1)
        )

    def _event(self) -> ExactlyKBesideOne:
        # Σ_{i∈S} (1 - p_i) = Σ_{m∉S} p_m, so P(S) is a sum over one unit m that is out.
        q = 1 - self.p
        return ExactlyKBesideOne(self.p, q, self.p * q, self.k)

    def _joints(self, units: Tensor) -> Tensor:
        event = self._event()
        return event.pairs(units) / event.total().clamp(min=TINY)[..., None, None]

    def _log_prob(self, chosen: Tensor) -> Tensor:
        log_independent = safe_log(torch.where(chosen, self.p, 1 - self.p)).sum(-1)
        left_out = self.p.where(~chosen, 0).sum(-1)
        return log_independent + (left_out.clamp(min=TINY) / self._event().total().clamp(min=TINY)).log()
