"""Expectations from a sample without replacement, and the baselines to compare them with."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import (
    Bounds,
    Sample,
    as_target,
    as_values,
    holds_whole_support,
    input_keys,
    known_bounds,
    log_mass_left,
    mass_left_by,
)
from sbs_decode.estimators.intervals import Distances, Estimate, Range, certain_bounds
from sbs_decode.estimators.thresholds import Thresholds

Method = Literal["unordered_set", "importance", "normalized"]
Uncertainty = tuple[Tensor | None, Tensor, Range, Distances | None]
"""For values `[B, k, D]`: the `stderr`, `covered_mass`, `bounds` and `distances` of their estimate."""


class Weighting:
    """One method's weights for a sample, as they stand under the distribution `target` `[B, k]`."""

    is_conditional = False

    def __init__(self, sample: Sample, method: Method | None = None, target: Any = None) -> None:
        self.sample, self.method, self.target, self.counted = sample, method, target, sample.valid
        self.thresholds = _thresholds(sample, method)
        self.log_probs = sample.log_probs if target is None else as_target(target, sample)
        log_ratios = (self.log_probs - sample.log_probs).masked_fill(~sample.valid, -math.inf)
        if self.thresholds is None:
            log_weights = _own_log_weights(sample, method) + log_ratios
        else:
            self.surpluses = self.thresholds.average(lambda surpluses: surpluses)
            self.log_units = self.thresholds.anchor[:, None] + log_ratios
            log_weights = self.log_probs.logaddexp(self.log_units + self.surpluses.log())
        log_total = log_weights.logsumexp(1, keepdim=True)
        if method == "normalized" and log_total.isneginf().any():
            empty = int(log_total.argmin())
            raise InputError(f"no row of input {empty} has any weight, so there is nothing to normalise")
        self.log_divisor = log_total if method == "normalized" else torch.zeros_like(log_total)
        self.log_weights = log_weights - self.log_divisor

    def estimate(self, values: Any, bounds: Bounds | None = None, level: float = 0.95) -> Estimate:
        bounds = known_bounds(values, self.sample) if bounds is None else bounds
        values = as_values(values, self.counted, bounds)
        limits = values.new_tensor(bounds).expand(len(values), 2)
        return self.estimate_within(values, Range(*limits.split(1, 1)), level)

    def estimate_within(self, values: Tensor, limits: Range, level: float) -> Estimate:
        """The estimate for checked `values`, given `limits` `[B, 1]` for the sequences not drawn."""
        columns, weights = values.reshape(*self.log_weights.shape, -1), self.log_weights.exp()
        value = weighted_sum(weights, columns).where(self.counted.any(1, keepdim=True), math.nan)
        stderr, covered_mass, bounds, distances = self._uncertainty(columns.detach(), limits)

        def shaped(tensor: Tensor) -> Tensor:
            return tensor.reshape(len(values), *values.shape[2:], *tensor.shape[2:])

        return Estimate(
            value=shaped(value),
            stderr=None if stderr is None else shaped(stderr),
            covered_mass=covered_mass,
            truncated_mass=(weights * self.sample.get("truncated", math.nan)).sum(1).clamp(max=1),
            bounds=Range(*map(shaped, bounds)),
            distances=distances and Distances(*map(shaped, distances)),
            level=level,
            input_keys=input_keys(self.sample),
            is_conditional=self.is_conditional,
            limits=(float(limits.low.min()), float(limits.high.max())),
            root_keys=self.sample.root_keys,
        )

    def _uncertainty(self, values: Tensor, limits: Range) -> Uncertainty:
        stderr, distances = None, None
        if self.thresholds is not None:
            stderr = self._variance(self.thresholds, values).sqrt()
            # A bias would not shrink in a mean over inputs, so every interval rests on the unbiased weights.
            is_default = self.method in (None, "unordered_set")
            default = self if is_default else Weighting(self.sample, None, self.target)
            distances = default._distances(values, limits)
        elif self.sample.settings.get("strategy") == "systematic_beam" and self.target is None:
            distances = self._as_one_draw(values, limits)
        covered_sum = weighted_sum(self.log_probs.exp(), values)
        left = log_mass_left(self.sample).exp() if self.target is None else mass_left_by(self.log_probs)
        bounds = certain_bounds(covered_sum, left, holds_whole_support(self.sample), limits)
        return stderr, self.log_probs.logsumexp(1).exp().clamp(max=1), bounds, distances

    def corrected(self, plain: Estimate, shift: Tensor, residuals: Tensor) -> Estimate:
        """The default estimate `plain` less a control's `shift` `[B]`, which leaves `residuals` `[B, k]`."""
        assert self.thresholds is not None
        assert plain.distances is not None
        # Var = Σ Var(e_i) + Σ Cov(e_i, e_j), since the other rows set a row's coefficients. Fitting a slope
        # on k - 1 rows causes 1/k of the first sum, and by Cauchy-Schwarz the second is no more than that.
        k = self.sample.valid.sum(1, keepdim=True)
        variance = self._variance(self.thresholds, residuals[..., None]) * (1 + 1 / k)
        distances = plain.distances._replace(
            value=plain.distances.value + torch.stack([-shift, shift], -1), variance=variance.expand(-1, 2)
        )
        return replace(plain, value=plain.value - shift, stderr=variance[:, 0].sqrt(), distances=distances)

    def _variance(self, thresholds: Thresholds, values: Tensor) -> Tensor:
        """E[Σ w²(1 - q) f²] - Var[Σ w f] over κ: Murthy's unbiased estimate, or the paper's for one κ."""
        if self.method == "normalized" or (self.method != "importance" and self.target is None):
            values = values - weighted_sum(self.log_weights.exp(), values)[:, None]  # the weights sum to 1
        probs, units = ((logs - self.log_divisor).exp()[:, None] for logs in (self.log_probs, self.log_units))
        squares = values.square()

        def given_threshold(surpluses: Tensor) -> Tensor:
            drift = ((surpluses - self.surpluses[:, None]) * units) @ values
            surpluses = surpluses * units
            return ((probs + surpluses) * surpluses) @ squares - drift.square()

        variance = thresholds.average(given_threshold).clamp(min=0)
        is_lone_draw = (self.sample.valid.sum(1) == 1) & (thresholds.anchor > -math.inf)
        return variance.masked_fill(is_lone_draw[:, None], math.inf)

    def _distances(self, values: Tensor, limits: Range) -> Distances:
        """Each `[B, D, 2]`, for `values` `[B, k, D]`. Target mass out of reach only adds to the truth."""
        assert self.thresholds is not None
        margins = _margins(values, limits)
        surpluses = (self.log_units + self.surpluses.log()).exp()
        value = weighted_sum(surpluses, margins)
        variance = self._variance(self.thresholds, margins.flatten(2)).view_as(value)
        draws = self.thresholds.effective_draws()[:, None, None].expand_as(value)
        # A row's surplus over its weight is its 1 - q. Rows count as they do in the variance.
        kept, whole = (
            weighted_sum(surpluses * each, margins.square()) for each in (surpluses, self.log_weights.exp())
        )
        return Distances(value, variance, draws, (kept / whole).nan_to_num(1).clamp(min=1e-6))

    def _as_one_draw(self, values: Tensor, limits: Range) -> Distances:
        """The rows of a systematic step share one random number, and so can all err alike."""
        weights, margins = self.log_weights.exp(), _margins(values, limits)
        surpluses = (weights - self.log_probs.exp()).clamp(min=0)
        value = weighted_sum(surpluses, margins)
        uncertain = weighted_sum(weights * (surpluses > 1e-9 * weights), margins)
        exclusion_prob = (value / uncertain).nan_to_num(1).clamp(1e-6, 1)
        return Distances(value, torch.zeros_like(value), exclusion_prob, exclusion_prob)


def monte_carlo_estimate(values: Tensor) -> Tensor:
    """`[B, ...]`: the mean of `values` `[B, n, ...]`, which must come from independent draws."""
    return values.double().mean(1)


def beam_search_estimate(log_probs: Tensor, values: Any, normalize: bool = False) -> Tensor:
    """`[B, ...]`: Σ p·f over distinct sequences `[B, k]`, divided by Σ p if normalised. Both are biased."""
    log_probs = log_probs.double()
    weights = log_probs.softmax(1) if normalize else log_probs.exp()
    return weighted_sum(weights, as_values(values, log_probs > -math.inf))


def refuse_own_weights(what: str) -> InputError:
    return InputError(
        f"{what} needs the Gumbel threshold of stochastic beam search, and this sample comes from a strategy "
        "with weights of its own"
    )


def _thresholds(sample: Sample, method: Method | None) -> Thresholds | None:
    if method is not None and method not in get_args(Method):
        raise InputError(f"unknown method {method!r}: choose from {', '.join(map(repr, get_args(Method)))}")
    if sample.threshold is None or sample.log_unsampled_mass is None:
        if method == "unordered_set":
            raise refuse_own_weights(f"{method=}")
        return None
    if method in (None, "unordered_set"):
        return Thresholds.given_set(sample.log_probs, sample.log_unsampled_mass)
    return Thresholds.observed(sample.log_probs, sample.threshold)


def _own_log_weights(sample: Sample, method: Method | None) -> Tensor:
    """A strategy's own unbiased weights, which by default are made to sum to 1.

    Each row keeps its probability, and the unsampled mass is shared out as the rest of the weights is. This
    changes nothing where they sum to 1 already, and keeps every estimate within its certain bounds.
    """
    if sample.log_weights is None:
        raise InputError("this result has neither a Gumbel threshold nor weights of its own")
    if method is not None:
        return sample.log_weights
    # The floor decides among rows that were all certain to be drawn, to within rounding.
    excess = (sample.log_probs - sample.log_weights).expm1().neg().clamp(min=1e-16)
    log_shares = (sample.log_weights + excess.log()).masked_fill(~sample.valid, -math.inf).log_softmax(1)
    return sample.log_probs.logaddexp(log_mass_left(sample)[:, None] + log_shares)


def _margins(values: Tensor, limits: Range) -> Tensor:
    """`[B, k, D, 2]`: how far each value lies from each end of its range, and 0 from an infinite one."""
    margins = torch.stack([values - limits.low[..., None], limits.high[..., None] - values], -1)
    return margins.nan_to_num(posinf=0).clamp(min=0)


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    return torch.einsum("bk,bk...->b...", weights, values)
