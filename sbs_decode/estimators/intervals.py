"""An estimate with its uncertainty.

The drawn sequences fix part of an expectation, and the function's range bounds the rest. So the truth lies
some distance above a certain lower bound, and some distance below a certain upper one. Each distance is the
mean of a quantity that is never negative. However heavy its tail, such a mean has a lower confidence limit,
and the interval moves in from each bound by that limit.

Where more is known of the function than its range, an allowance for what the rows missed takes their place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import InputError

if TYPE_CHECKING:
    from sbs_decode.estimators.comparison import Difference

_TINY = 1e-300
# 0 gives Clopper and Pearson's interval, which is wider than it need be. 1/3 gives about the mid-p interval,
# whose 95% covers only 88% of fair coins at k = 4. With this value the worst binomial case has 93%.
_PRIOR_HITS = 0.2
_INTERNAL = ("distances", "ends", "allowance")


class Range(NamedTuple):
    low: Tensor
    high: Tensor


class Distances(NamedTuple):
    """From the low and the high certain bound to the truth. Each field is `[B, ..., 2]`."""

    value: Tensor
    """An unbiased estimate, and 0 at an infinite bound."""
    variance: Tensor
    draws: Tensor
    """How many independent draws from the unsampled mass the sample is worth."""
    missable: Tensor
    """The chance that the rows behind the estimate had of not being drawn. It is 1 for rare sequences."""

    def lower_limit(self, z: float) -> Tensor:
        """A confidence limit that lies z standard errors below `value` once there are many draws.

        Of all non-negative quantities with a given mean and variance, one that is either 0 or a constant is
        the most skewed towards 0. This is the binomial limit for that case. It is taken on the rows'
        whole weight, their own probability included, since there may be no others like them.
        """
        total, draws = self.value / self.missable, self.draws / self.missable
        height = total + draws * self.variance / total
        hits = draws * total / height
        shortfall = total - height * _beta_quantile(hits + _PRIOR_HITS, draws - hits + 1 - _PRIOR_HITS, z)
        return (self.value - shortfall.clamp(min=0)).nan_to_num(0).clamp(min=0)

    def mean(self, z: float) -> Distances:
        """The mean over B independent samples.

        Together they can miss a set of sequences that would be drawn up to about z² times on average. At
        worst it lies in the samples where a draw counts for most, so those decide what a draw is worth.
        """
        per_draw, order = (self.value / self.draws).sort(0, descending=True)
        draws = self.draws.gather(0, order)
        missed = per_draw * (z**2 - (draws.cumsum(0) - draws)).clamp(min=0).minimum(draws)
        worth = (missed / missed.sum(0) * per_draw).sum(0)
        pooled_draws = (self.value.sum(0) / worth).nan_to_num(1)
        noise = self.variance + self.value.square() / self.draws
        missable = ((noise * self.missable).sum(0) / noise.sum(0)).nan_to_num(1)
        return Distances(self.value.mean(0), self.variance.mean(0) / len(draws), pooled_draws, missable)


@dataclass(frozen=True)
class Estimate:
    """An expectation for each of B samples. Tensors are float64, and `[B, ...]` for vector values."""

    value: Tensor
    """`[B]`: the estimate for each input."""
    stderr: Tensor | None
    """The standard error. It is infinite where a single draw cannot show the spread, and None for strategies
    with their own weights, except in the `mean` of several systematic samples."""
    covered_mass: Tensor
    """`[B]`: the total probability of the sequences drawn."""
    truncated_mass: Tensor
    """`[B]`: the estimated probability that the length limit cuts a sequence off."""
    bounds: Range
    """`(low, high)` that hold with certainty. They are infinite unless the function's range is known."""
    distances: Distances | None
    level: float = 0.95
    """The confidence level of `interval`."""
    ends: Range | None = None
    """The interval of a ratio, in place of `distances`. Like its bias, it does not shrink in a mean."""
    allowance: Range | None = None
    """For a skew that the rows may not show, in place of `distances`. It adds to `stderr` on each side."""

    def __post_init__(self) -> None:
        z_score(self.level)

    def __repr__(self) -> str:
        shown = {name: value for name, value in vars(self).items() if name not in _INTERNAL}
        shown = {"value": self.value, "interval": self.interval} | shown
        facts = ", ".join(f"{name}={_short(value)}" for name, value in shown.items())
        return f"{type(self).__name__}({facts})"

    @property
    def interval(self) -> Range | None:
        """The confidence interval `(low, high)`, or None without a `stderr`.

        It is infinite where `bounds` are.
        """
        if self.distances is None:
            return self.ends
        low, high = self.bounds
        value = self.value.detach().clamp(low, high)
        if self.allowance is not None and self.stderr is not None:
            below, above = (self._z * self.stderr.hypot(each) for each in self.allowance)
            ends = low.maximum(value - below), high.minimum(value + above)
        else:
            # Under a target the two distances can add up to more than the room that there is.
            scale = ((high - low) / self.distances.value.sum(-1)).nan_to_num(1).clamp(max=1)
            above_low, below_high = (self.distances.lower_limit(self._z) * scale[..., None]).unbind(-1)
            ends = value.minimum(low + above_low), value.maximum(high - below_high)
        has_width = ends[0] < ends[1]  # rounding can close it when next to nothing is unseen
        return Range(ends[0].where(has_width, low), ends[1].where(has_width, high))

    def mean(self) -> Self:
        """The mean over the B samples, whose noise must be independent. The inputs count as fixed."""
        stderr = None if self.stderr is None else self.stderr.square().sum(0).sqrt() / len(self.value)
        distances = None if self.distances is None else self.distances.mean(self._z)
        if stderr is None and distances is not None and len(self.value) > 1:
            # Only the spread between systematic samples shows their noise. Different inputs add to it.
            stderr = self.value.detach().std(0) / math.sqrt(len(self.value))
            distances = distances._replace(variance=stderr.square()[..., None].expand_as(distances.value))
        return replace(
            self,
            value=self.value.mean(0),
            stderr=stderr,
            covered_mass=self.covered_mass.mean(0),
            truncated_mass=self.truncated_mass.mean(0),
            bounds=Range(*(end.mean(0) for end in self.bounds)),
            distances=distances,
            ends=None if self.ends is None else Range(*(end.mean(0) for end in self.ends)),
            allowance=None if self.allowance is None else Range(*map(_allowance_of_mean, self.allowance)),
        )

    def __sub__(self, other: Estimate) -> Difference:
        """Compare two systems on the same inputs."""
        from sbs_decode.estimators.comparison import Difference  # which builds on this module

        return Difference(self, other) if isinstance(other, Estimate) else NotImplemented

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Join the estimates of several batches."""
        errors = [part.stderr for part in parts if part.stderr is not None]
        distances = [part.distances for part in parts if part.distances is not None]
        ends = [part.ends for part in parts if part.ends is not None]
        allowances = [part.allowance for part in parts if part.allowance is not None]
        has_errors, has_distances = len(errors) == len(parts), len(distances) == len(parts)
        return replace(
            parts[0],
            value=torch.cat([part.value for part in parts]),
            stderr=torch.cat(errors) if has_errors else None,
            covered_mass=torch.cat([part.covered_mass for part in parts]),
            truncated_mass=torch.cat([part.truncated_mass for part in parts]),
            bounds=_joined([part.bounds for part in parts]),
            distances=Distances(*map(torch.cat, zip(*distances, strict=True))) if has_distances else None,
            ends=_joined(ends) if len(ends) == len(parts) else None,
            allowance=_joined(allowances) if len(allowances) == len(parts) else None,
        )

    @property
    def _z(self) -> float:
        return z_score(self.level)


def _joined(ranges: Sequence[Range]) -> Range:
    return Range(*map(torch.cat, zip(*ranges, strict=True)))


def _allowance_of_mean(allowances: Tensor) -> Tensor:
    """Over B like inputs, its square shrinks by √B more than the variance does, as skewness does."""
    return torch.linalg.vector_norm(allowances, 4, 0) / len(allowances)


def _short(value: object) -> str:
    if isinstance(value, Range):
        return f"({_short(value.low)}, {_short(value.high)})"
    if isinstance(value, Tensor):
        digits = "{:.4g}".format
        return np.array2string(
            value.numpy(force=True), separator=", ", formatter={"all": digits}, threshold=8
        )
    return repr(value)


def z_score(level: float) -> float:
    if not 0 < level < 1:
        raise InputError(f"level must lie between 0 and 1, such as 0.95, got {level!r}")
    return NormalDist().inv_cdf((1 + level) / 2)


def certain_bounds(covered_sum: Tensor, unsampled_mass: Tensor, is_whole: Tensor, limits: Range) -> Range:
    """Σ p·f + m·[low, high], given Σ p·f `[B, D]`, m `[B]` and whether `[B]` nothing at all is unsampled."""
    mass = unsampled_mass.clamp(min=_TINY)[:, None]  # an infinite limit stays infinite however small m is
    low, high = (covered_sum + mass * limit for limit in limits)
    # Rounding must neither close the gap nor push it out of the range.
    low, high = low.minimum(limits.high), high.maximum(limits.low)
    low, high = low.nextafter(low - math.inf).maximum(limits.low), high.nextafter(high + math.inf)
    return Range(*(covered_sum.where(is_whole[:, None], end) for end in (low, high.minimum(limits.high))))


def _beta_quantile(a: Tensor, b: Tensor, z: float) -> Tensor:
    """The quantile of Beta(a, b) at Φ(-z), taking the cube roots of Gamma variables as normal."""
    variance_a, variance_b = 1 / (9 * a), 1 / (9 * b)
    mean_a, mean_b = 1 - variance_a, 1 - variance_b
    room = (mean_a.square() - z**2 * variance_a).clamp(min=0)
    root = room / (mean_a * mean_b + z * (variance_a * mean_b.square() + variance_b * room).sqrt())
    return a * root**3 / (a * root**3 + b)
