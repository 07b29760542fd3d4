import itertools
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from toy_samples import (
    assert_unbiased,
    coverage,
    expectation,
    sample_of,
    toy_samples,
    values_of,
    z_scores,
)
from toys import EOS, markov_distribution, random_logits

from sbs_decode import Estimate
from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import OutOfReach
from sbs_decode.estimators.weights import beam_search_estimate, monte_carlo_estimate

LOGITS = random_logits(4)
DISTRIBUTION = markov_distribution(LOGITS, 3)
TRUTH = expectation(sum, DISTRIBUTION)
ENTROPY = -expectation(DISTRIBUTION.get, DISTRIBUTION)
UNBIASED = ["unordered_set", "importance"]
METHODS = [*UNBIASED, "normalized"]


@pytest.fixture(scope="module")
def many():
    samples = toy_samples(LOGITS, 3, k=6, repeats=6400)
    return samples, values_of(sum, samples)


@pytest.mark.parametrize(("method", "k"), [("unordered_set", 1), *itertools.product(UNBIASED, [3, 6])])
def test_estimates_are_unbiased(many, method, k):
    head, values = many[0].head(k), many[1][:, :k]
    assert_unbiased(head.estimate(values, method).value, TRUTH)
    for estimator in ("stepwise", "surprisal"):
        assert_unbiased(head.entropy(method, estimator=estimator).value, ENTROPY)


def test_normalized_and_unweighted_means_are_biased(many):
    samples, values = many
    assert z_scores(samples.head(3).estimate(values[:, :3], "normalized").value, TRUTH) > 5
    assert z_scores(values.mean(1), TRUTH) > 50


@pytest.mark.parametrize("k", [2, 3, 4])
@pytest.mark.parametrize("reweighted", [False, True])
def test_the_unordered_set_estimate_and_its_variance_are_exactly_unbiased(k, reweighted):
    probs = torch.tensor([0.6, 0.25, 0.1, 0.04, 0.01], dtype=torch.float64)
    values = torch.tensor([3.0, -1.0, 4.0, 1.0, 50.0], dtype=torch.float64)
    target = probs.flip(0) if reweighted else probs
    truth = target @ values
    moments = torch.zeros(3, dtype=torch.float64)
    for rows in map(list, itertools.permutations(range(5), k)):
        chance = (probs[rows] / (1 - probs[rows].cumsum(0) + probs[rows])).prod()
        sample = sample_of(probs[rows].log(), (1 - probs[rows].sum()).log())
        estimate = sample.estimate(values[rows], target=target[rows].log() if reweighted else None)
        moments += chance * torch.cat([estimate.value, (estimate.value - truth) ** 2, estimate.stderr**2])
    mean, variance, estimated_variance = moments.tolist()
    assert mean == pytest.approx(float(truth), rel=1e-9)
    assert estimated_variance == pytest.approx(variance, rel=1e-6)


def test_the_importance_variance_is_unbiased(many):
    estimate = many[0].estimate(many[1], "importance")
    assert_unbiased(estimate.stderr**2 - (estimate.value - TRUTH) ** 2, 0)


def test_stepwise_entropy_has_under_half_the_squared_error_of_the_papers(many):
    ours, papers = many[0].entropy(), many[0].entropy("normalized", estimator="surprisal")
    assert (ours.value - ENTROPY).square().mean() < (papers.value - ENTROPY).square().mean() / 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [len(DISTRIBUTION), len(DISTRIBUTION) + 3])
def test_the_whole_support_gives_the_exact_answer(method, k):
    samples = toy_samples(LOGITS, 3, k)
    for estimate, truth in [
        (samples.estimate(values_of(sum, samples), method), TRUTH),
        (samples.entropy(method), ENTROPY),
        (samples.entropy(method, estimator="surprisal"), ENTROPY),
    ]:
        ends = [estimate.value, *estimate.interval, *estimate.bounds]
        assert torch.cat(ends).tolist() == pytest.approx([truth] * 5)
        assert estimate.stderr == 0
        assert estimate.covered_mass.item() == pytest.approx(1)


def test_one_draw_says_nothing_of_the_spread(many):
    head, values = many[0].head(1), many[1][:, :1]
    estimate = head.estimate(values, bounds=(0, 9))
    torch.testing.assert_close(estimate.value, values[:, 0])
    assert estimate.stderr.isposinf().all()
    torch.testing.assert_close(estimate.interval, estimate.bounds)
    assert head.estimate(values).interval.low.isneginf().all()


def test_certain_bounds_always_hold_and_are_as_wide_as_the_unsampled_mass(many):
    samples, values = many
    estimate = samples.estimate(values, bounds=(0, 9))
    assert coverage(estimate.bounds, TRUTH) == 1
    torch.testing.assert_close(estimate.bounds.high - estimate.bounds.low, 9 * (1 - estimate.covered_mass))


def test_a_higher_level_widens_the_interval():
    samples = toy_samples(LOGITS, 5, k=10)
    narrow, wide = (samples.estimate(samples.lengths, level=level).interval for level in (0.5, 0.99))
    assert wide.low < narrow.low < narrow.high < wide.high


@pytest.mark.parametrize("method", METHODS)
def test_vectors_are_estimated_entry_by_entry(method):
    samples = toy_samples(LOGITS, 3, k=4, repeats=3)
    values = torch.rand(3, 4, 2, 5, generator=torch.Generator().manual_seed(0))
    whole, entry = (samples.estimate(each, method, bounds=(0, 1)) for each in (values, values[..., 1, 3]))
    for got, expected in zip(
        (whole.value, whole.stderr, *whole.interval),
        (entry.value, entry.stderr, *entry.interval),
        strict=True,
    ):
        torch.testing.assert_close(got[:, 1, 3], expected)


@pytest.mark.parametrize("method", UNBIASED)
def test_reweighting_to_another_temperature_is_unbiased(many, method):
    samples, values = many
    distribution = markov_distribution(LOGITS, 3, temperature=0.7)
    estimate = samples.estimate(values, method, target=values_of(distribution.get, samples), bounds=(0, 9))
    assert_unbiased(estimate.value, expectation(sum, distribution))
    assert coverage(estimate.bounds, expectation(sum, distribution)) == 1


def test_a_target_that_rescore_found_out_of_reach_is_refused():
    samples = toy_samples(LOGITS, 3, k=2, repeats=3)
    target = (samples.log_probs - 1).as_subclass(OutOfReach)
    target.reason = "top_k=2 cut tokens that the target keeps"
    for call in (samples.weights, partial(samples.estimate, samples.lengths)):
        with pytest.raises(InputError, match=r"mass where the sampled distribution has none.*top_k=2"):
            call(target=target)
    for part, its_target in [
        (samples.select([2]), target[2:]),
        (samples.to("cpu").head(1), target[:, :1]),
        (samples.cat([samples.select(0), samples.select(2)]), target[::2]),
    ]:
        with pytest.raises(InputError, match="top_k=2"):
            part.weights(target=its_target)
        assert part.weights(target=part.log_probs - 1).isfinite().all()


@pytest.mark.parametrize("method", METHODS)
def test_a_target_with_mass_beyond_the_whole_support_is_refused(method):
    samples = toy_samples(LOGITS, 3, k=len(DISTRIBUTION))
    with pytest.raises(InputError, match=r"input 0 .* probability of only 0\.99"):
        samples.weights(method, target=samples.log_probs - 0.01)
    for rounded in (samples.log_probs - 1e-5, samples.log_probs + 0.01, samples.log_probs.bfloat16()):
        assert samples.weights(method, target=rounded).sum().item() == pytest.approx(1, abs=0.01)


def test_an_estimate_tells_the_truncated_mass(many):
    samples, values = many
    estimate = samples.estimate(values)
    truth = expectation(lambda tokens: tokens[-1] != EOS, DISTRIBUTION)
    assert_unbiased(estimate.truncated_mass, truth)
    assert Estimate.cat([estimate, estimate]).mean().truncated_mass.item() == pytest.approx(truth, abs=0.01)
    assert toy_samples(LOGITS, 3, k=len(DISTRIBUTION)).entropy().truncated_mass.item() == pytest.approx(truth)


def test_baselines(many):
    assert_unbiased(monte_carlo_estimate(many[1][:, 0].reshape(-1, 10)), TRUTH)
    log_probs, values = torch.tensor([[0.5, 0.25, 0.0]]).log(), [[2.0, 8.0, math.nan]]
    assert beam_search_estimate(log_probs, values).item() == pytest.approx(3)
    assert beam_search_estimate(log_probs.double() - 2000, values, normalize=True).item() == pytest.approx(4)


def test_a_strategy_with_its_own_weights():
    samples = toy_samples(LOGITS, 3, k=2)
    weights = torch.tensor([[0.5, 1.5]], dtype=torch.float64)
    own = replace(samples, gumbels=None, threshold=None, log_unsampled_mass=None, log_weights=weights.log())
    estimate = own.estimate([[4, 8]], bounds=(0, 9))
    probs = samples.log_probs.exp()
    shares = (weights - probs) / (weights - probs).sum()
    torch.testing.assert_close(own.weights(), probs + (1 - probs.sum()) * shares)
    assert own.estimate([[4, 8]], "importance").value.item() == pytest.approx(14)
    assert own.estimate([[4, 8]], "normalized").value.item() == pytest.approx(7)
    assert estimate.stderr is estimate.interval is estimate.mean().interval is None
    torch.testing.assert_close(estimate.bounds, samples.estimate([[4, 8]], bounds=(0, 9)).bounds)
    for refused in (
        lambda: own.weights("unordered_set"),
        lambda: own.head(1),
        lambda: own.reinforce_coefficients([[4, 8]]),
    ):
        with pytest.raises(ValueError, match="needs the Gumbel threshold"):
            refused()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"values": [1, 2, 3]}, r"one entry per row, as \[1, 2\] or flat, got \[3\]"),
        ({"values": [1, math.nan]}, "must be finite"),
        ({"bounds": (0, 1)}, "run from 1.0 to 2.0, outside"),
        ({"bounds": (3, 0)}, "bounds must be"),
        ({"method": "mean"}, "unknown method 'mean'"),
        ({"level": 95}, "between 0 and 1"),
        ({"target": [0.5, 0.5]}, "must hold log-probabilities"),
        ({"target": [-math.inf] * 2, "method": "normalized"}, "no row of input 0 has any weight"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        toy_samples(LOGITS, 3, k=2).estimate(**{"values": [1, 2]} | arguments)
