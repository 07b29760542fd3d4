"""The interface that every design shares."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Generator, Tensor
from torch.distributions import Distribution, constraints
from torch.distributions.utils import lazy_property

from sbs_decode.errors import InputError, UnsupportedError

from .checks import as_floats, checked_probabilities
from .numerics import k_hot, pick


class KHot(constraints.Constraint):
    """Vectors of k ones and otherwise zeros."""

    is_discrete = True
    event_dim = 1

    def __init__(self, k: int) -> None:
        self.k = k

    def check(self, value: Tensor) -> Tensor:
        return ((value == 0) | (value == 1)).all(-1) & (value.count_nonzero(-1) == self.k)


class Design(Distribution):
    """A distribution over k-hot vectors [..., n], from parameters p [..., n] in [0, 1] that sum to k.

    Samples have the dtype of p. Probabilities are float64. A subclass fills in the private methods, and
    may assume there that 0 < k < n.
    """

    def __init__(self, p: Any) -> None:
        given = as_floats(p, "probabilities")
        self.p, self.k = checked_probabilities(given)
        self.n = given.shape[-1]
        self._dtype, self._device = given.dtype, given.device
        self._has_choice = 0 < self.k < self.n
        super().__init__(given.shape[:-1], given.shape[-1:], validate_args=False)

    @classmethod
    def from_marginals(cls, p: Any) -> Self:
        """The design of this kind that includes unit i with probability p[..., i]."""
        return cls(p)

    def sample(self, sample_shape: Sequence[int] = (), generator: Generator | None = None) -> Tensor:
        """k-hot vectors [*sample_shape, ..., n]."""
        return k_hot(self.sample_indices(sample_shape, generator), self.n, self._dtype)

    @torch.no_grad()
    def sample_indices(self, sample_shape: Sequence[int] = (), generator: Generator | None = None) -> Tensor:
        """The drawn units [*sample_shape, ..., k], in no promised order."""
        shape = (*sample_shape, *self.batch_shape, self.k)
        count = torch.Size(sample_shape).numel()
        if count == 0 or not self._has_choice:
            return torch.arange(self.k, device=self._device).expand(shape).clone()
        return self._draw(count, generator).movedim(-2, 0).reshape(shape).to(self._device)

    @lazy_property
    def marginals(self) -> Tensor:
        """The true inclusion probabilities π_i, [..., n]."""
        return self._marginals() if self._has_choice else self.p.round()

    @lazy_property
    def joint_marginals(self) -> Tensor:
        """The probabilities π_ij that two units are both drawn, [..., n, n], with π_i on the diagonal."""
        return self._joints_among(torch.arange(self.n, device=self.p.device))

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-probability [...] of k-hot vectors [..., n]."""
        chosen = self.as_mask(value)
        return self._log_prob(chosen) if self._has_choice else self.p.new_zeros(chosen.shape[:-1])

    def entropy(self) -> Tensor:
        """The entropy [...] of the drawn set, in nats."""
        return self._entropy() if self._has_choice else self.p.new_zeros(self.batch_shape)

    def as_mask(self, value: Tensor) -> Tensor:
        """Checked k-hot vectors as booleans, broadcast against the batch."""
        value = torch.as_tensor(value).to(self.p.device)
        if value.shape[-1:] != self.event_shape or not self.support.check(value).all():
            raise InputError(f"a sample must be a vector of n={self.n} zeros and ones, with k={self.k} ones")
        return value.bool().expand(torch.broadcast_shapes(value.shape, self.p.shape))

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {"p": constraints.unit_interval}

    @property
    def support(self) -> KHot:
        return KHot(self.k)

    @property
    def mean(self) -> Tensor:
        return self.marginals

    @property
    def variance(self) -> Tensor:
        return self.marginals * (1 - self.marginals)

    def _draw(self, count: int, generator: Generator | None) -> Tensor:
        """Indices [..., count, k]."""
        raise NotImplementedError

    def _marginals(self) -> Tensor:
        return self.p

    def _joints_among(self, units: Tensor) -> Tensor:
        """The part [..., m, m] of `joint_marginals` that belongs to ascending units [..., m]."""
        pi = pick(self.marginals, units)
        joints = pi[..., :, None] * pi[..., None, :]
        if self._has_choice:
            free = (pi > 0) & (pi < 1)
            pairs = self._joints(units.expand(pi.shape)).clamp(0, 1)
            upper = pairs.where(free[..., :, None] & free[..., None, :], joints).triu(1)
            joints = upper + upper.mT
        return joints.diagonal_scatter(pi, dim1=-2, dim2=-1)

    def _draws_every_pair(self) -> bool:
        """Whether any two possible units can be drawn together: not if one seat is left to chance."""
        return not (self.k - (self.marginals > 1 - 1e-12).sum(-1) == 1).any()

    def _joints(self, units: Tensor) -> Tensor:
        """π_ij [..., m, m] for ascending units. Only i < j with both marginals inside (0, 1) are read."""
        raise UnsupportedError(f"{type(self).__name__} has no tractable joint inclusion probabilities")

    def _log_prob(self, chosen: Tensor) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no tractable log_prob")

    def _entropy(self) -> Tensor:
        raise UnsupportedError(f"{type(self).__name__} has no tractable entropy")
