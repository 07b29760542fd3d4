"""What to subtract from each row's BLEU or chrF, for a sample that was drawn with its references."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.estimators.arguments import Sample
from sbs_decode.estimators.controls import weighted_by_others
from sbs_decode.estimators.keyed import is_conditional
from sbs_decode.estimators.matches import ReferenceSpans, Steps, Worth, eos_places
from sbs_decode.estimators.weights import Weighting

Groups = Sequence[tuple[str, ...]]

# With less mass unsampled, the plain estimate is closer than a float32 probability's rounding.
_LEAST_MASS = 1e-6
_ROWS_AT_ONCE = 4096


class Scores(NamedTuple):
    values: Tensor
    """`[B, k]` float64, from 0 to 100."""
    signature: str
    metric: str
    matches: Tensor
    """`[B, k, orders]`: for BLEU, how many n-grams of each order match. For chrF it is all 0."""
    units: Callable[[str], list[str]]
    """Splits a text into what the metric counts n-grams of."""


class _Multiples(NamedTuple):
    """Of the worth that the metric's formula suggests. They were fitted on t5-small's WMT14 translations."""

    unigrams: float
    longer: float
    surprise: float
    ending: float


_MULTIPLES = {"bleu": _Multiples(1, 1.4, -1, -0.3), "chrf": _Multiples(0, 0.8, -0.5, -0.5)}
_PRIOR_MATCHES = 1.5  # keeps the slope of log BLEU finite where no n-gram matches


def follows_references(sample: Sample, groups: Groups) -> bool:
    """Whether the search recorded references of these lengths, and drew its rows as the correction needs."""
    if sample.reference_probs is None or sample.reference_ends is None:
        return False
    if sample.threshold is None or sample.draws is not None or is_conditional(sample):
        return False
    return all(
        [max(0, ends[place - 1]) for place in eos_places(ends)]
        == [len("".join(text.split())) for text in group]
        for ends, group in zip(sample.reference_ends.tolist(), groups, strict=True)
    )


def score_corrections(weighting: Weighting, groups: Groups, scores: Scores) -> Tensor:
    """`[B, k]`, whose weighted sum has mean 0."""
    sample, thresholds = weighting.sample, weighting.thresholds
    assert thresholds is not None
    assert sample.reference_tokens is not None
    assert sample.reference_ends is not None
    assert sample.reference_probs is not None
    assert sample.log_unsampled_mass is not None
    fields = sample.tokens, sample.lengths, sample.token_log_probs, sample.token_entropies
    steps, thresholds = Steps(*(field.cpu() for field in (*fields, sample.reference_probs))), thresholds.cpu()
    tokens, ends, k = sample.reference_tokens.tolist(), sample.reference_ends.tolist(), sample.valid.shape[1]

    # A row's coefficients come from the others, so it takes two.
    is_corrected = (sample.valid.sum(1) > 1) & (sample.log_unsampled_mass > math.log(_LEAST_MASS))
    by_references = defaultdict(list)
    for search in is_corrected.nonzero()[:, 0].tolist():
        by_references[groups[search], *tokens[search]].append(search)

    weighted = torch.zeros_like(scores.values)
    for searches in by_references.values():
        first, texts = searches[0], groups[searches[0]]
        units = [*map(scores.units, texts)]
        spans = ReferenceSpans(tokens[first], ends[first], texts, units, scores.matches.shape[2])
        for part in torch.tensor(searches).split(max(1, _ROWS_AT_ONCE // k)):
            worth = _worth(scores, part, sum(map(len, units)) / len(units))
            terms = spans.terms(steps.rows_of(part), worth)
            controls, guesses = (each.unflatten(0, (-1, k)) for each in terms)
            weighted[part] = weighted_by_others(thresholds.select(part), controls, guesses)
    weights = weighting.log_weights.exp()
    return (weighted.to(weights.device) / weights).masked_fill(weights == 0, 0)


def _worth(scores: Scores, searches: Tensor, reference_units: float) -> Worth:
    values, matches = scores.values[searches].flatten(), scores.matches[searches].flatten(0, 1)
    multiples, orders = _MULTIPLES[scores.metric], matches.shape[1]
    if scores.metric == "bleu":  # a geometric mean of the orders' matches
        slopes = values[:, None] / (matches + _PRIOR_MATCHES) / orders
    else:  # nearly the mean of their recalls
        slopes = torch.full_like(matches, 100 / max(1, reference_units) / orders)
    slopes *= slopes.new_tensor([multiples.unigrams] + [multiples.longer] * (orders - 1))
    return Worth(slopes, multiples.surprise * values, multiples.ending * values)
