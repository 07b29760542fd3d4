"""Averages over the threshold κ, from which every weight of a Gumbel sample follows.

Given κ, a sequence is drawn with probability q = 1 - exp(-p / e^κ), and p / q is an unbiased weight
(Kool, van Hoof and Welling, 2019). Its mean over the law of κ given the set that was drawn is the
unordered-set weight p_i · I(S∖i) / I(S) (Murthy, 1957; Kool, van Hoof and Welling, 2020).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_NODES = 96
_SCOUT_NODES = 24
_NEGLIGIBLE_LOG_DENSITY = -50.0
_CHUNK_ELEMENTS = 2**18
# Outside this range of φ - κ, q equals p / e^κ or 1 to the last bit, and `exp` is slow where it underflows.
_GAP_RANGE = (-40.0, 5.0)


@dataclass(frozen=True)
class Thresholds:
    """For each of B samples, a law under which κ is `anchor + offsets` `[B, n]` with `probs` `[B, n]`."""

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
        """The law of κ given which sequences were drawn, as a trapezoid rule in u = log m - κ.

        The density is log-concave, with its mode in [0, log(k + 1)] and a width anywhere from 1 to 1/√k.
        Two coarse grids close in on it, so that a fixed number of nodes serves every k and temperature.
        """
        gaps = _gaps(log_probs, log_unsampled_mass).nan_to_num(neginf=math.inf)  # fillers count as q = 1
        ends = log_probs.new_tensor([-30.0, math.log(2 * log_probs.shape[1] + 50)]).expand(len(log_probs), 2)
        for _ in range(2):
            nodes = _grid(ends, _SCOUT_NODES)
            log_density = _log_density(gaps, nodes)
            matters = (log_density - log_density.amax(1, keepdim=True) > _NEGLIGIBLE_LOG_DENSITY).int()
            outside = torch.stack([matters.argmax(1) - 1, _SCOUT_NODES - matters.flip(1).argmax(1)], 1)
            ends = nodes.gather(1, outside.clamp(0, _SCOUT_NODES - 1))
        nodes = _grid(ends, _NODES)
        return cls(log_probs, log_unsampled_mass, -nodes, _log_density(gaps, nodes).softmax(1))

    def average(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """The mean `[B, x]` over κ of a function from surpluses `[B, n, k]` to `[B, n, x]`.

        A sequence's surplus is p / q - p, the part of its weight that stands for sequences not drawn.
        It is given in units of exp(anchor), so that it neither underflows nor overflows.
        """
        gaps = _gaps(self.log_probs, self.anchor)[:, None]
        valid = (self.log_probs > -math.inf)[:, None]
        total = self.probs.new_zeros(())
        for offsets, probs in zip(_chunks(self.offsets, gaps), _chunks(self.probs, gaps), strict=True):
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


def _grid(ends: Tensor, count: int) -> Tensor:
    return ends[:, :1].lerp(ends[:, 1:], torch.linspace(0, 1, count, dtype=ends.dtype, device=ends.device))


def _chunks(nodes: Tensor, gaps: Tensor) -> tuple[Tensor, ...]:
    """A few nodes at a time, so that memory stays near the size of the sample."""
    return nodes.split(max(1, _CHUNK_ELEMENTS // gaps.numel()), 1)


def _log_density(gaps: Tensor, nodes: Tensor) -> Tensor:
    """u - e^u + Σ log q at `nodes` `[B, n]`, up to a constant."""
    # Raising a hopeless gap changes only the constant, and keeps the sum small enough to be precise.
    gaps = gaps.clamp(min=2 * _GAP_RANGE[0])[:, None]
    sums = []
    for chunk in _chunks(nodes, gaps):
        log_rates = gaps + chunk[..., None]
        log_q = log_rates.clamp(*_GAP_RANGE).exp_().neg_().expm1_().neg_().log_()
        sums.append(log_q.add_(log_rates.sub_(_GAP_RANGE[0]).clamp_(max=0)).sum(-1))
    return nodes - nodes.exp() + torch.cat(sums, 1)
