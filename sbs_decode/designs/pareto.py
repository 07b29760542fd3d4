"""Pareto sampling (Rosén 1997), with the correction of Bondesson, Traat and Lundqvist (2006)."""

from typing import Any

from torch import Tensor
from torch.distributions.utils import lazy_property
from torch.nn.functional import logsigmoid

from .numerics import TINY, log_odds
from .order import KeyDistribution, OrderDesign


class Pareto(OrderDesign):
    """The k smallest of (u / (1 - u)) / (p / (1 - p)), for uniform u. The logits are the log-odds.

    `corrected` multiplies each key by exp(p(1 - p)(p - ½) / d²), with d = Σp(1 - p). That brings the
    marginals nearer to p if d is near 1 or above. Far below, it overshoots and can reverse their order.
    """

    def __init__(self, p: Any, corrected: bool = False) -> None:
        super().__init__(p)
        self.corrected = corrected

    @lazy_property
    def logits(self) -> Tensor:
        """[..., n]"""
        if not self.corrected:
            return log_odds(self.p)
        spread = self.p * (1 - self.p)
        d = spread.sum(-1, keepdim=True)
        return log_odds(self.p) - spread * (self.p - 0.5) / d.square().clamp(min=TINY)

    @staticmethod
    def _noise(u: Tensor) -> Tensor:
        return u.div_(1 - u).log_()

    @staticmethod
    def _key_distribution(lead: Tensor) -> KeyDistribution:
        above = logsigmoid(lead)
        return KeyDistribution(above=above, below=logsigmoid(-lead), hazard=above)
