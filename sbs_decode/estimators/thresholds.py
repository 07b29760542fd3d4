"""Averages over the threshold κ, from which every weight of a Gumbel sample follows.

Given κ, a sequence is drawn with probability q = 1 - exp(-p / e^κ), and p / q is an unbiased weight
(Kool, van Hoof and Welling, 2019). Its mean over the distribution of κ given the set that was drawn is the
unordered-set weight p_i · I(S∖i) / I(S) (Murthy, 1957; Kool, van Hoof and Welling, 2020).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from sbs_decode.designs.quadrature import chunks, discretize

_NODES = 96
# Outside this range of φ - κ, q equals p / e^κ or 1 to the last bit, and `exp` is slow where it underflows.
_GAP_RANGE = (-40.0, 5.0)


@dataclass(frozen=True)
class Thresholds:
    """For each of B samples, κ is `anchor + offsets` `[B, n]` with `probs` `[B, n]`."""

    log_probs: Tensor
    """`[B, k]`: φ of the sequences drawn."""
    anchor: Tensor
    """`[B]`, and -inf when the sample holds the whole support."""
    offsets: Tensor
    probs: Tensor

    @classmethod
    def observed(cls, log_probs: Tensor, threshold: Tensor) -> Thresholds:
        """The κ of the search itself."""
        zeros = torch.zeros_like(threshold)[:, None]
        return cls(log_probs, threshold, zeros, zeros + 1)

    @classmethod
    def given_set(cls, log_probs: Tensor, log_unsampled_mass: Tensor) -> Thresholds:
        """The distribution of κ given which sequences were drawn, as a trapezoid rule in u = log m - κ.

        The density is log-concave, with its mode in [0, log(k + 1)] and a width anywhere from 1 to 1/√k.
        Two coarse grids close in on it, so that a fixed number of nodes serves every k and temperature.
        """
        gaps = _gaps(log_probs, log_unsampled_mass).nan_to_num(neginf=math.inf)  # fillers count as q = 1
        # Raising a hopeless gap changes only the constant, and keeps the sum small enough to be precise.
        log_density = partial(_log_density, gaps.clamp(min=2 * _GAP_RANGE[0]))
        low, high = (torch.full_like(gaps[:, :1], end) for end in (-30, math.log(2 * gaps.shape[1] + 50)))
        nodes, probs = discretize(log_density, low, high, gaps.numel(), _NODES)
        return cls(log_probs, log_unsampled_mass, -nodes[..., 0].T, probs[..., 0].T)

    def select(self, samples: Tensor, k: int) -> Thresholds:
        """Some of the samples, without the fillers after their k rows."""
        log_probs, *others = (field[samples] for field in vars(self).values())
        return Thresholds(log_probs[:, :k], *others)

    def cpu(self) -> Thresholds:
        return Thresholds(*(field.cpu() for field in vars(self).values()))

    def average(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean `[B, x]` over κ of a function from surpluses `[B, n, k]` to `[B, n, x]`.

        A sequence's surplus is p / q - p, the part of its weight that stands for sequences not drawn.
        It is given in units of exp(anchor), so that it neither underflows nor overflows.
        """
        gaps = _gaps(self.log_probs, self.anchor)[:, None]
        valid = (self.log_probs > -math.inf)[:, None]
        total = self.probs.new_zeros(())
        for offsets, probs in chunks(torch.stack([self.offsets, self.probs]), gaps.numel(), dim=2):
            rates = (gaps - offsets[..., None]).clamp_(*_GAP_RANGE).exp_()
            surpluses = rates.div_(rates.expm1()).mul_(offsets.exp()[..., None]).mul_(valid)
            total = total + (probs[:, None] @ function(surpluses))[:, 0]
        return total

    def effective_draws(self) -> Tensor:
        """`[B]`, given the set: a share ε of the unsampled mass is drawn about ε times this often.

        It is the mean of m / e^κ, less 1. That is k when all sequences are rare, and near 0 when the rows
        were all but certain to be drawn.
        """
        return (self.probs * self.offsets.neg().expm1()).sum(1).clamp(min=1e-12)


def _gaps(log_probs: Tensor, anchor: Tensor) -> Tensor:
    return (log_probs - anchor[:, None]).masked_fill(log_probs == -math.inf, -math.inf)


def _log_density(gaps: Tensor, nodes: Tensor) -> Tensor:
    """u - e^u + Σ log q at `nodes` `[n, B, 1]`, up to a constant."""
    log_rates = gaps + nodes
    log_q = log_rates.clamp(*_GAP_RANGE).exp_().neg_().expm1_().neg_().log_()
    log_q += log_rates.sub_(_GAP_RANGE[0]).clamp_(max=0)
    return nodes - nodes.exp() + log_q.sum(-1, keepdim=True)
