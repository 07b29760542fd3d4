"""What to subtract from the estimate of BLEU or chrF, for a sample that was drawn with its references.

A lucky token is worth the n-grams that it brings on, each times its effect on the score and the chance that
the model goes on to complete it. A regression on the other rows then corrects that guess. The constants were
fitted on t5-small's WMT14 translations.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.estimators.arguments import Sample
from sbs_decode.estimators.keyed import is_conditional
from sbs_decode.estimators.left_out import causal_ridge, left_out_estimate, mean_of_others
from sbs_decode.estimators.matches import Luck, ReferenceSpans, Steps, eos_places
from sbs_decode.estimators.weights import Weighting

Groups = Sequence[tuple[str, ...]]

# With less mass unsampled, the plain estimate is closer than a float32 probability's rounding.
_LEAST_MASS = 1e-6
_ELEMENTS_AT_ONCE = 2**21


class Scores(NamedTuple):
    values: Tensor
    """`[B, k]` float64, from 0 to 100."""
    signature: str
    metric: str
    matches: Tensor
    """`[B, k, orders]`: for BLEU, how many n-grams of each order match. For chrF it is all 0."""
    units: Callable[[str], list[str]]
    """Splits a text into what the metric counts n-grams of."""


class _Guess(NamedTuple):
    unigrams: float
    """This and the next are multiples of the worth that the metric's formula gives a match."""
    longer: float
    surprise: float
    """The share of the score that a nat per token costs."""
    chance: float
    """That a token follows the one before it, until some row shows otherwise."""


_GUESSES = {"bleu": _Guess(0.6, 1.35, 0.7, 0.55), "chrf": _Guess(0.15, 0.9, 0.5, 1.0)}
_CHANCE_ELSEWHERE = 0.4  # times a token's highest probability at any step, which adds to its chance
_GUESS_ROWS = 3  # what the guess at a chance counts for
_PRIOR_MATCHES = 0.5  # keeps the slope of log BLEU finite where no n-gram matches
# The higher the entropy per token, the more of the score is noise that the regression must not fit.
_PENALTY, _PENALTY_PER_NAT = 0.6, 2.5
_MOST_CAUSES = 192  # beyond which neighbouring tokens share a coefficient, since the cost is cubic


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


def score_corrections(weighting: Weighting, groups: Groups, scores: Scores) -> tuple[Tensor, Tensor]:
    """`[B]` with mean 0, to take from the estimate, and `[B, k]`: how much of each row's score is luck."""
    assert weighting.thresholds is not None
    sample, thresholds = weighting.sample, weighting.thresholds.cpu()
    fields = sample.tokens, sample.lengths, sample.token_log_probs, sample.token_entropies
    steps = Steps(*(field.cpu() for field in (*fields, sample["reference_probs"])))
    tokens, ends = sample["reference_tokens"].tolist(), sample["reference_ends"].tolist()

    alike = defaultdict(list)
    for search, k in enumerate(sample.valid.sum(1).tolist()):
        if k > 1 and thresholds.anchor[search] > math.log(_LEAST_MASS):  # it takes another row to learn from
            alike[k, groups[search], tuple(tokens[search])].append(search)

    shifts, explained = torch.zeros_like(thresholds.anchor), torch.zeros_like(scores.values)
    for (k, texts, _), searches in alike.items():
        units = [*map(scores.units, texts)]
        spans = ReferenceSpans(tokens[searches[0]], ends[searches[0]], texts, units, scores.matches.shape[2])
        size = _ELEMENTS_AT_ONCE // (max(k, len(spans.tokens)) * (len(spans.ats) + len(spans.tokens)))
        for part in torch.tensor(searches).split(max(1, size)):
            rows = steps.rows_of(part, k)
            luck = Luck(*(field.unflatten(0, (-1, k)) for field in spans.luck(rows)))
            own = scores._replace(
                values=scores.values[part, :k].float(), matches=scores.matches[part, :k].float()
            )
            worth = _slopes(own, sum(map(len, units)) / len(units)) @ spans.counts.T
            entropies = rows.entropies.sum(1).view(-1, k).float()
            coefficients = _coefficients(spans, luck, own, worth, entropies).double()
            controls = torch.cat([luck.in_spans, luck.surprisal_controls, luck.in_tokens], 2).double()
            shifts[part] = left_out_estimate(thresholds.select(part, k), controls, coefficients)
            explained[part, :k] = (controls * coefficients).sum(2)
    return shifts.to(sample.valid.device), explained.to(sample.valid.device)


def _slopes(scores: Scores, reference_units: float) -> Tensor:
    """`[B, k, orders]`: what the other rows suggest that one more match is worth."""
    guess, orders = _GUESSES[scores.metric], scores.matches.shape[2]
    if scores.metric == "bleu":  # a geometric mean of the orders' matches
        slopes = mean_of_others(scores.values)[..., None] / (mean_of_others(scores.matches) + _PRIOR_MATCHES)
    else:  # nearly the mean of their recalls
        slopes = torch.full_like(scores.matches, 100 / max(1, reference_units))
    return slopes * slopes.new_tensor([guess.unigrams] + [guess.longer] * (orders - 1)) / orders


def _coefficients(
    spans: ReferenceSpans, luck: Luck, scores: Scores, worth: Tensor, entropies: Tensor
) -> Tensor:
    """`[B, k, C + 2 + M]`, for the three kinds of luck, given the `worth` `[B, k, S]` of each span."""
    guess, values = _GUESSES[scores.metric], scores.values[..., None]
    prior = _GUESS_ROWS / (values.shape[1] - 1)
    chances = mean_of_others(luck.next_probs + prior * (guess.chance + _CHANCE_ELSEWHERE * luck.best_probs))
    of_spans = worth[..., spans.spans] * spans.completion(chances / mean_of_others(luck.is_reached + prior))
    of_surprisal = -torch.tensor([guess.surprise, 1]) * mean_of_others(values)

    # The regression takes the tokens of all references in the order of their places.
    count = min(len(spans.tokens), _MOST_CAUSES)
    ranks = spans.places.argsort(stable=True).argsort() * count // len(spans.tokens)
    causes = values.new_zeros(*values.shape[:2], count).index_add_(2, ranks, luck.in_tokens)
    lasts, end = ranks[spans.lasts], torch.tensor([count - 1])
    # These terms add up to the score less the luck guessed at. Each is settled by some place.
    outcomes, weights, places = zip(
        (luck.is_matched, worth, lasts),
        (luck.in_spans, -of_spans, lasts[spans.spans]),
        (values, torch.ones_like(values), end),
        (luck.is_matched, -worth, end.expand_as(lasts)),
        (luck.surprisal_controls, -of_surprisal, end.expand(2)),
        strict=True,
    )
    penalty = _PENALTY + _PENALTY_PER_NAT * mean_of_others(entropies) / spans.length
    effects = causal_ridge(causes, torch.cat(outcomes, 2), torch.cat(weights, 2), torch.cat(places), penalty)
    return torch.cat([of_spans, of_surprisal, effects[..., ranks]], 2)
