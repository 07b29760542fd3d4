"""Expectations given that a sequence is valid: accepted by a verifier, or allowed by a constraint.

Each is a ratio of two unbiased sums, which is consistent but not unbiased. A valid sequence that was missed
by chance would have had a weight of about e^κ, which is therefore what one draw is worth.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Sample, holds_whole_support, log_mass_left
from sbs_decode.estimators.intervals import Distances, Estimate, Range, certain_bounds
from sbs_decode.estimators.weights import Method, Uncertainty, Weighting, weighted_sum

_MANY = 1e6  # trials, at which a binomial limit is the Poisson one


class ConditionalWeighting(Weighting):
    """Weights that sum to 1 over the draws that are `accepted` `[B, k]`. With none, an estimate is NaN."""

    is_conditional = True

    def __init__(self, draws: Sample, accepted: Tensor, method: Method | None) -> None:
        self._log_left = log_mass_left(draws)
        # Without a threshold nothing limits what a draw is worth, so the interval is that of the bounds.
        self._threshold = (
            torch.full_like(self._log_left, math.inf) if draws.threshold is None else draws.threshold
        )[:, None]
        self.is_constrained = bool(draws.settings.get("conditional"))
        if self.is_constrained and method == "unordered_set":
            raise InputError(
                'method="unordered_set" needs the valid mass that was not drawn, which a conditional search '
                "does not know: leave the method out"
            )
        super().__init__(draws, "importance" if self.is_constrained or method == "normalized" else method)
        self.counted, log_weights = accepted, self.log_weights.masked_fill(~accepted, -math.inf)
        self._log_probs = draws.log_probs.masked_fill(~accepted, -math.inf)
        self._log_total = log_weights.logsumexp(1, keepdim=True)
        # In units of the total, which may itself be too small to square.
        log_unit = self._log_total.nan_to_num(neginf=0.0)
        self.log_weights = log_weights - log_unit
        self._weights, self._log_worth = self.log_weights.exp(), self._threshold - log_unit
        surpluses = (self._weights - (self._log_probs - log_unit).exp()).clamp(min=0)
        self._noise = self._weights * surpluses  # w²(1 - q), which times f² is a row's term in the variance
        self._exclusion_prob = (surpluses.square().sum(1) / self._noise.sum(1)).nan_to_num(0).clamp(min=1e-6)

    def _uncertainty(self, values: Tensor, limits: Range) -> Uncertainty:
        centre, is_empty = weighted_sum(self._weights, values), self._log_total.isneginf()
        is_whole = holds_whole_support(self.sample)
        shows_no_spread = is_empty | ((self.counted.sum(1) == 1) & ~is_whole)[:, None]
        variance = weighted_sum(self._noise, (values - centre[:, None]).square())

        # At most all of the unsampled mass is valid.
        shares = torch.cat([self._log_probs, self._log_left[:, None]], 1).softmax(1).nan_to_num(0)
        certain = certain_bounds(weighted_sum(shares[:, :-1], values), shares[:, -1], is_whole, limits)
        certain = Range(*(limit.where(is_empty, own) for limit, own in zip(limits, certain, strict=True)))
        gaps = torch.stack([centre - certain.low, certain.high - centre], -1).nan_to_num(posinf=0)
        gaps = gaps.clamp(min=0).masked_fill(shows_no_spread[..., None], 0)
        # The total is estimated too, so each margin is that of a distance from the end of the whole range.
        reach = torch.stack([centre - limits.low, limits.high - centre], -1)
        open_share = (gaps / reach).nan_to_num(1).clamp(min=1e-12)
        draws = open_share * self._log_worth.neg().exp().clamp(1e-12, 1e12)[..., None]
        exclusion_prob = open_share * self._exclusion_prob[:, None, None]
        distances = Distances(gaps, variance[..., None].expand_as(gaps), draws, exclusion_prob)
        stderr = variance.sqrt().masked_fill(shows_no_spread, math.inf)
        return stderr, shares[:, :-1].sum(1), certain, distances

    def acceptance(self) -> Estimate:
        """The probability of being valid, without bias."""
        if not self.is_constrained:
            return Weighting(self.sample).estimate(self.counted)
        value, covered = self._log_total[:, 0].exp(), self._log_probs.logsumexp(1).exp()
        certain = Range(covered, (covered + self._log_left.exp()).clamp(max=1))
        stderr = value * self._noise.sum(1).sqrt()
        gaps = torch.stack([value - certain.low, certain.high - value], -1).clamp(min=0)
        # Given κ the number of valid draws is not fixed, so both ends are those of a Poisson count.
        draws = (gaps / self._threshold.exp()).nan_to_num(1).clamp(1e-12, 1e12)
        draws[:, 0] = _MANY
        exclusion_prob = torch.stack([self._exclusion_prob, torch.full_like(value, 1 / _MANY)], -1)
        given_valid = self.estimate(self.counted)
        return replace(
            given_valid,
            value=value,
            stderr=stderr,
            covered_mass=covered,
            truncated_mass=value * given_valid.truncated_mass,
            bounds=certain,
            distances=Distances(gaps, stderr.square()[:, None].expand_as(gaps), draws, exclusion_prob),
        )
