import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_samples import Words, assert_unbiased, coverage, expectation, toy_samples, values_of
from toys import markov_distribution, random_logits

from sbs_decode import expected_score
from sbs_decode.errors import InputError
from sbs_decode.estimators.comparison import paired_bootstrap
from sbs_decode.estimators.intervals import Range

LOGITS = [random_logits(4, seed) for seed in (0, 1)]


def has_a_two(tokens):
    return 2 in tokens


def estimates(k, repeats, seeds=(0, 1)):
    drawn = [toy_samples(each, 5, k, repeats, seed=seed) for each, seed in zip(LOGITS, seeds, strict=True)]
    return [samples.estimate(values_of(has_a_two, samples), bounds=(0, 1)) for samples in drawn]


def truth():
    first, second = (expectation(has_a_two, markov_distribution(each, 5)) for each in LOGITS)
    return first - second


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
@pytest.mark.parametrize("k", [3, 20])
def test_the_interval_covers_the_true_difference(k, seeds):
    first, second = estimates(k, 500, seeds)
    difference = first - second
    assert_unbiased(difference.value, truth())
    assert coverage(difference.interval, truth()) >= 0.93
    widths = [(each.interval.high - each.interval.low).mean() for each in (difference, first, second)]
    assert max(widths[1:]) < widths[0] < 0.95 * sum(widths[1:])
    if seeds[0] != seeds[1]:
        assert 0.8 < difference.stderr.square().mean() / difference.value.var() < 1.2


def test_a_mean_of_many_inputs_has_about_the_normal_interval():
    first, second = estimates(10, 500)
    difference, mean = first - second, (first - second).mean()
    assert mean.value == pytest.approx(difference.value.mean().item())
    for low, high in (mean.interval, difference.bootstrap()):
        assert low < mean.value < high
        assert 0.9 < (high - low) / (3.92 * mean.stderr) < 1.2
    swapped = (second - first).mean().interval
    assert (swapped.low, swapped.high) == (-mean.interval.high, -mean.interval.low)


@pytest.mark.parametrize("count", [5, 15])
def test_the_bootstrap_covers_a_skewed_mean(count):
    differences = torch.from_numpy(np.random.default_rng(0).gamma(2, size=(count, 100)))
    ends = paired_bootstrap(differences, 0.95)
    assert 0.9 <= coverage(ends, 2) < 1


def test_the_bootstrap_of_one_input_and_of_equal_systems():
    assert paired_bootstrap(torch.ones(1), 0.95) == Range(-math.inf, math.inf)
    assert paired_bootstrap(torch.zeros(9), 0.95) == Range(0, 0)


def test_the_bootstrap_does_not_count_repeats_as_inputs():
    first, second = estimates(3, 12)
    by_input = (first - second).value.view(4, 3).mean(1)
    assert (replace(first, repeats=3) - replace(second, repeats=3)).bootstrap() == paired_bootstrap(
        by_input, 0.95
    )


def test_refusals():
    first, second = estimates(3, 4)
    with pytest.raises(InputError, match=r"same inputs, and the shapes are \[4\] and \[\]"):
        first - second.mean()
    with pytest.raises(InputError, match="one level"):
        first - replace(second, level=0.9)
    with pytest.raises(InputError, match="not on its mean"):
        (first - second).mean().bootstrap()
    with pytest.raises(TypeError):
        first - 1
    samples = toy_samples(LOGITS[0], 3, 3)
    bleu, chrf = (expected_score(samples, samples.texts(Words()), ["sat"], each) for each in ("bleu", "chrf"))
    with pytest.raises(InputError, match="different ways"):
        bleu - chrf
