"""The entropy of the distribution over sequences, and of that over answers."""

import math
from typing import Any, Literal, cast

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Bounds, Sample, as_values, log_mass_left
from sbs_decode.estimators.conditional import ConditionalWeighting
from sbs_decode.estimators.intervals import Estimate, Range
from sbs_decode.estimators.keyed import check_has_draws, check_is_plain, is_conditional, sum_by_key
from sbs_decode.estimators.voting import key_indices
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
    check_has_draws(sample, "`entropy`")
    sample = sample.draws or sample
    values = (sample.token_entropies.sum(-1) if estimator == "stepwise" else -sample.log_probs).clamp(min=0)
    weighting = Weighting(sample, method)
    if bounds is not None:
        return weighting.estimate(values, bounds, level)
    high = _log_sequence_count(sample)
    if estimator == "surprisal":
        high = _most_surprisal(high, log_mass_left(sample)[:, None])
    return weighting.estimate_within(
        as_values(values, sample.valid), Range(torch.zeros_like(high), high), level
    )


def answer_entropy(sample: Sample, keys: Any, level: float) -> Range:
    """Confidence limits `[B]` for the entropy of the key, given that it is not None."""
    answers = key_indices(keys, sample.valid, skip_none=True)
    if (draws := sample.draws) is not None:
        ranks = draws["key_ranks"]
        sample, answers = draws, answers.gather(1, ranks.clamp(min=0)).where(ranks >= 0, -1)
    weighting, count = ConditionalWeighting(sample, answers >= 0, None), max(1, int(answers.max()) + 1)

    def upper_limit(values: Tensor, most: Tensor) -> Tensor:
        estimate = weighting.estimate_within(values.double(), Range(0 * one, most), level)
        return cast(Range, estimate.interval).high

    # Entropy is least when the r likeliest answers have as much probability as they can, for every r.
    most = _log_sequence_count(sample)
    has_answer, one = answers[..., None] == torch.arange(count, device=answers.device), torch.ones_like(most)
    order = upper_limit(has_answer, one).argsort(1, descending=True)[:, None].expand_as(has_answer)
    totals = upper_limit(has_answer.gather(2, order).cumsum(2), one).cummax(1).values
    low = torch.special.entr(totals.diff(dim=1, prepend=0 * one)).sum(1)

    # An answer has at least the probability of its draws, which bounds its surprisal.
    log_masses, log_left = sum_by_key(sample.log_probs, answers, count), log_mass_left(sample)[:, None]
    log_total = log_masses.logsumexp(1, keepdim=True).logaddexp(log_left)
    surprisals = (log_total - log_masses).gather(1, answers.clamp(min=0)).where(answers >= 0, 0)
    high = upper_limit(surprisals, _most_surprisal(most, log_left - log_total)).minimum(most[:, 0])
    return Range(*(end.where((answers >= 0).any(1), math.nan) for end in (low.minimum(high), high)))


def _log_sequence_count(sample: Sample) -> Tensor:
    """`[B, 1]`: no step has more entropy than log V, and there are at most V^L sequences."""
    if sample.max_length is None or sample.vocab_size is None:
        return torch.full_like(sample.log_probs[:, :1], math.inf)
    return (sample.max_length * sample.vocab_size.double().log())[:, None]


def _most_surprisal(log_count: Tensor, log_mass: Tensor) -> Tensor:
    """A surprisal has no limit, but its mean over N sequences of total mass m is at most log(N / m)."""
    return log_count - log_mass.clamp(min=math.log(math.ulp(0.0)))
