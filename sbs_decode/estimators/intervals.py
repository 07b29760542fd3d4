"""An estimate with its uncertainty.

The drawn sequences fix part of an expectation, and the function's range bounds the rest. So the truth lies
some distance above a certain lower bound, and some distance below a certain upper one. Each distance is the
mean of a quantity that is never negative. However heavy its tail, such a mean has a lower confidence limit,
and the interval moves in from each bound by that limit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TYPE_CHECKING, Any, NamedTuple, Self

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
_INTERNAL = ("distances", "input_keys", "is_conditional", "limits", "root_keys")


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
    exclusion_prob: Tensor
    """The chance that the rows behind the estimate had of not being drawn. It is 1 for rare sequences."""

    def lower_limit(self, z: float) -> Tensor:
        """A confidence limit for the mean over B independent samples, where B may be 1.

        The mean can be too high because the draws fell unevenly among outcomes like those seen, or because
        they missed outcomes at the bound. Both at once are less likely than either: if a share s of the
        log-likelihood goes to the second, the margin is seen·√(1 - s) + missed·s. The worst s decides.
        """
        pooled = self._pooled(z)
        # No draw moves a sample by more than the standard error that it causes.
        steps = self.variance.sqrt().minimum(self.value / self.draws)
        step = (self.variance * steps).sum(0) / self.variance.sum(0)
        small_draws = (self.value.sum(0) / step).maximum(pooled.draws)
        seen = pooled._replace(draws=small_draws)._margin(z).nan_to_num(0)
        missed = pooled._replace(variance=torch.zeros_like(seen))._margin(z)
        margin = seen.where(seen > 2 * missed, missed + seen.square() / (4 * missed))
        return (pooled.value - margin.minimum(pooled._margin(z))).nan_to_num(0).clamp(min=0)

    def typical(self) -> Distances:
        """One sample like the average of the B, for a mean that is no surer than its parts."""
        value, variance = self.value.mean(0, keepdim=True), self.variance.mean(0, keepdim=True)
        rates = (value / (self.value / each).mean(0) for each in (self.draws, self.exclusion_prob))
        return Distances(value, variance, *rates)

    def _margin(self, z: float) -> Tensor:
        """From `value` down to a limit, which is z standard errors once there are many draws.

        Of all non-negative quantities with a given mean and variance, one that is either 0 or a constant is
        the most skewed towards 0. This is the binomial limit for that case. It is taken on the rows'
        whole weight, their own probability included, since there may be no others like them.
        """
        total, draws = self.value / self.exclusion_prob, self.draws / self.exclusion_prob
        height = total + draws * self.variance / total
        return (total - height * binomial_limit(total / height, draws, z)).clamp(min=0)

    def _pooled(self, z: float) -> Distances:
        """The B samples as one.

        Together they can miss a set of sequences that would be drawn up to about z² times on average. At
        worst it lies in the samples where a draw counts for most, so those decide what a draw is worth.
        """
        per_draw, order = (self.value / self.draws).sort(0, descending=True)
        draws = self.draws.gather(0, order)
        missed = per_draw * (z**2 - (draws.cumsum(0) - draws)).clamp(min=0).minimum(draws)
        worth = (missed / missed.sum(0) * per_draw).sum(0)
        pooled_draws = (self.value.sum(0) / worth).nan_to_num(1)
        noise = self.variance + self.value.square() / self.draws
        excluded = ((noise * self.exclusion_prob).sum(0) / noise.sum(0)).nan_to_num(1)
        return Distances(self.value.mean(0), self.variance.mean(0) / len(draws), pooled_draws, excluded)


_PerSample = Tensor | Range | Distances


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
    """A mean keeps those of all its samples."""
    level: float = 0.95
    """The confidence level of `interval`."""
    input_keys: Tensor | None = None
    """`[B]`: equal for the repeats of an input, and 0 if it has none."""
    is_conditional: bool = False
    """Whether it rests on an estimated total, and so has a bias that does not shrink in a mean."""
    limits: tuple[float, float] = (-math.inf, math.inf)
    """The range of the function."""
    root_keys: Tensor | None = None
    """Those of the samples, which show whether two estimates share noise."""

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
            return None
        low, high = self.bounds
        value = self.value.detach().clamp(low, high).where(~self.value.isnan(), low)
        parts = Distances(*(field[None].flatten(0, -value.ndim - 2) for field in self.distances))
        limits = (parts.typical() if self.is_conditional else parts).lower_limit(z_score(self.level))
        # Under a target the two distances can add up to more than the room that there is.
        scale = ((high - low) / parts.value.mean(0).sum(-1)).nan_to_num(1).clamp(max=1)
        above_low, below_high = (limits * scale[..., None]).unbind(-1)
        ends = value.minimum(low + above_low), value.maximum(high - below_high)
        has_width = ends[0] < ends[1]  # rounding can close it when next to nothing is unseen
        return Range(ends[0].where(has_width, low), ends[1].where(has_width, high))

    def mean(self) -> Self:
        """The mean over the B samples, whose noise must be independent. The inputs count as fixed."""
        count, distances = len(self.value), self.distances
        if self.value.isnan().any():
            index = int(self._inputs()[self.value.isnan().nonzero()[0, 0]])
            raise InputError(
                f"input {index} has no estimate to average, since none of its draws passed: "
                "raise `max_draws`, or leave it out with `samples.select(samples.valid.any(1))`"
            )
        stderr = None if self.stderr is None else self.stderr.square().sum(0).sqrt() / count
        if stderr is None and distances is not None and count > 1:
            # Only the spread between an input's systematic samples shows their noise. Without repeats, the
            # spread between inputs is an upper bound.
            inputs = self._inputs()
            inputs *= inputs.bincount().min() > 1
            deviations = self.value.detach() - _means(self.value.detach(), inputs)[inputs]
            squares = deviations.square() * count / (count - len(inputs.unique()))
            stderr = squares.sum(0).sqrt() / count
            distances = distances._replace(variance=squares[..., None].expand_as(distances.value))
        return replace(
            self,
            value=self.value.mean(0),
            stderr=stderr,
            covered_mass=self.covered_mass.mean(0),
            truncated_mass=self.truncated_mass.mean(0),
            bounds=Range(*(end.mean(0) for end in self.bounds)),
            distances=distances,
            input_keys=None,
        )

    def bootstrap(self, seed: int = 0) -> Range:
        """An interval for the mean on new inputs like these. It includes the noise of sampling."""
        from sbs_decode.estimators.bootstrap import bootstrap_interval  # which builds on this module

        if self.covered_mass.ndim == 0:
            raise InputError("the bootstrap resamples the inputs: call it on the estimate, not on its mean")
        self.mean()  # refuses an input with no estimate
        by_input = _means(self.value.detach(), self._inputs())  # repeats are not new inputs
        return bootstrap_interval(by_input, self.level, seed, self.limits)

    def __sub__(self, other: Estimate) -> Difference:
        """Compare two systems on the same inputs."""
        from sbs_decode.estimators.comparison import Difference  # which builds on this module

        return Difference.of(self, other) if isinstance(other, Estimate) else NotImplemented

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Join the estimates of several batches."""
        names = (name for name, field in vars(parts[0]).items() if isinstance(field, _PerSample))
        joined = {name: _joined(*(getattr(part, name) for part in parts)) for name in names}
        limits = min(part.limits[0] for part in parts), max(part.limits[1] for part in parts)
        is_conditional = any(part.is_conditional for part in parts)
        return replace(parts[0], **joined, limits=limits, is_conditional=is_conditional)

    def _inputs(self) -> Tensor:
        """`[B]`: the number of each sample's input."""
        numbers: dict[object, int] = {}
        keys = [0] * len(self.value) if self.input_keys is None else self.input_keys.tolist()
        inputs = [numbers.setdefault(key or object(), len(numbers)) for key in keys]
        return torch.tensor(inputs, device=self.value.device)


def _joined(*fields: Any) -> Any:
    if any(field is None for field in fields):
        return None
    return torch.cat(fields) if isinstance(fields[0], Tensor) else type(fields[0])(*map(_joined, *fields))


def _means(values: Tensor, groups: Tensor) -> Tensor:
    totals = values.new_zeros(len(sizes := groups.bincount()), *values.shape[1:]).index_add(0, groups, values)
    return totals / sizes.view(-1, *[1] * (values.ndim - 1))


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


def binomial_limit(share: Tensor, trials: Tensor | int, z: float) -> Tensor:
    """The lower limit of a share: Beta(a, b) at Φ(-z), taking cube roots of Gamma variables as normal."""
    a, b = trials * share + _PRIOR_HITS, trials * (1 - share) + 1 - _PRIOR_HITS
    variance_a, variance_b = 1 / (9 * a), 1 / (9 * b)
    mean_a, mean_b = 1 - variance_a, 1 - variance_b
    room = (mean_a.square() - z**2 * variance_a).clamp(min=0)
    root = room / (mean_a * mean_b + z * (variance_a * mean_b.square() + variance_b * room).sqrt())
    return a * root**3 / (a * root**3 + b)
