"""Conditional Poisson sampling (Hájek 1964; Chen, Dempster and Liu 1994)."""

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property

from .numerics import FLOOR, safe_log
from .poisson_binomial import ExactlyK
from .rank_table import RankTable
from .weighted import WeightedDesign


class ConditionalPoisson(WeightedDesign):
    """Independent draws with probabilities p, given that exactly k succeed: P(S) ∝ Π_{i∈S} p_i / (1 - p_i).

    No design with the same marginals has more entropy. The logits are the log-odds.
    """

    @lazy_property
    def log_marginals(self) -> Tensor:
        """log π_i, [..., n]. Accurate also where π_i underflows."""
        if not self._has_choice:
            return safe_log(self.marginals)
        log_pi = torch.full_like(self.p, FLOOR)
        for rank, band in enumerate(self._table.bands):
            units = slice(band.start, band.stop)
            log_pi[..., units] = log_pi[..., units].clone().logaddexp(self._table.log_placements(rank))
        log_pi = log_pi.clamp(max=0).masked_fill(self.logits.isposinf(), 0)
        return log_pi.masked_fill(self._table.logits == FLOOR, -torch.inf)

    @lazy_property
    def _table(self) -> RankTable:
        return RankTable.of(self.logits, self.p, self.k)

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        end = torch.full((*self.batch_shape, count), self.n, device=self.p.device)
        return self._table.draw_before(end, generator)

    def _marginals(self) -> Tensor:
        return self.log_marginals.exp()

    def _marginals_and_slopes(self) -> tuple[Tensor, Tensor]:
        # The fit needs only absolute accuracy, and so can spare itself two tables a step.
        event = ExactlyK(self.p, 1 - self.p, self.k)
        pi = event.singles() / event.total()[..., None]
        return pi, pi * (1 - pi)

    def _joints(self, units: Tensor) -> Tensor:
        event = ExactlyK(self.p, 1 - self.p, self.k)
        return event.pairs(units) / event.total()[..., None, None]

    def _log_prob(self, chosen: Tensor) -> Tensor:
        # The table caps large logits, which is felt only by a set that leaves such a unit out.
        kth = self.logits.detach().topk(self.k).values[..., -1:]
        capped_by = (self.logits - kth).nan_to_num(nan=0, posinf=torch.inf, neginf=FLOOR) - self._table.logits
        log_weight = torch.where(chosen, self._table.logits, -capped_by.clamp(min=0)).sum(-1)
        return (log_weight - self._table.log_total).masked_fill(log_weight <= FLOOR, -torch.inf)

    def _entropy(self) -> Tensor:
        return self._table.log_total - (self.marginals * self._table.logits).sum(-1)
