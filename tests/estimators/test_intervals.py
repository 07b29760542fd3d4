"""Coverage and width of 95% intervals, on a seeded grid of models that can be enumerated.

A width is given as a multiple of the ideal one, which is 3.92 true standard deviations of the estimate.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, hypergeom
from toy_samples import coverage, expectation, means_of, sample_of, toy_samples, values_of
from toys import EOS, markov_distribution, markov_model, random_logits

from sbs_decode import Estimate, Samples
from sbs_decode.estimators.conditional import ConditionalWeighting
from sbs_decode.estimators.intervals import Range, binomial_limit
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies import STRATEGIES

SIZES = [2, 3, 5, 10, 20]
REPEATS = 1500
RANKS = torch.arange(1, 301, dtype=torch.float64)
LOGITS = {
    "flat": 0 * RANKS,
    "zipf": -RANKS.log(),
    "steep": -2 * RANKS.log(),
    "geometric": -0.7 * RANKS,
    "two and a tail": -11.0 * (RANKS > 2),
}
# The fewer the outcomes that hold the unsampled mass, the nearer the interval has to stay to the bounds.
# In the geometric model they are one or two, and only the unsampled mass caps the width.
WIDEST = {"flat": 1.45, "zipf": 1.45, "steep": 1.8, "geometric": math.inf, "two and a tail": 2.1}
SCATTER = torch.rand(300, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
FUNCTIONS = torch.stack(
    [
        *(top >= RANKS for top in (1, 3, 30)),
        *(share > SCATTER for share in (0.01, 0.05, 0.15, 0.3, 0.5)),
        SCATTER,
        SCATTER**8,  # a heavy tail
        (0.3 + 0.1 * SCATTER).where(SCATTER > 0.1, 1),  # close together, but for a few outliers
        RANKS.log() / math.log(300),  # largest on the rarest outcomes
    ],
    1,
).double()


@cache
def one_step_samples(model, k=SIZES[-1], repeats=REPEATS):
    return toy_samples(LOGITS[model].double()[None], 1, k, repeats, seed=list(LOGITS).index(model))


def estimate_on(samples, target=None, method=None, functions=FUNCTIONS, bounds=(0, 1)):
    outcomes = samples.tokens[..., 0]
    target = None if target is None else target[outcomes]
    return samples.estimate(functions[outcomes], method, bounds=bounds, target=target)


def log_probs(model, temperature=1.0):
    return (LOGITS[model].double() / temperature).log_softmax(0)


def widths(estimate):
    return (estimate.interval.high - estimate.interval.low).mean(0)


def relative_width(estimate):
    """The median over the functions."""
    return (widths(estimate) / (3.92 * estimate.value.std(0))).median()


@pytest.mark.parametrize("k", SIZES)
@pytest.mark.parametrize("model", LOGITS)
def test_bounded_functions_are_covered_alone_and_in_a_mean(model, k):
    estimate, truth = estimate_on(one_step_samples(model).head(k)), log_probs(model).exp() @ FUNCTIONS
    for each in (estimate, means_of(estimate, 3)):
        assert coverage(each.interval, truth) > 0.92
        assert relative_width(each) < WIDEST[model]
    assert (widths(estimate) <= (1 - estimate.covered_mass).mean() + 1e-12).all()
    assert (estimate.interval.low < estimate.interval.high).all()


def test_the_median_width_from_ten_rows_up_is_near_the_ideal():
    estimates = [estimate_on(one_step_samples(model).head(k)) for model in LOGITS for k in (10, 20)]
    assert torch.cat([widths(each) / (3.92 * each.value.std(0)) for each in estimates]).median() < 1.4


@pytest.mark.parametrize("method", [None, "normalized", "importance"])
@pytest.mark.parametrize("temperature", [1.0, 0.6, 2.0])
@pytest.mark.parametrize("k", [2, 5, 20])
def test_every_method_covers_under_a_target(method, temperature, k):
    target = log_probs("zipf", temperature)
    estimate = estimate_on(one_step_samples("zipf").head(k), target, method)
    assert coverage(estimate.interval, target.exp() @ FUNCTIONS) > 0.92
    assert coverage(means_of(estimate, 5).interval, target.exp() @ FUNCTIONS) > 0.92
    assert widths(estimate).median() < {2: 0.95, 5: 0.8, 20: 0.5}[k]
    assert (estimate.interval.low < estimate.interval.high).all()


@pytest.mark.parametrize(("k", "temperature", "widest"), [(20, None, 0.02), (5, 2.0, 0.15)])
def test_the_mean_of_normalized_estimates_allows_for_their_bias(k, temperature, widest):
    target = log_probs("zipf", temperature or 1.0)
    top_three, truth = FUNCTIONS[:, 1], target[:3].exp().sum()
    samples = one_step_samples("zipf", k, 8000)
    mean = means_of(estimate_on(samples, temperature and target, "normalized", top_three), 200)
    assert coverage(mean.interval, truth) >= 0.9
    assert widths(mean) < widest
    assert coverage(Range(mean.value - 1.96 * mean.stderr, mean.value + 1.96 * mean.stderr), truth) < 0.85


def test_a_mean_allows_for_a_tail_that_no_input_drew():
    estimate = estimate_on(one_step_samples("two and a tail").head(2), functions=RANKS > 2)
    mean, truth = means_of(estimate, 30), log_probs("two and a tail")[2:].exp().sum()
    assert (mean.value == 0).double().mean() > 0.5
    assert coverage(mean.interval, truth) >= 0.9


def test_a_mean_over_unlike_inputs_covers_and_narrows():
    parts = [estimate_on(one_step_samples(model).head(5)) for model in LOGITS]
    truth = torch.stack([log_probs(model).exp() @ FUNCTIONS for model in LOGITS]).mean(0)
    joined = Estimate.cat(parts)
    assert coverage(means_of(joined, 5).interval, truth) > 0.92
    assert coverage(means_of(joined, 25).interval, truth) > 0.9
    assert relative_width(means_of(joined, 25)) < 1.4
    mean = parts[0].mean()
    torch.testing.assert_close(mean.stderr, parts[0].value.std(0) / REPEATS**0.5, rtol=0.15, atol=0)


@pytest.mark.parametrize("expected_hits", [1, 3, 4, 10])
@pytest.mark.parametrize("spread", [0.01, 0.15])
def test_a_mean_covers_a_rare_extreme_among_ordinary_noise_and_nears_the_ideal(expected_hits, spread):
    """In 50 samples of 10 rare outcomes, a value of 1 is expected only so many times."""
    generator, share = torch.Generator().manual_seed(0), expected_hits / 500
    is_hit = torch.rand(50, 10, 1000, generator=generator) < share
    values = (0.3 + spread * (torch.rand(50, 10, 1000, generator=generator) - 0.5) * 12**0.5).where(
        ~is_hit, 1
    )
    sample = toy_samples(torch.zeros(1, 5000), 1, k=10, repeats=50)
    mean = sample.estimate(values, bounds=(0, 1)).mean()
    assert coverage(mean.interval, 0.3 + 0.7 * share) >= 0.95
    if spread == 0.15:
        assert widths(mean) < 1.1 * 3.92 * mean.value.std()


def test_inputs_on_which_the_function_is_constant_lend_a_mean_no_certainty():
    few, many = toy_samples(torch.zeros(1, 3), 1, k=2, repeats=300), one_step_samples("flat").head(2)
    varying, constant = few.estimate(few.tokens[..., 0] > 0), many.estimate(many.tokens[..., 0] < 0)
    assert coverage(means_of(Estimate.cat([varying, constant]), 6).interval, 2 / 3 / 6) > 0.92


@pytest.mark.parametrize("k", [2, 3, 4, 5, 8, 20])
def test_every_share_of_equal_outcomes_is_covered(k):
    """Coverage is saw-toothed in the share, so here it is computed exactly for all of them."""
    for n in (k + 1, 3 * k, 150, 400):
        sample = sample_of(torch.full((k,), -math.log(n)), torch.tensor(math.log(1 - k / n)))
        low, high = sample.estimate(torch.arange(k)[None, :, None] < torch.arange(k + 1)).interval
        marked = np.arange(n + 1)[:, None]
        covers = (low.numpy() - 1e-6 <= marked / n) & (marked / n <= high.numpy() + 1e-6)
        assert (hypergeom.pmf(np.arange(k + 1), n, marked, k) * covers).sum(1).min() > 0.93


@pytest.mark.parametrize("k", SIZES)
def test_an_end_without_a_limit_is_infinite_and_the_other_covers(k):
    samples = one_step_samples("zipf").head(k)
    pareto = SCATTER**-0.9
    estimate = estimate_on(samples, functions=pareto, bounds=(0, math.inf))
    assert coverage(estimate.interval, log_probs("zipf").exp() @ pareto) > 0.95
    assert estimate.interval.high.isposinf().all()
    assert estimate.interval.low.median() > (1 if k >= 10 else 0)
    for method in (None, "normalized"):
        unbounded = estimate_on(samples, method=method, functions=pareto, bounds=None)
        for each in (unbounded, unbounded.mean()):
            assert each.interval.low.isneginf().all()
            assert each.interval.high.isposinf().all()


@pytest.mark.parametrize("k", SIZES)
def test_mass_that_the_sample_cannot_reach_stays_inside_the_interval(k):
    reachable = toy_samples(LOGITS["zipf"][None, :30], 1, k, repeats=300)
    estimate, truth = estimate_on(reachable, log_probs("zipf")), log_probs("zipf").exp() @ FUNCTIONS
    assert coverage(estimate.interval, truth) > 0.95
    assert coverage(estimate.mean().interval, truth) == 1


@pytest.mark.parametrize("share", [0.15, 0.5, 1])
@pytest.mark.parametrize("model", LOGITS)
def test_a_conditional_estimate_and_its_acceptance_are_covered(model, share):
    is_valid = torch.rand(300, generator=torch.Generator().manual_seed(5)) < share
    probs = log_probs(model).exp() * is_valid
    for k in (2, 20):
        samples = replace(one_step_samples(model).head(k), settings={"conditional": True})
        outcomes = samples.tokens[..., 0]
        weighting = ConditionalWeighting(samples, is_valid[outcomes], None)
        estimate = weighting.estimate(FUNCTIONS[outcomes], (0, 1))
        for each, truth in [
            (estimate, probs @ FUNCTIONS / probs.sum()),
            (weighting.acceptance(), probs.sum()),
        ]:
            assert coverage(each.interval, truth) > 0.92
            if not each.value.isnan().any():
                assert coverage(means_of(each, 30).interval, truth) > 0.92


LONG = 24


def rare_long_branch(share):
    """Forty outputs of two tokens, and with probability `share` coin flips up to the length limit."""
    logits = torch.full((45, 44), -math.inf, dtype=torch.float64)
    logits[-1, 4:], logits[-1, 2] = math.log((1 - share) / 40), math.log(share)
    logits[2:4, 2:4], logits[4:-1, EOS] = 0, 0
    entropy = -(1 - share) * math.log((1 - share) / 40) + share * ((LONG - 1) * math.log(2) - math.log(share))
    return logits, 2 + share * (LONG - 2), entropy


@pytest.mark.parametrize("share", [0.01, 0.1, 0.3])
def test_length_and_entropy_are_covered_and_finite_despite_a_rare_long_branch(share):
    logits, length, entropy = rare_long_branch(share)
    largest = toy_samples(logits, LONG, SIZES[-1], repeats=300)
    for k in SIZES:
        samples = largest.head(k)
        for estimate, truth, span in [
            (samples.estimate(samples.lengths), length, LONG),
            (samples.entropy(), entropy, LONG * math.log(44)),
            (samples.entropy(estimator="surprisal"), entropy, LONG * math.log(44)),
            (samples.entropy(bounds=(0, 20)), entropy, 20),
        ]:
            assert coverage(estimate.interval, truth) > 0.92
            assert coverage(means_of(estimate, 3).interval, truth) > 0.9
            assert widths(estimate) < span * min(0.95, 2 / k**0.5)


@pytest.mark.parametrize("temperature", [0.3, 1.0])
def test_length_and_entropy_of_a_chain_are_covered(temperature):
    distribution = markov_distribution(random_logits(4), 5, temperature)
    largest = toy_samples(random_logits(4), 5, SIZES[-1], repeats=500, temperature=temperature)
    for samples in map(largest.head, SIZES):
        assert coverage(samples.estimate(samples.lengths).interval, expectation(len, distribution)) > 0.92
        assert coverage(samples.entropy().interval, -expectation(distribution.get, distribution)) > 0.92


@pytest.mark.parametrize("falses", [torch.zeros(1, 2, dtype=bool), np.zeros(2, bool), [[False, np.False_]]])
def test_booleans_lie_between_0_and_1(falses):
    estimate = sample_of(torch.tensor([0.5, 0.3]).log(), torch.tensor(0.2).log()).estimate(falses)
    assert [end.item() for end in estimate.interval] == pytest.approx([0, 0.2], abs=0.01)


def test_numbers_that_only_look_like_booleans_or_lengths_get_no_range():
    samples = toy_samples(random_logits(4), 3, k=2)
    for values in ([0, 1], samples.lengths.clone()):
        assert samples.estimate(values).interval.high.isposinf().all()


@given(
    st.lists(st.tuples(st.floats(-800, 0), st.floats(-800, 0), st.booleans()), min_size=2, max_size=6),
    st.sampled_from([None, "normalized", "importance"]),
    st.booleans(),
)
def test_an_interval_has_width_and_lies_in_the_range(outcomes, method, is_reweighted):
    logits, target_logits, flags = zip(*outcomes, strict=True)
    own, target = torch.tensor([logits, target_logits], dtype=torch.float64).log_softmax(1)
    sample = sample_of(own[:-1], own[-1])
    # A sequence far rarer than the rest is not drawn, and its ratio to the target could overflow.
    target = target.minimum(own + 50)[:-1] if is_reweighted else None
    estimate = sample.estimate(flags[:-1], method, target=target)
    for each in (estimate, estimate.mean()):
        assert 0 <= each.bounds.low <= each.interval.low < each.interval.high <= each.bounds.high <= 1


def test_the_beta_quantile_is_close_to_scipys():
    a, b = torch.cartesian_prod(torch.tensor([3.2, 8, 40, 3000]), torch.tensor([0.8, 2, 30, 1e5])).double().T
    trials = a + b - 1
    np.testing.assert_allclose(
        binomial_limit((a - 0.2) / trials, trials, 1.96), beta.ppf(0.025, a, b), rtol=0.04
    )


def test_an_estimate_prints_its_interval_and_stays_short():
    samples = toy_samples(torch.zeros(3, 3), 3, k=4, repeats=100)
    estimate = samples.estimate(samples.lengths)
    mean = estimate.mean()
    low, high = mean.interval
    assert repr(mean).startswith(
        f"Estimate(value={mean.value:.4g}, interval=({low:.4g}, {high:.4g}), stderr="
    )
    assert "distances" not in repr(mean)
    assert len(repr(estimate)) < 600


def systematic_samples(logits, length, k):
    draw = STRATEGIES["systematic_beam"](engine_of(markov_model(logits, length)), root_keys(0, 1, 1500), k)
    return Samples.from_draw(draw, settings={"strategy": "systematic_beam"})


def assert_covers_alone_and_in_means(estimate, truth):
    assert estimate.stderr is None
    for each in (estimate, *(means_of(estimate, count) for count in (2, 5, 15))):
        assert coverage(each.interval, truth) >= 0.9


@pytest.mark.parametrize("k", [2, 20])
@pytest.mark.parametrize("model", LOGITS)
def test_the_systematic_beam_covers_in_one_step(model, k):
    estimate = estimate_on(systematic_samples(LOGITS[model].double()[None], 1, k))
    assert_covers_alone_and_in_means(estimate, log_probs(model).exp() @ FUNCTIONS)


@pytest.mark.parametrize("k", [3, 10])
def test_the_systematic_beam_covers_on_sequences(k):
    logits = random_logits(4)
    samples, distribution = systematic_samples(logits, 6, k), markov_distribution(logits, 6)
    for function in (lambda s: len(s) / 6, lambda s: s[0] == 2, lambda s: s[-1] == 3):
        estimate = samples.estimate(values_of(function, samples), bounds=(0, 1))
        assert_covers_alone_and_in_means(estimate, expectation(function, distribution))
        mean = estimate.mean()
        assert 0.9 < (mean.interval.high - mean.interval.low) / (3.92 * mean.stderr) < 1.4


def test_the_differences_between_inputs_are_no_noise_of_the_systematic_beam():
    samples = systematic_samples(torch.zeros(1, 9), 1, 2)
    values = (samples.tokens[..., 0] > 4) + 10.0 * (torch.arange(1500) // 500)[:, None]
    estimate = Samples.from_draw(samples, settings={"repeats": 500}).estimate(values)
    assert estimate.mean().stderr.item() == pytest.approx(
        estimate.value[:500].std().item() / 1500**0.5, rel=0.1
    )


def test_the_systematic_beam_covers_where_all_rows_toss_the_same_coin():
    samples = systematic_samples(torch.tensor([0, 0, 1.0, 1.0]).log().expand(5, 4), 6, 8)
    estimate = samples.estimate(samples.tokens[..., -1] == 3)
    assert set(estimate.value.round(decimals=6).tolist()) == {0, 1}
    assert_covers_alone_and_in_means(estimate, 0.5)
    assert means_of(estimate, 15).stderr.square().mean().item() == pytest.approx(0.25 / 15, rel=0.05)
