"""An estimate with its uncertainty."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor

from sbs_decode.errors import InputError


class Range(NamedTuple):
    low: Tensor
    high: Tensor


@dataclass(frozen=True)
class Estimate:
    """An expectation for each of B samples. Tensors are float64, and `[B, ...]` for vector values."""

    value: Tensor
    stderr: Tensor | None
    """Infinite where a single draw cannot show the spread. None for strategies with their own weights."""
    covered_mass: Tensor
    """`[B]`: the total probability of the sequences drawn."""
    bounds: Range
    """What the expectation is certain to lie within. Infinite unless the function's range was given."""
    unseen: Range
    """How far one more rare draw, at the low or the high end of the range, would move the estimate."""
    level: float = 0.95

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise InputError(f"level must lie between 0 and 1, such as 0.95, got {self.level!r}")

    @property
    def interval(self) -> Range | None:
        """The confidence interval, or None without a standard error.

        Value ± z·stderr fails when the sample has missed rare sequences with very different values. Each
        end is therefore computed as if one more rare draw had fallen at that end of the range. For
        values that are all equal, this is the rule of three.
        """
        if self.stderr is None:
            return None
        z = NormalDist().inv_cdf((1 + self.level) / 2)
        below, above = (shift + z * self.stderr.hypot(shift) for shift in self.unseen)
        return Range((self.value - below).clamp(*self.bounds), (self.value + above).clamp(*self.bounds))

    def mean(self) -> Self:
        """The mean over the B samples, whose noise must be independent. The inputs count as fixed."""
        count = len(self.value)
        return replace(
            self,
            value=self.value.mean(0),
            stderr=None if self.stderr is None else self.stderr.square().sum(0).sqrt() / count,
            covered_mass=self.covered_mass.mean(0),
            bounds=Range(*(end.mean(0) for end in self.bounds)),
            unseen=Range(*(shift.amax(0) / count for shift in self.unseen)),
        )

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Join the estimates of several batches."""
        errors = [part.stderr for part in parts if part.stderr is not None]
        return replace(
            parts[0],
            value=torch.cat([part.value for part in parts]),
            stderr=torch.cat(errors) if len(errors) == len(parts) else None,
            covered_mass=torch.cat([part.covered_mass for part in parts]),
            bounds=Range(*map(torch.cat, zip(*(part.bounds for part in parts), strict=True))),
            unseen=Range(*map(torch.cat, zip(*(part.unseen for part in parts), strict=True))),
        )


def certain_bounds(covered_sum: Tensor, log_unsampled_mass: Tensor, limits: tuple[float, float]) -> Range:
    """Σ p·f + m·[low, high], given Σ p·f `[B, D]`."""
    log_mass = log_unsampled_mass[:, None]
    mass = log_mass.exp().clamp(min=math.ulp(0.0))  # an infinite limit stays infinite however small m is
    return Range(*(covered_sum + (mass * limit).masked_fill(log_mass == -math.inf, 0) for limit in limits))


def unseen_shifts(
    values: Tensor, valid: Tensor, centre: Tensor, weight: Tensor, limits: tuple[float, float]
) -> Range:
    """The effect of moving `weight` `[B]` from `centre` `[B, D]` to each end of the range.

    An end with no limit is guessed from `values` `[B, k, D]`. Their extreme is too near when the tail is
    heavy, as that of entropy is, so it is moved out by the width of the range known so far.
    """
    low, high = limits
    lowest = values.masked_fill(~valid[..., None], math.inf).amin(1) if math.isinf(low) else low
    highest = values.masked_fill(~valid[..., None], -math.inf).amax(1) if math.isinf(high) else high
    width = highest - lowest
    gaps = (centre - lowest + width * math.isinf(low), highest - centre + width * math.isinf(high))
    return Range(*(weight[:, None] * gap.clamp(min=0) for gap in gaps))
