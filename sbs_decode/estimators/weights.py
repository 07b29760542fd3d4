"""Expectations from a sample without replacement, and the baselines to compare them with."""

from __future__ import annotations

import math
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate, Range, certain_bounds, unseen_shifts
from sbs_decode.estimators.thresholds import Thresholds

Method = Literal["unordered_set", "importance", "normalized"]
UNBOUNDED = (-math.inf, math.inf)


class Sample(Protocol):
    """What the estimators read of a `Samples`."""

    log_probs: Tensor
    valid: Tensor
    settings: dict[str, Any]
    threshold: Tensor | None
    log_unsampled_mass: Tensor | None
    log_weights: Tensor | None


class Weighting:
    """One method's weights for a sample, as they stand under the distribution `target` `[B, k]`."""

    def __init__(self, sample: Sample, method: Method | None = None, target: Any = None) -> None:
        self.sample, self.method, self.is_reweighted = sample, method, target is not None
        self.thresholds = _thresholds(sample, method)
        self.log_probs = sample.log_probs if target is None else _as_target(target, sample)
        self.log_ratios = (self.log_probs - sample.log_probs).masked_fill(~sample.valid, -math.inf)
        if self.thresholds is not None:
            self.surpluses = self.thresholds.average(lambda surpluses: surpluses)
            self.log_units = self.thresholds.anchor[:, None] + self.log_ratios
            log_weights = self.log_probs.logaddexp(self.log_units + self.surpluses.log())
        elif sample.log_weights is not None:
            log_weights = sample.log_weights + self.log_ratios
        else:
            raise InputError("this result has neither a Gumbel threshold nor weights of its own")
        self.log_total = log_weights.logsumexp(1, keepdim=True)
        if method == "normalized" and self.log_total.isneginf().any():
            empty = int(self.log_total.argmin())
            raise InputError(f"no row of input {empty} has any weight, so there is nothing to normalise")
        self.log_divisor = self.log_total if method == "normalized" else torch.zeros_like(self.log_total)
        self.log_weights = log_weights - self.log_divisor

    def estimate(self, values: Any, bounds: tuple[float, float] = UNBOUNDED, level: float = 0.95) -> Estimate:
        values = as_values(values, self.sample.valid, bounds)
        columns = values.reshape(*self.log_probs.shape, -1)
        value = _weighted_sum(self.log_weights.exp(), columns)

        def shaped(tensor: Tensor) -> Tensor:
            return tensor.reshape(len(values), *values.shape[2:])

        columns, log_mass = columns.detach(), self._log_unsampled_mass()
        certain = certain_bounds(_weighted_sum(self.log_probs.exp(), columns), log_mass, bounds)
        stderr, unseen = None, Range(torch.zeros_like(value), torch.zeros_like(value))
        if self.thresholds is not None:
            stderr = shaped(self._variance(self.thresholds, columns, value.detach()).sqrt())
            unseen = self._unseen(self.thresholds, columns, log_mass, bounds)
        covered_mass = self.log_probs.logsumexp(1).exp().clamp(max=1)
        certain, unseen = Range(*map(shaped, certain)), Range(*map(shaped, unseen))
        return Estimate(shaped(value), stderr, covered_mass, certain, unseen, level)

    def _variance(self, thresholds: Thresholds, values: Tensor, value: Tensor) -> Tensor:
        """E[Σ w²(1 - q) f²] - Var[Σ w f] over κ: Murthy's unbiased estimate, or the paper's for one κ."""
        sums_to_one = self.method == "normalized" or (self.method != "importance" and not self.is_reweighted)
        values = values - value[:, None] if sums_to_one else values
        probs, units = ((logs - self.log_divisor).exp()[:, None] for logs in (self.log_probs, self.log_units))
        squares = values.square()

        def given_threshold(surpluses: Tensor) -> Tensor:
            drift = ((surpluses - self.surpluses[:, None]) * units) @ values
            surpluses = surpluses * units
            return ((probs + surpluses) * surpluses) @ squares - drift.square()

        variance = thresholds.average(given_threshold).clamp(min=0)
        is_lone_draw = (self.sample.valid.sum(1) == 1) & (thresholds.anchor > -math.inf)
        return variance.masked_fill(is_lone_draw[:, None], math.inf)

    def _unseen(
        self, thresholds: Thresholds, values: Tensor, log_mass: Tensor, bounds: tuple[float, float]
    ) -> Range:
        weight = thresholds.log_rare_weight().minimum(log_mass).exp()
        if self.is_reweighted:  # the target's mass that the weights do not account for could be anywhere
            weight = weight.maximum(-self.log_total[:, 0].expm1()).minimum(log_mass.exp())
        shares = (self.log_ratios + self.surpluses.log()).softmax(1).nan_to_num()
        return unseen_shifts(values, self.sample.valid, _weighted_sum(shares, values), weight, bounds)

    def _log_unsampled_mass(self) -> Tensor:
        if self.sample.log_unsampled_mass is not None and not self.is_reweighted:
            return self.sample.log_unsampled_mass
        return self.log_probs.logsumexp(1).clamp(max=0).expm1().neg().log()


def monte_carlo_estimate(values: Tensor) -> Tensor:
    """`[B, ...]`: the mean of `values` `[B, n, ...]`, which must come from independent draws."""
    return values.double().mean(1)


def beam_search_estimate(log_probs: Tensor, values: Any, normalize: bool = False) -> Tensor:
    """`[B, ...]`: Σ p·f over distinct sequences `[B, k]`, divided by Σ p if normalised. Both are biased."""
    log_probs = log_probs.double()
    weights = log_probs.softmax(1) if normalize else log_probs.exp()
    return _weighted_sum(weights, as_values(values, log_probs > -math.inf))


def as_values(values: Any, valid: Tensor, bounds: tuple[float, float] = UNBOUNDED) -> Tensor:
    """One value or vector per row as float64 `[B, k, ...]`, with 0 for fillers whatever they held."""
    values = _per_row(values, valid, "values")
    real = values[valid]
    if not real.isfinite().all():
        raise InputError("values must be finite, but those of drawn sequences hold NaN or infinity")
    low, high = bounds
    if not low <= high:
        raise InputError(f"bounds must be (lowest, highest), got {bounds!r}")
    if ((real < low) | (real > high)).any():
        raise InputError(f"values run from {float(real.min())} to {float(real.max())}, outside {bounds=}")
    return values.masked_fill(~valid.reshape(*valid.shape, *[1] * (values.ndim - 2)), 0)


def refuse_own_weights(what: str) -> InputError:
    return InputError(
        f"{what} needs the Gumbel threshold of stochastic beam search, and this sample comes from a strategy "
        'with weights of its own: use those, by default or with method="normalized"'
    )


def _per_row(data: Any, valid: Tensor, name: str) -> Tensor:
    if isinstance(data, Tensor):
        data = data.to(valid.device)  # before the cast, since the source device may lack float64
    tensor = torch.as_tensor(data, dtype=torch.float64, device=valid.device)
    if tensor.shape == (valid.numel(),):
        return tensor.reshape(valid.shape)
    if tensor.shape[:2] != valid.shape:
        raise InputError(
            f"{name} must have one entry per row, as {list(valid.shape)} or flat, got {list(tensor.shape)}"
        )
    return tensor


def _as_target(target: Any, sample: Sample) -> Tensor:
    log_probs = _per_row(target, sample.valid, "target").detach()
    if log_probs.ndim != 2:
        raise InputError(f"target must hold one log-probability per sequence, got {list(log_probs.shape)}")
    log_probs = log_probs.masked_fill(~sample.valid, -math.inf)
    # The margin allows for the rounding of half-precision models.
    if not (log_probs.logsumexp(1) < 0.1).all():
        raise InputError("target must hold log-probabilities, but these hold NaN or add up to more than 1")
    return log_probs


def _thresholds(sample: Sample, method: Method | None) -> Thresholds | None:
    if method is not None and method not in get_args(Method):
        raise InputError(f"unknown method {method!r}: choose from {', '.join(map(repr, get_args(Method)))}")
    if sample.threshold is None or sample.log_unsampled_mass is None:
        if method in (None, "normalized"):
            return None
        raise refuse_own_weights(f"{method=}")
    if method in (None, "unordered_set"):
        return Thresholds.given_set(sample.log_probs, sample.log_unsampled_mass)
    return Thresholds.observed(sample.log_probs, sample.threshold)


def _weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("bk,bk...->b...", weights, values)
