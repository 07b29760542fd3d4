"""Large populations, logits of any magnitude, and gradients."""

import math

import numpy as np
import pytest
import torch
from design_distributions import TILLE, assert_frequencies, assert_near, enumerate_distribution, seeded
from scipy import integrate, stats

from sbs_decode.designs import (
    ConditionalPoisson,
    DrawByDraw,
    GumbelTopK,
    Pareto,
    Pivotal,
    Sampford,
    Systematic,
    inclusion_probabilities,
    log_inclusion_probabilities,
    sigmoid_topk,
)

INF = math.inf
weighted = pytest.mark.parametrize("kind", [ConditionalPoisson, DrawByDraw, GumbelTopK, Pareto])


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=seeded())


def test_sampford_draws_where_rejection_gives_up():
    p = inclusion_probabilities(range(1, 201), 60)
    samples = Sampford(p).sample([3_000], seeded())
    assert (samples.sum(-1) == 60).all()
    assert_frequencies(samples.mean(0), p, 3_000)


@pytest.mark.parametrize("kind", [ConditionalPoisson, Pivotal, Sampford, Systematic])
def test_a_large_sorted_population_is_fitted_and_drawn(kind):
    p = sigmoid_topk(2 * normal(1_500).sort().values, 500)
    design = kind.from_marginals(p)
    assert_near(design.marginals, p, 1e-9)
    assert_frequencies(design.sample([2_000], seeded()).mean(0), p, 2_000)


def test_large_conditional_poisson_equals_the_hypergeometric_distribution():
    # With two distinct odds, the first group's count has Fisher's noncentral hypergeometric distribution.
    design = ConditionalPoisson.from_logits([math.log(3)] * 600 + [0] * 900, 500)
    count = stats.nchypergeom_fisher(1_500, 600, 500, 3)
    assert_near(design.marginals[:600], count.mean() / 600, 1e-10)
    assert_near(
        design.joint_marginals[0, 1], (count.var() + count.mean() ** 2 - count.mean()) / 600 / 599, 1e-10
    )
    drawn = design.sample([4_000], seeded())[:, :600].sum(-1)
    cuts = torch.arange(270, 335, 5)
    assert_frequencies((drawn[:, None] <= cuts).double().mean(0), torch.tensor(count.cdf(cuts)), 4_000)


@pytest.mark.parametrize(("kind", "noise"), [(GumbelTopK, stats.gumbel_r), (Pareto, stats.logistic)])
@pytest.mark.parametrize("k", [1, 200, 499])
def test_large_order_designs_equal_a_binomial_tail_integral(kind, noise, k):
    # One unit leads 499 equal ones by 1.5. It is drawn if fewer than k of them beat its key.
    t = np.linspace(-30, 50, 16_001)
    expected = integrate.trapezoid(noise.pdf(t - 1.5) * stats.binom.cdf(k - 1, 499, noise.sf(t)), t)
    marginals = kind.from_logits([1.5] + [0] * 499, k).marginals
    assert_near(marginals[0], expected, 1e-11)
    assert_near(marginals.sum(), k, 1e-9)


@weighted
def test_a_common_shift_of_the_logits_changes_nothing(kind):
    design = kind(TILLE)
    shifted = kind.from_logits(design.logits - 5_000, 3)
    assert_near(shifted.marginals, design.marginals, 1e-11)
    assert torch.equal(shifted.sample([200], seeded()), design.sample([200], seeded()))


@weighted
def test_logits_far_apart_decide_all_but_the_boundary(kind):
    design = kind.from_logits(
        [[INF, -3_000, 0, -3_000, -9_000, -INF], [-1e30, 0, -1e30, -2_000, -1e30, -1e30]], 3
    )
    expected = torch.tensor([[1, 0.5, 1, 0.5, 0, 0], [0.25, 1, 0.25, 1, 0.25, 0.25]], dtype=torch.float64)
    samples = design.sample([2_000], seeded())
    assert_near(design.marginals, expected)
    assert_frequencies(samples.mean(0), expected, 2_000)
    assert_near(design.log_prob(samples[:5]).exp(), [0.5, 0.25])


def test_conditional_poisson_log_probabilities_survive_underflow():
    logits = torch.tensor([0, -1_500, -1_501, -4_000, -4_002, -INF], dtype=torch.float64)
    design, (vectors, _) = (
        ConditionalPoisson.from_logits(logits, 3),
        enumerate_distribution(ConditionalPoisson, TILLE),
    )
    log_probs = logits.where(vectors.bool(), 0).sum(-1).log_softmax(0)
    assert_near(design.log_prob(vectors), log_probs, 1e-10)
    assert_near(design.log_marginals, (log_probs[:, None] + vectors.log()).logsumexp(0), 1e-10)


def test_gumbel_log_prob_survives_underflow():
    assert_near(
        GumbelTopK.from_logits([0, -2_000, -1], 1).log_prob(torch.eye(3)[1]),
        -2_000 - math.log1p(1 / math.e),
        1e-9,
    )


@pytest.mark.parametrize("kind", [ConditionalPoisson, Pivotal, Systematic])
def test_a_wide_beam_of_improbable_candidates(kind):
    log_weights = -2_000 + normal(3, 4_000) * torch.tensor([[1], [30], [3_000]])
    log_weights[:, ::3] = -INF
    if kind is ConditionalPoisson:
        design = kind.from_logits(log_weights, 250)
    else:
        design = kind(log_inclusion_probabilities(log_weights, 250).exp())
    samples = design.sample([200], seeded())
    assert (samples.sum(-1) == 250).all()
    assert_near(design.marginals.sum(-1), 250, 1e-8)
    assert_frequencies(samples.mean(0), design.marginals, 200)


@pytest.mark.parametrize("kind", [ConditionalPoisson, GumbelTopK, Pareto])
def test_gradients_equal_finite_differences(kind):
    def outputs(free):
        design = kind.from_logits(torch.cat([torch.tensor([-INF]), free, torch.tensor([INF])]), 3)
        return design.marginals, design.joint_marginals, design.log_prob(torch.tensor([0, 1, 0, 1, 0, 1]))

    assert torch.autograd.gradcheck(outputs, normal(4).requires_grad_(), fast_mode=True)


def test_conditional_poisson_marginals_have_the_covariance_as_jacobian():
    logits = normal(60)
    design = ConditionalPoisson.from_logits(logits.requires_grad_(), 30)
    (gradient,) = torch.autograd.grad(design.marginals[7], logits)
    assert_near(gradient, design.joint_marginals[7] - design.marginals[7] * design.marginals)


@weighted
@pytest.mark.parametrize(
    ("logits", "k", "cause"),
    [
        ([0, -INF, -INF], 2, "1 have a positive"),
        ([INF, INF, 0], 1, "infinite"),
        ([0, 0], 3, "between 0 and n"),
    ],
)
def test_an_impossible_size_is_named(kind, logits, k, cause):
    with pytest.raises(ValueError, match=cause):
        kind.from_logits(logits, k)
