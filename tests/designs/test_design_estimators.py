"""The Horvitz-Thompson estimator and its variance estimates."""

import math

import pytest
import torch
from design_distributions import TILLE, assert_near, enumerate_distribution, seeded

from sbs_decode import designs
from sbs_decode.designs import horvitz_thompson, horvitz_thompson_variance

VALUES = [2.0, -1.0, 4.0, 3.0, 9.0, 5.0]


@pytest.mark.parametrize(
    "kind", [designs.ConditionalPoisson, designs.GumbelTopK, designs.Pareto, designs.Sampford]
)
def test_total_and_variance_are_unbiased(kind):
    design, (samples, chances) = kind(TILLE), enumerate_distribution(kind, TILLE)
    totals = horvitz_thompson(design, samples, VALUES)
    assert_near(chances @ totals, sum(VALUES), 1e-10)
    variance = chances @ (totals - sum(VALUES)) ** 2
    assert_near(chances @ horvitz_thompson_variance(design, samples, VALUES), variance, 1e-9)


def test_both_variances_are_the_textbook_one_under_equal_probabilities():
    design, sample = designs.Sampford([0.5] * 6), torch.tensor([1, 0, 1, 0, 1, 0])
    values = [2, math.nan, 4, math.nan, 9, math.nan]  # unsampled values are unknown
    assert_near(horvitz_thompson(design, sample, values), 30)
    for method in "sen_yates_grundy", "deville":
        assert_near(horvitz_thompson_variance(design, sample, values, method), 6**2 * 0.5 * 13 / 3, 1e-10)


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        (designs.ConditionalPoisson, 4),
        (designs.GumbelTopK, 4),
        (designs.Pareto, 4),
        (designs.Sampford, 4),
        (designs.Systematic, 8),
        (designs.Pivotal, 8),
    ],
)
def test_a_few_samples_get_the_variance_that_all_pairs_give(kind, size):
    weights = 2 + torch.rand(2, 12, generator=seeded(), dtype=torch.float64)
    weights[0, 3] = weights[1, 7] = 0
    design, values = kind(designs.inclusion_probabilities(weights, size)), torch.arange(12.0)
    samples = design.sample([100], seeded())
    from_all_pairs = horvitz_thompson_variance(design, samples, values)
    for few in (0, slice(2)):
        assert_near(horvitz_thompson_variance(design, samples[few], values), from_all_pairs[few], 1e-8)


@pytest.mark.parametrize("kind", [designs.ConditionalPoisson, designs.Sampford, designs.Systematic])
def test_a_large_population_needs_only_the_sampled_pairs(kind):
    n, k = 100_000, 10
    design, values = kind(torch.full((n,), k / n, dtype=torch.float64)), torch.rand(n, generator=seeded())
    sample = design.sample((), seeded())
    if kind is designs.Systematic:
        with pytest.raises(ValueError, match="never drawn together"):
            horvitz_thompson_variance(design, sample, values)
    else:
        textbook = n * (n - k) * values[sample.bool()].double().var().item() / k
        assert horvitz_thompson_variance(design, sample, values).item() == pytest.approx(textbook, rel=1e-6)


def test_deville_is_nearly_unbiased_without_joints():
    weights, values = 0.5 + torch.rand(2, 60, generator=seeded())
    design = designs.Brewer(designs.inclusion_probabilities(weights, 20))
    samples = design.sample([10_000], seeded())
    estimated = horvitz_thompson_variance(design, samples, values, "deville").mean()
    assert estimated / horvitz_thompson(design, samples, values).var() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("design", "method", "error", "cause"),
    [
        (designs.Systematic(TILLE), "sen_yates_grundy", ValueError, "never drawn together"),
        (designs.Sampford([1] + [0.2] * 5), "sen_yates_grundy", ValueError, "never drawn together"),
        (designs.Pareto([1 / 6] * 6), "sen_yates_grundy", ValueError, "never drawn together"),
        (designs.Brewer(TILLE), "sen_yates_grundy", NotImplementedError, "deville"),
        (designs.Sampford([1 / 6] * 6), "deville", ValueError, "two drawn units"),
        (designs.Sampford(TILLE), "jackknife", ValueError, "jackknife"),
        (designs.Sampford([0.5] * 4), "deville", ValueError, "values must have shape"),
    ],
)
def test_an_impossible_variance_estimate_is_refused(design, method, error, cause):
    with pytest.raises(error, match=cause):
        horvitz_thompson_variance(design, design.sample(), VALUES, method)
