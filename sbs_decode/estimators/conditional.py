"""Expectations given that a sequence is valid: accepted by a verifier, or allowed by a constraint.

Each is a ratio of two unbiased sums, which is consistent but not unbiased. A valid sequence that was missed
by chance would have had a weight of about e^κ. So each end of an interval is the normal one after one such
sequence has been added, with the most extreme value that it could have.
"""

import math
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Bounds, Sample, as_values, holds_whole_support, known_bounds
from sbs_decode.estimators.intervals import Estimate, Range, certain_bounds, z_score
from sbs_decode.estimators.weights import Method, Weighting


class ConditionalWeighting:
    """Weights that sum to 1 over the draws that are `accepted` `[B, k]`."""

    def __init__(self, draws: Sample, accepted: Tensor, method: Method | None) -> None:
        assert draws.threshold is not None
        assert draws.log_unsampled_mass is not None
        self.sample, self.accepted, self._log_left = draws, accepted, draws.log_unsampled_mass
        self.is_constrained = bool(draws.settings.get("conditional"))
        if self.is_constrained and method == "unordered_set":
            raise InputError(
                'method="unordered_set" needs the valid mass that was not drawn, which a conditional search '
                "does not know: leave the method out"
            )
        self.unconditional = Weighting(
            draws, "importance" if self.is_constrained or method == "normalized" else method
        )
        log_weights = self.unconditional.log_weights.masked_fill(~accepted, -math.inf)
        self._log_probs = draws.log_probs.masked_fill(~accepted, -math.inf)
        self._log_total = log_weights.logsumexp(1, keepdim=True)
        # In units of the total, which may itself be too small to square.
        log_unit = self._log_total.nan_to_num(neginf=0.0)
        self.log_weights = log_weights - log_unit
        self._weights, self._missed = self.log_weights.exp(), (draws.threshold[:, None] - log_unit).exp()
        self._noise = self._weights * (self._weights - (self._log_probs - log_unit).exp()).clamp(min=0)
        """w²(1 - q), which times f² is a row's term in the variance."""

    def estimate(self, values: Any, bounds: Bounds | None = None, level: float = 0.95) -> Estimate:
        """The value is NaN for an input with no valid draw."""
        values = as_values(values, self.accepted, bounds := bounds or known_bounds(values, self.sample))
        columns = values.reshape(*self.accepted.shape, -1)
        value = torch.einsum("bk,bkd->bd", self._weights, columns)
        columns, centre, is_empty = columns.detach(), value.detach(), self._log_total.isneginf()

        def variance(around: Tensor) -> Tensor:
            return torch.einsum("bk,bkd->bd", self._noise, (columns - around[:, None]).square())

        def end(limit: float, z: float) -> Tensor:
            moved = (centre + self._missed * limit) / (1 + self._missed)
            spread = (variance(moved) + (self._missed * (limit - moved)).square()).sqrt() / (1 + self._missed)
            return (moved + z * spread).nan_to_num(limit, math.inf, -math.inf).masked_fill(is_empty, limit)

        # At most all of the unsampled mass is valid.
        log_masses = torch.cat([self._log_probs, self._log_left[:, None]], 1)
        shares, is_whole = log_masses.softmax(1).nan_to_num(0), holds_whole_support(self.sample)
        limits = Range(*values.new_tensor(bounds).expand(len(values), 2).split(1, 1))
        covered_sum = torch.einsum("bk,bkd->bd", shares[:, :-1], columns)
        certain = certain_bounds(covered_sum, shares[:, -1], is_whole, limits)
        certain = Range(*(limit.where(is_empty, own) for limit, own in zip(limits, certain, strict=True)))
        ends = end(bounds[0], -z_score(level)).clamp(*certain), end(bounds[1], z_score(level)).clamp(*certain)
        is_lone = (self.accepted.sum(1, keepdim=True) < 2) & ~is_whole[:, None]

        def shaped(tensor: Tensor) -> Tensor:
            return tensor.reshape(len(values), *values.shape[2:])

        return Estimate(
            value=shaped(value.masked_fill(is_empty, math.nan)),
            stderr=shaped(variance(centre).sqrt().masked_fill(is_lone | is_empty, math.inf)),
            covered_mass=shares[:, :-1].sum(1),
            truncated_mass=(self._weights * self.sample.truncated).sum(1),
            bounds=Range(*map(shaped, certain)),
            distances=None,
            level=level,
            ends=Range(*map(shaped, ends)),
        )

    def acceptance(self, level: float = 0.95) -> Estimate:
        """The probability of being valid, without bias."""
        if not self.is_constrained:
            return self.unconditional.estimate(self.accepted, level=level)
        log_total, missed, z = self._log_total[:, 0], self._missed[:, 0], z_score(level)
        value, unit = log_total.exp(), log_total.nan_to_num(neginf=0.0).exp()
        variance, covered = self._noise.sum(1), self._log_probs.logsumexp(1).exp()
        certain = Range(covered, (covered + self._log_left.exp()).clamp(max=1))
        stderr = unit * variance.sqrt()
        high = value + unit * (missed + z * (variance + missed.square()).sqrt())
        return Estimate(
            value=value,
            stderr=stderr,
            covered_mass=covered,
            truncated_mass=unit * (self._weights * self.sample.truncated).sum(1),
            bounds=certain,
            distances=None,
            level=level,
            ends=Range((value - z * stderr).clamp(*certain), high.clamp(*certain)),
        )
