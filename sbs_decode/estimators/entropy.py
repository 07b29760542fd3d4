"""The entropy of the distribution over sequences."""

import math
from typing import Literal

import torch

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Bounds, Sample, as_values
from sbs_decode.estimators.intervals import Estimate, Range
from sbs_decode.estimators.keyed import check_is_plain, is_conditional
from sbs_decode.estimators.weights import Method, Weighting

EntropyEstimator = Literal["stepwise", "surprisal"]


def estimate_entropy(
    sample: Sample,
    method: Method | None,
    estimator: EntropyEstimator | None,
    bounds: Bounds | None,
    level: float,
) -> Estimate:
    has_entropies = sample.token_entropies is not None
    if estimator is None:
        estimator = "stepwise" if has_entropies else "surprisal"
    if estimator == "stepwise" and not has_entropies:
        raise InputError(
            'the "stepwise" estimator needs each step\'s whole distribution, which the engine of this sample '
            'does not report: use "surprisal"'
        )
    if estimator not in ("stepwise", "surprisal"):
        raise InputError(f"unknown estimator {estimator!r}: choose from 'stepwise', 'surprisal'")
    if is_conditional(sample):
        check_is_plain(sample, "`entropy`")
    sample = sample.draws or sample
    values = (sample.token_entropies.sum(-1) if estimator == "stepwise" else -sample.log_probs).clamp(min=0)
    weighting = Weighting(sample, method)
    if bounds is not None:
        return weighting.estimate(values, bounds, level)
    if sample.max_length is None or sample.vocab_size is None:
        return weighting.estimate(values, (0, math.inf), level)

    # No step has more entropy than log V, and there are at most V^L sequences.
    high = (sample.max_length * sample.vocab_size.double().log())[:, None]
    if estimator == "surprisal":
        # A surprisal has no limit, but its mean over N sequences of total mass m is at most log(N / m).
        high = high - weighting.unsampled_mass().clamp(min=math.ulp(0.0)).log()[:, None]
    return weighting.estimate_within(
        as_values(values, sample.valid), Range(torch.zeros_like(high), high), level
    )
