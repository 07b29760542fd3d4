"""Order sampling (Rosén 1997): add independent noise to the logits and keep the k largest keys."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property

from .numerics import FLOOR, NEGLIGIBLE, TINY, k_hot, relative_to_rank, uniform
from .poisson_binomial import ExactlyKBesideOne
from .pooling import Pool
from .quadrature import integrate, log_integrate
from .weighted import WeightedDesign

_POOL_FROM = 4096  # units
_ROOTS = 32  # about how many roots of unity an event holds for each unit

Quantity = Callable[[ExactlyKBesideOne], Tensor]


class KeyDistribution(NamedTuple):
    """Where a key falls against a threshold t, in logs."""

    above: Tensor
    below: Tensor
    hazard: Tensor  # the key's density at t, divided by P(below)


class OrderDesign(WeightedDesign):
    """Every probability is an integral over the threshold t, the (k+1)-th largest key.

    At a given t one unit's key equals t, and k of the other, independent keys lie above it.
    """

    @staticmethod
    def _noise(u: Tensor) -> Tensor:
        """Uniform draws to noise, in place."""
        raise NotImplementedError

    @staticmethod
    def _key_distribution(lead: Tensor) -> KeyDistribution:
        """The distribution of keys whose logits exceed the threshold by `lead`."""
        raise NotImplementedError

    @lazy_property
    def _relative(self) -> Tensor:
        """Logits that put the threshold near 0."""
        return relative_to_rank(self.logits, self.k + 1)

    @property
    def _margin(self) -> float:
        """A distance that the noise of no unit covers."""
        return NEGLIGIBLE + math.log(self.n)

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        u = uniform((*self.batch_shape, count, self.n), self.p.device, generator).clamp_(min=TINY)
        return self._noise(u).add_(self._relative[..., None, :]).topk(self.k, sorted=False).indices

    def _marginals(self) -> Tensor:
        marginals = self._per_unit(ExactlyKBesideOne.singles)[0].clamp(0, 1)
        return marginals.masked_fill(self._relative == -FLOOR, 1).masked_fill(self.logits.isneginf(), 0)

    def _marginals_and_slopes(self) -> tuple[Tensor, Tensor]:
        marginals, slopes = self._per_unit(ExactlyKBesideOne.singles, ExactlyKBesideOne.slopes)
        return marginals, slopes

    def _joints(self, units: Tensor) -> Tensor:
        logits = self._relative[(None,) * (units.ndim - self.p.ndim)]
        size = units.shape[-1]
        pairs = self._over_thresholds(
            lambda event: event.pairs(units).triu(1).flatten(-2), logits, cost=units.numel() * size
        )
        return pairs.unflatten(-1, (size, size))

    def _log_prob(self, chosen: Tensor) -> Tensor:
        impossible = torch.where(chosen, self.logits.isneginf(), self.logits.isposinf()).any(-1)
        # Their integrals would not converge, so the likeliest set stands in for them.
        chosen = chosen.where(~impossible[..., None], k_hot(self._relative.topk(self.k).indices, self.n))

        def log_density(t: Tensor) -> Tensor:
            """The chosen keys lie above t, and the largest of the others is t."""
            distribution = self._key_distribution(self._relative - t)
            log_sides = torch.where(chosen, distribution.above, distribution.below).sum(-1, keepdim=True)
            return log_sides + distribution.hazard.masked_fill(chosen, FLOOR).logsumexp(-1, keepdim=True)

        best_out = self._relative.detach().masked_fill(chosen, FLOOR).amax(-1, keepdim=True)
        worst_in = self._relative.detach().masked_fill(~chosen, -FLOOR).amin(-1, keepdim=True)
        low, high = worst_in.minimum(best_out) - self._margin, best_out + self._margin
        return log_integrate(log_density, low, high, chosen.numel())[..., 0].masked_fill(
            impossible, -torch.inf
        )

    def _per_unit(self, *quantities: Quantity) -> tuple[Tensor, ...]:
        """The integral [..., n] of each quantity."""

        def stacked(event: ExactlyKBesideOne) -> Tensor:
            return torch.cat([quantity(event) for quantity in quantities], -1)

        if self.n < _POOL_FROM:
            return self._over_thresholds(stacked, self._relative).chunk(len(quantities), -1)
        rows = []
        # The threshold lies within one margin of 0, so units further out than two are all alike.
        for pool in map(Pool, self._relative.clamp(-2 * self._margin, 2 * self._margin).reshape(-1, self.n)):
            integrals = self._over_thresholds(stacked, pool.logits, pool.counts).chunk(len(quantities))
            rows.append(torch.stack([*map(pool.spread, integrals)]))
        return torch.stack(rows, 1).view(-1, *self.p.shape).unbind()

    def _over_thresholds(
        self, quantity: Quantity, logits: Tensor, counts: Tensor | None = None, cost: int = 0
    ) -> Tensor:
        """∫ quantity dt, [..., m]. `cost` is how many elements it holds beyond those of the event."""

        def integrand(t: Tensor) -> Tensor:
            distribution = self._key_distribution(logits - t)
            density = (distribution.hazard + distribution.below).exp()
            return quantity(
                ExactlyKBesideOne(distribution.above.exp(), distribution.below.exp(), density, self.k, counts)
            )

        low, high = (self._threshold_bound(side, logits, counts) for side in (-1, 1))
        return integrate(integrand, low, high, _ROOTS * logits.numel() + cost)

    @torch.no_grad()
    def _threshold_bound(self, side: int, logits: Tensor, counts: Tensor | None) -> Tensor:
        """A value [..., 1] that the threshold is all but sure not to pass, upward (1) or downward (-1).

        It exceeds t when more than k keys do. Bisect on Chernoff's bound for that count.
        """
        tilts = side * 2.0 ** torch.arange(-8, 7).to(self.p)
        size = self.k + (side > 0)
        bound = torch.full_like(logits[..., :1], side * self._margin)
        for halvings in range(14):
            trial = bound - side * self._margin / 2**halvings
            distribution = self._key_distribution((logits - trial)[..., None, :])
            log_moments = distribution.below.logaddexp(distribution.above + tilts[:, None])
            log_tail = (log_moments.sum(-1) if counts is None else log_moments @ counts) - size * tilts
            bound = trial.where(log_tail.amin(-1, keepdim=True) < -NEGLIGIBLE, bound)
        return bound
