"""REINFORCE without replacement (Kool, van Hoof and Welling, 2019 and 2020)."""

from typing import Any

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Sample, as_values
from sbs_decode.estimators.keyed import check_is_plain
from sbs_decode.estimators.weights import Method, Weighting, refuse_own_weights


def reinforce_coefficients(sample: Sample, rewards: Any, method: Method | None = None) -> Tensor:
    """`[B, k]`: c such that Σ c·∇log p is an unbiased estimate of the gradient of the expected reward.

    Given κ, c_i = w_i·[f_i·(1 - p_i + w_i) - Σ_j w_j·f_j] with w = p / q: the other rows are row i's
    baseline. The unordered-set method averages that over κ. At k = 1 there is no baseline.
    """
    if method == "normalized":
        raise InputError('REINFORCE needs unbiased weights: use method="unordered_set" or "importance"')
    check_is_plain(sample, "REINFORCE")
    weighting = Weighting(sample, method)
    if (thresholds := weighting.thresholds) is None:
        raise refuse_own_weights("REINFORCE")
    rewards = as_values(rewards, sample.valid).detach()
    if rewards.ndim != 2:
        raise InputError(f"rewards must be one number per row, got {list(rewards.shape)}")
    weighted = weighting.log_weights.exp() * rewards
    # The baseline is unbiased only if any two sequences can be drawn together.
    is_lone = (sample.valid.sum(1) == 1) | (sample.keys_wanted == 1)
    if method != "importance":  # a shift changes nothing here but the rounding
        rewards = rewards - weighted.sum(1, keepdim=True)
    probs, unit = sample.log_probs.exp()[:, None], thresholds.anchor.exp()[:, None, None]

    def given_threshold(surpluses: Tensor) -> Tensor:
        weights = probs + surpluses * unit
        terms = weights * rewards[:, None]
        return terms * (1 + weights - probs) - weights * terms.sum(-1, keepdim=True)

    return weighted.where(is_lone[:, None], thresholds.average(given_threshold))
