"""Brewer's method (Brewer 1975)."""

import torch
from torch import Generator, Tensor

from .base import Design
from .numerics import TINY, categorical


class Brewer(Design):
    """Draw by draw, with weights that make the marginals p.

    With r draws to go and s = Σ(1 - p_j) over the units drawn so far, a remaining unit has the weight
    p_i·(s + r - p_i) / (s + r·(1 - p_i)).
    """

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        p = self.p[..., None, :].expand(*self.batch_shape, count, self.n).clone()
        slack = torch.zeros_like(p[..., :1])
        units = []
        for to_go in range(self.k, 0, -1):
            # The denominator is 0 for a certain unit, so those are drawn first.
            boost = (to_go - 1) * p / (slack + to_go * (1 - p)).clamp_(min=TINY)
            unit = categorical(p.addcmul(p, boost), 1, generator)
            slack += 1 - p.gather(-1, unit)
            p.scatter_(-1, unit, 0)
            units.append(unit)
        return torch.cat(units, -1)
