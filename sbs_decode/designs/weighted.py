"""Designs whose parameters are not their marginals, and the fit that makes up the difference."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions.utils import lazy_property

from .base import Design
from .checks import as_floats, checked_size, widen
from .inclusion import sigmoid_topk
from .numerics import log_odds

_FIT_TOLERANCE = 1e-10
_FIT_STEPS = 200
_RESOLUTION = 1e-13  # marginals nearer than this to 0 or 1 are mostly rounding error


class WeightedDesign(Design):
    """A design given by one logit per unit, up to a common shift. -inf bars a unit and +inf forces it."""

    @lazy_property
    def logits(self) -> Tensor:
        """[..., n]"""
        return log_odds(self.p)

    @classmethod
    def from_logits(cls, logits: Any, k: int) -> Self:
        """The design with free logits [..., n] of any magnitude. Its `p` is `sigmoid_topk(logits, k)`."""
        given = as_floats(logits, "logits")
        logits = widen(given)
        design = cls(sigmoid_topk(logits, checked_size(logits, k)))
        design.logits, design._dtype, design._device = logits, given.dtype, given.device
        return design

    @classmethod
    def from_marginals(cls, p: Any) -> Self:
        """The design whose marginals are within 1e-10 of p [..., n]. The fit passes no gradient to p."""
        wanted = Design(as_floats(p, "probabilities").detach())
        logits = cls._first_guess(wanted.p)
        for _ in range(_FIT_STEPS):
            design = cls.from_logits(logits, wanted.k)
            marginals, slopes = design._marginals_and_slopes() if design._has_choice else (wanted.p, wanted.p)
            error = (marginals - wanted.p).abs().max()
            if error < _FIT_TOLERANCE:
                design._dtype, design._device = wanted._dtype, wanted._device
                return design
            logits = logits + _newton_step(wanted.p, marginals, slopes)
        raise RuntimeError(f"{cls.__name__} marginals are still {error:.1e} off after {_FIT_STEPS} steps")

    @staticmethod
    def _first_guess(marginals: Tensor) -> Tensor:
        """The logits that give these marginals in the limit of large samples."""
        return log_odds(marginals)

    def _marginals_and_slopes(self) -> tuple[Tensor, Tensor]:
        """π_i and ∂π_i/∂logit_i, each [..., n]."""
        raise NotImplementedError


def _newton_step(wanted: Tensor, marginals: Tensor, slopes: Tensor) -> Tensor:
    """A diagonal Newton step on the log-odds of the marginals."""
    wanted, marginals = (x.clamp(_RESOLUTION, 1 - _RESOLUTION) for x in (wanted, marginals))
    slopes = slopes.clamp(min=_RESOLUTION)
    step = (wanted.logit() - marginals.logit()) * marginals * (1 - marginals) / slopes
    # What one unit gains the others lose. Undamped, two units would overshoot each other for ever.
    damping = 1 - slopes / slopes.sum(-1, keepdim=True)
    return torch.clamp(step * damping, -2, 2)
