"""From distinct draws to ordinary ones, and the statistics of n ordinary draws.

Let each sequence arrive as a Poisson process whose rate is its probability. Row i first arrives at
t = exp(-G), and the sample ends at T = exp(-κ), so the row has arrived 1 + Poisson(p·(T - t)) times. Given
these counts, all orders of the run are equally likely. The mean of a statistic over its n-subsets is
therefore unbiased for n ordinary draws, as long as every run has at least n.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Sample, as_values, holds_whole_support
from sbs_decode.estimators.intervals import Distances, Estimate, Range
from sbs_decode.estimators.keyed import check_has_draws, is_conditional, weigh
from sbs_decode.estimators.voting import key_indices
from sbs_decode.estimators.weights import refuse_own_weights
from sbs_decode.search.checks import check_count

_LOG_LONGEST_RUN = 600.0  # stands in for an endless run, and keeps every sum finite
_LARGEST_RATE = 1e18  # numpy's limit, at which a Poisson count is its mean to nine digits
_MOST_TRIALS = 1e12
_SPARE_ROOTS = 40  # a Poisson count with mean n is all but certain to stay below 2n + 40


def ordinary_counts(sample: Sample) -> Tensor:
    """`[B, k]`: how often each row occurs in the run, which is endless if nothing is unsampled."""
    counts = _counts(sample, "`counts`")
    return counts.masked_fill(holds_whole_support(sample.draws or sample)[:, None] & sample.valid, math.inf)


def pass_at(sample: Sample, correct: Any, n: int, level: float) -> Estimate:
    """1 - C(wrong, n) / C(N, n), as in Chen et al. (2021)."""
    counts, verdicts = _checked(sample, correct, n, "pass@n")
    steps = torch.arange(n, device=counts.device)
    wrong, total = (each.sum(1, keepdim=True) - steps for each in (counts * (1 - verdicts), counts))
    return _estimate(sample, 1 - (wrong.clamp(min=0) / total).prod(1), counts.sum(1) / n, level)


def majority_at(sample: Sample, keys: Any, correct: Any, n: int, level: float) -> Estimate:
    counts, verdicts = _checked(sample, correct, n, "majority@n")
    answers = key_indices(keys, sample.valid, skip_none=True) + 1  # 0 is for the rows that abstain
    chances = []
    for index, (answer, count, verdict) in enumerate(
        zip(*(each.numpy(force=True) for each in (answers, counts, verdicts)), strict=True)
    ):
        votes, right, wrong = (np.bincount(answer, count * each) for each in (1, verdict, 1 - verdict))
        if np.minimum(right, wrong)[1:].any():
            raise InputError(f"input {index} has rows with the same key, of which only some are correct")
        chances.append(_chance_to_win(votes, right > 0, n))
    return _estimate(sample, counts.new_tensor(chances).clamp(0, 1), counts.sum(1) / n, level)


def _counts(sample: Sample, what: str) -> Tensor:
    draws = sample.draws or sample
    if draws.threshold is None or draws.gumbels is None:
        raise refuse_own_weights(what)
    if is_conditional(sample):
        raise InputError(
            f"{what} would be biased under `accept` or a condition, whose search may end before the run of "
            "valid draws does: draw without `accept`, and mask a grammar with `conditional=False`"
        )
    check_has_draws(sample, what)
    log_end = draws.threshold.neg().clamp(max=_LOG_LONGEST_RUN)[:, None]
    # p·(T - t) = p·T·(1 - t/T). A filler has t = inf.
    share = (draws.threshold[:, None] - draws.gumbels).clamp(max=0).expm1().neg()
    rates = ((draws.log_probs + log_end).exp() * share).where(draws.valid, 0)
    # The sample seeds the noise, so its counts are the same on every call and in every batch.
    seeds = draws.threshold.view(torch.int64) if draws.root_keys is None else draws.root_keys
    noise = [
        np.random.default_rng(seed % 2**64).poisson(row.clip(max=_LARGEST_RATE))
        for seed, row in zip(seeds.tolist(), rates.numpy(force=True), strict=True)
    ]
    counts = rates.where(rates > _LARGEST_RATE, rates.new_tensor(np.array(noise))) + draws.valid
    if draws is sample or draws.key_ranks is None:
        return counts
    return torch.zeros_like(sample.log_probs).scatter_add(1, draws.key_ranks.clamp(min=0), counts)


def _checked(sample: Sample, correct: Any, n: int, what: str) -> tuple[Tensor, Tensor]:
    """The counts and the verdicts, each `[B, k]`."""
    check_count("n", n)
    counts, draws = _counts(sample, what), sample.draws or sample
    sizes = sample.valid.sum(1) if draws.keys_wanted is None else draws.keys_wanted
    if n > (k := int(sizes.masked_fill(holds_whole_support(draws), sample.valid.shape[1]).min())):
        raise InputError(f"{what} would be biased for n={n}, since the sample has k={k}: draw at least n")
    verdicts = as_values(correct, sample.valid, name="correct").detach()
    if verdicts.ndim != 2 or ((verdicts != 0) & (verdicts != 1)).any():
        raise InputError(f"{what} needs True or False, or 1 or 0, for each output")
    return counts, verdicts


def _chance_to_win(votes: NDArray[Any], is_correct: NDArray[Any], n: int) -> float:
    """That a correct answer has the most among n of the votes. `votes[0]` are abstentions.

    Keep each vote independently, and condition on n being kept. Each answer's number is then binomial, and
    the chance is a coefficient of a product of generating functions, which is read off at roots of unity.
    Ties go by a uniform priority u of the answer, which Gauss-Legendre quadrature integrates exactly.
    """
    odds, sizes = n / (votes.sum() - n + 1), np.arange(n + 1)
    ratios = (votes[:, None] - sizes[:-1]).clip(min=0) * odds / sizes[1:]
    with np.errstate(divide="ignore"):
        log_pmfs = np.pad(np.log(ratios).cumsum(1), ((0, 0), (1, 0))) - votes[:, None] * np.log1p(odds)
    powers = np.exp(2j * np.pi * np.outer(sizes, np.arange(n + _SPARE_ROOTS)) / (n + _SPARE_ROOTS))
    terms = np.exp(log_pmfs)[..., None] * powers
    nodes, weights = np.polynomial.legendre.leggauss(min(n, len(votes)) // 2 + 1)
    # For each u and each winning number of votes: all answers so far lose, or a correct one beats the rest.
    lose, win = terms[0].sum(0), np.zeros((len(nodes), n, powers.shape[1]))
    for term, counts in zip(terms[1:], is_correct[1:], strict=True):
        loses = term.cumsum(0)[:-1] + (nodes[:, None, None] + 1) / 2 * term[1:]
        lose, win = lose * loses, win * loses + counts * lose * term[1:]
    won, total = (each @ powers[n].conj() for each in (weights / 2 @ win.sum(1), terms.sum(1).prod(0)))
    return float(won.real / total.real)


def _estimate(sample: Sample, value: Tensor, trials: Tensor, level: float) -> Estimate:
    """A mean over n-subsets varies no more than one of N / n independent `trials` (Hoeffding, 1948)."""
    is_exact, trials = holds_whole_support(sample.draws or sample), trials.clamp(max=_MOST_TRIALS)
    # Fewer than two trials cannot show their spread, and get that of a fair coin.
    variance = (value * (1 - value) / (trials - 1)).where(trials >= 2, 0.25 / trials).masked_fill(is_exact, 0)
    low, high = (value.where(is_exact, end) for end in (0.0, 1.0))
    gaps = torch.stack([value - low, high - value], 1)
    variances, draws = (each[:, None].expand_as(gaps) for each in (variance, trials))
    return replace(
        weigh(sample).estimate(sample.valid, level=level),
        value=value,
        stderr=variance.sqrt(),
        bounds=Range(low, high),
        distances=Distances(gaps, variances, draws, torch.ones_like(gaps)),
    )
