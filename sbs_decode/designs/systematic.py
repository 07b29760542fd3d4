"""Systematic sampling (Madow 1949)."""

import torch
from torch import Generator, Tensor

from .line import LineDesign
from .numerics import pick


class Systematic(LineDesign):
    """Lay the units end to end in their given order and take those at u, u + 1, ..., u + k - 1.

    The marginals are p. One uniform u decides the draw, so at most n different samples exist.
    """

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        offset = (self._uniform(count, 1, generator) * self._stratum).long()
        return self._units_at(offset + self._stratum_starts)

    def _joints(self, units: Tensor) -> Tensor:
        # Each unit is an arc on the circle of offsets. Arc j can meet arc i before and after it wraps round.
        starts, ticks = pick(self._starts, units), pick(self._ticks, units)
        start = (starts[..., None, :] - starts[..., :, None]) % self._stratum
        end = start + ticks[..., None, :]
        own = ticks[..., :, None]
        before_wrap = (end.minimum(own) - start).clamp(min=0)
        after_wrap = (end - self._stratum).minimum(own).clamp(min=0)
        return self._length(before_wrap + after_wrap)

    def _log_prob(self, chosen: Tensor) -> Tensor:
        # The offsets at which the r-th point falls on the r-th chosen unit, for every r.
        shift = (chosen.cumsum(-1) - 1) * self._stratum
        lowest = (self._starts - shift).where(chosen, 0).amax(-1).clamp(min=0)
        highest = (self._ends - shift).where(chosen, self._stratum).amin(-1)
        return self._length((highest - lowest).clamp(min=0)).log()

    def _entropy(self) -> Tensor:
        # The sample changes whenever a point passes the start of a unit.
        changes = self._length(self._starts % self._stratum).sort().values
        return torch.special.entr(changes.diff(append=torch.ones_like(changes[..., :1]))).sum(-1)
