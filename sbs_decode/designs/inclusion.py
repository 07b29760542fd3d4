"""From free weights or logits to probabilities that sum to k."""

import math
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError

from .checks import as_floats, checked_size, widen
from .numerics import TINY, k_hot, relative_to_rank, safe_log


def inclusion_probabilities(weights: Any, k: int) -> Tensor:
    """min(1, c·w) in float64 for weights [..., n], with c set so that the sum is k."""
    weights = widen(as_floats(weights, "weights"))
    if (weights < 0).any():
        raise InputError(f"weights must not be negative, got {weights.min().item()}")
    return log_inclusion_probabilities(safe_log(weights), k).exp()


def log_inclusion_probabilities(log_weights: Any, k: int) -> Tensor:
    """The log of `inclusion_probabilities`, for log-weights [..., n] of any magnitude."""
    log_weights = widen(as_floats(log_weights, "log_weights"))
    k = checked_size(log_weights, k)
    if k == 0:
        return torch.full_like(log_weights, -torch.inf)
    relative = relative_to_rank(log_weights, k)
    # With the k - j largest units capped, c = j / (the weight of the rest). The right j gives the largest c.
    log_rest = relative.sort().values.logcumsumexp(-1)[..., -k:]
    seats = torch.arange(1, k + 1).to(log_rest)
    log_c = (seats.log() - log_rest).amax(-1, keepdim=True)
    return (relative + log_c).clamp(max=0).masked_fill(log_weights.isneginf(), -torch.inf)


def sigmoid_topk(logits: Any, k: int) -> Tensor:
    """σ(x + c) for logits [..., n], with c set so that the sum is k.

    It is twice differentiable, and keeps the dtype of the logits.
    """
    logits = as_floats(logits, "logits")
    x = widen(logits)
    k = checked_size(x, k)
    n = x.shape[-1]
    leaders = x.detach().topk(min(k + 1, n))
    leading = k_hot(leaders.indices[..., :k], n)
    sign = torch.where(leading, -1.0, 1.0).to(x)

    # c lies within log n of the point that centres the gap below the k-th largest logit.
    middle = leaders.values[..., -2:].mean(-1, keepdim=True)
    x = (x - middle).where(middle.isfinite() & (0 < k < n), -sign * torch.inf)

    def excess(c: Tensor) -> Tensor:
        """Σσ(x + c) - k, summed so that terms near 1 keep their precision."""
        return (sign * (sign * (x + c)).sigmoid()).sum(-1, keepdim=True)

    c = torch.zeros_like(middle)
    with torch.no_grad():
        for halvings in range(1, 21):
            c = c - excess(c).sign() * math.log(n) / 2**halvings
    for _ in range(2):  # Newton steps finish the root and give c its first and second derivatives
        slope = ((x + c).sigmoid() * (-x - c).sigmoid()).sum(-1, keepdim=True)
        c = c - excess(c) / slope.clamp(min=TINY)
    return (x + c).sigmoid().to(logits)
