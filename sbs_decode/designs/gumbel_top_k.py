"""Gumbel top-k sampling, and the draw-by-draw form that has the same distribution."""

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property

from .numerics import NEGLIGIBLE, categorical, safe_log
from .order import KeyDistribution, OrderDesign


class GumbelTopK(OrderDesign):
    """The k largest of log p_i + Gumbel noise. The logits are log-weights.

    p acts as a weight only: the marginals are flatter than p, and p_i = 1 does not make unit i certain.
    """

    @lazy_property
    def logits(self) -> Tensor:
        """[..., n]"""
        return safe_log(self.p)

    @staticmethod
    def _first_guess(marginals: Tensor) -> Tensor:
        return (-(-marginals).log1p()).log()

    @staticmethod
    def _noise(u: Tensor) -> Tensor:
        return u.log_().neg_().log_().neg_()

    @staticmethod
    def _key_distribution(lead: Tensor) -> KeyDistribution:
        lead = lead.clamp(max=500)  # exp must not overflow
        # Far below the threshold, P(above) is exp(lead) itself, which may underflow.
        above = (-(-lead.clamp(min=-NEGLIGIBLE).exp()).expm1()).log().where(lead > -NEGLIGIBLE, lead)
        return KeyDistribution(above=above, below=-lead.exp(), hazard=lead)


class DrawByDraw(GumbelTopK):
    """Weighted random sampling: k times, draw one of the remaining units in proportion to its weight."""

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        logits = self._relative[..., None, :].expand(*self.batch_shape, count, self.n).clone()
        units = []
        for _ in range(self.k):
            units.append(categorical(logits.softmax(-1), 1, generator))
            logits.scatter_(-1, units[-1], -torch.inf)
        return torch.cat(units, -1)
