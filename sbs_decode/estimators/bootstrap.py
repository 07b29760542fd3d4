"""The interval for a mean over inputs, when other inputs like them could have been chosen."""

import numpy as np
import torch
from torch import Tensor

from sbs_decode.estimators.arguments import UNBOUNDED, Bounds
from sbs_decode.estimators.intervals import Range, binomial_limit, z_score

_PICKS, _PICKS_AT_ONCE = 2 * 10**8, 2**20
_FEWEST_RESAMPLES, _MOST_RESAMPLES = 1_000, 10_000
_TIE = 1e-6


def bootstrap_interval(values: Tensor, level: float, seed: int = 0, limits: Bounds = UNBOUNDED) -> Range:
    """The bootstrap-t interval for the mean of `values` `[B, ...]`, which lies within `limits`.

    Plain percentiles cover too seldom with few inputs, or when a few of them make most of the mean.
    """
    z, columns = z_score(level), values.cpu().reshape(len(values), -1)
    mean, count = columns.mean(0), len(columns)
    margins = _margins(columns, level, seed) if count > 1 else torch.full((2, len(mean)), torch.inf)
    low, high = limits
    room = torch.stack([mean - low, high - mean]).clamp(min=0)
    if high - low < torch.inf:
        # Values at the two limits vary the most, so the binomial margin is never too small.
        margins = margins.minimum(room - (high - low) * binomial_limit(room / (high - low), count, z))
        # If most inputs tie, as at an accuracy near 0, no resample shows the exceptions that all B missed.
        is_tied = ((columns - columns.median(0).values).abs() < _TIE).sum(0) > count / 2
        margins = margins.maximum(is_tied * room * (1 - binomial_limit(torch.ones_like(room), count, z)))
    below, above = margins.minimum(room).to(values).reshape(2, *values.shape[1:])
    return Range(values.mean(0) - below, values.mean(0) + above)


def _margins(values: Tensor, level: float, seed: int) -> Tensor:
    """`[2, D]`: how far the interval reaches below and above the mean of `values` `[B, D]`."""
    generator, count, mean = np.random.default_rng(seed), len(values), values.mean(0)
    resamples = min(max(_PICKS // count, _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    pivots = values.new_empty(resamples, values.shape[1])
    for chunk in pivots.split(max(1, _PICKS_AT_ONCE // values.numel())):
        spreads, means = torch.std_mean(values[generator.integers(count, size=(len(chunk), count))], 1)
        chunk.copy_(((means - mean) / spreads).nan_to_num(0, torch.inf, -torch.inf))
    tail = int(resamples * (1 - level) / 2)
    least, most = pivots.sort(0).values[[tail, -1 - tail]]
    return (torch.stack([most, -least]) * values.std(0)).nan_to_num(0, torch.inf, -torch.inf)
