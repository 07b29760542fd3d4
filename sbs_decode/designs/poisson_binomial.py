"""Probabilities of independent inclusions that total k, by Fourier inversion.

Units are in with probability p_i and out with q_i = 1 - p_i. Their number N has the generating function
G(z) = Π(q_i + p_i·z), and P(N = k) is the mean of G(z)/z^k over enough roots of unity. Leaving a unit out
is a division, and G vanishes quickly away from z = 1, so a few dozen roots serve for any n.
"""

import math

import torch
from torch import Tensor

from .numerics import NEGLIGIBLE, bernstein_reach, pick


class ExactlyK:
    """The event N = k, for p and q [..., n].

    `tail` holds Σp and Σp², each [...], of any number of further units so small that Σp³ is negligible.
    With `counts` [n], each entry stands for that many units.
    """

    def __init__(
        self,
        p: Tensor,
        q: Tensor,
        k: int,
        tail: tuple[Tensor, Tensor] | None = None,
        counts: Tensor | None = None,
    ) -> None:
        self._counts = counts
        mean, variance = self._sum(p), self._sum(p * q)
        most = float(p.shape[-1]) if counts is None else math.inf
        if tail is not None:
            mean, variance, most = mean + tail[0], variance + tail[0] - tail[1], math.inf
        angles, weights = _roots_of_unity(mean.detach() - k, variance.detach(), most)
        self._z = torch.exp(1j * angles)[:, None]
        factors = q[..., None, :] + p[..., None, :] * self._z  # [..., roots, n]
        self._inverse = factors.reciprocal()
        self._inside = p[..., None, :] * self._z * self._inverse
        product = (
            factors.prod(-1) if counts is None else self._sum((p[..., None, :] * (self._z - 1)).log1p()).exp()
        )
        self._terms = (product * torch.polar(weights, -k * angles))[..., None]
        if tail is not None:
            first, second = (part[..., None, None] for part in tail)
            self._terms = self._terms * (first * (self._z - 1) - second * (self._z - 1) ** 2 / 2).exp()

    def total(self) -> Tensor:
        """P(N = k), [...]."""
        return self._terms.real.sum((-2, -1))

    def singles(self) -> Tensor:
        """P(N = k, i in), [..., n]."""
        return (self._terms * self._inside).real.sum(-2)

    def pairs(self, units: Tensor) -> Tensor:
        """P(N = k, i and j in) for i ≠ j among units [..., m], [..., m, m]."""
        inside = pick(self._inside, units[..., None, :])
        return ((self._terms * inside).mT @ inside).real

    def _sum(self, values: Tensor) -> Tensor:
        return (values if self._counts is None else values * self._counts).sum(-1)


class ExactlyKBesideOne(ExactlyK):
    """One unit m is set aside with weight f_m, and k of the others are in. Each result is a sum over m."""

    def __init__(self, p: Tensor, q: Tensor, f: Tensor, k: int, counts: Tensor | None = None) -> None:
        super().__init__(p, q, k, counts=counts)
        self._aside = f[..., None, :] * self._inverse
        any_aside = self._sum(self._aside)[..., None]
        self._terms_per_aside = self._terms
        self._terms = self._terms * any_aside
        self._other_aside = self._terms - self._terms_per_aside * self._aside

    def singles(self) -> Tensor:
        return (self._other_aside * self._inside).real.sum(-2)

    def slopes(self) -> Tensor:
        """The derivative of `singles` for unit i as p_i grows at the rate f_i, [..., n]."""
        return (self._other_aside * self._aside * self._z).real.sum(-2)

    def pairs(self, units: Tensor) -> Tensor:
        # A unit that is in cannot also be the one aside.
        inside, aside = (pick(each, units[..., None, :]) for each in (self._inside, self._aside))
        clashes = ((self._terms_per_aside * aside * inside).mT @ inside).real
        return super().pairs(units) - clashes - clashes.mT


def _roots_of_unity(surplus: Tensor, variance: Tensor, most: float) -> tuple[Tensor, Tensor]:
    """The angles and weights [roots] at which G matters, given E[N] - k, Var[N] and the largest N.

    Each root stands for its conjugate too.
    """
    # The mean over M roots also picks up N = k ± M, which must be out of reach. Up to 3 units are left out.
    reach = float((surplus.abs() + bernstein_reach(variance)).max()) + 3
    order = math.ceil(min(reach, most + 1)) | 1  # odd: at z = -1 a factor could be 0
    angles = torch.arange(order // 2 + 1).to(variance) * (2 * math.pi / order)
    angles = angles[(variance.min() - 1) * (1 - angles.cos()) < NEGLIGIBLE]  # |G| ≤ exp(-var·(1 - cos θ))
    return angles, (1 + angles.sign()) / order
