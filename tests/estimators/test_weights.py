import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_samples import sample_of, toy_samples
from toys import markov_model, random_logits

from sbs_decode import Samples, stochastic_beam_search

METHODS = ["unordered_set", "importance", "normalized"]


def probability_of_set(probs, rest):
    """The chance that draws without replacement begin with `probs` in any order, with `rest` left over."""
    return sum(
        math.prod(p / (rest + sum(order[i:])) for i, p in enumerate(order))
        for order in itertools.permutations(probs)
    )


def weights_by_permutations(probs, rest):
    whole = probability_of_set(probs, rest)
    return [p * probability_of_set(probs[:i] + probs[i + 1 :], rest) / whole for i, p in enumerate(probs)]


@given(st.lists(st.floats(-40, 0), min_size=2, max_size=7))
def test_unordered_set_weights_equal_the_sum_over_permutations(logits):
    log_probs = torch.tensor(logits, dtype=torch.float64).log_softmax(0)
    *probs, rest = log_probs.exp().tolist()
    weights = sample_of(log_probs[:-1], log_probs[-1]).weights()
    assert weights[0].tolist() == pytest.approx(weights_by_permutations(probs, rest), rel=1e-9, abs=0)


@pytest.mark.parametrize("temperature", [0.05, 0.1, 0.3, 1.0])
def test_unordered_set_weights_sum_to_one(temperature):
    samples = toy_samples(random_logits(30), 12, k=1000, repeats=3, temperature=temperature)
    for k in (1, 2, 3, 6, 30, 200, 1000):
        assert (samples.head(k).weights().sum(1) - 1).abs().max() < 1e-9


@pytest.mark.parametrize("k", [1, 2, 1000])
def test_equal_probabilities_get_equal_weights_whatever_is_left(k):
    """Ties make the integrand as sharp as it gets: all k factors rise at one point."""
    for log_ratio in [-3000, *range(-40, 41, 2), 3000]:
        log_probs = torch.tensor([log_ratio] * k + [0], dtype=torch.float64).log_softmax(0)
        weights = sample_of(log_probs[:k], log_probs[k]).weights()
        assert (weights * k - 1).abs().max() < 1e-9


def test_importance_weights_follow_the_paper():
    samples = toy_samples(random_logits(4), 3, k=5, repeats=20)
    inclusion = 1 - (-(samples.log_probs - samples.threshold[:, None]).exp()).exp()
    expected = samples.log_probs.exp() / inclusion
    torch.testing.assert_close(samples.weights("importance"), expected)
    torch.testing.assert_close(samples.weights("normalized"), expected / expected.sum(1, keepdim=True))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("k", [7, 10])
def test_the_whole_support_is_weighted_by_its_probabilities(method, k):
    samples = toy_samples(random_logits(3), 2, k=k)
    assert samples.valid.sum() == 7
    torch.testing.assert_close(samples.weights(method), samples.log_probs.exp(), rtol=1e-12, atol=0)


def test_sequences_below_minus_1000_are_weighted_as_in_monte_carlo():
    logits = random_logits(60, scale=0.1)
    logits[:, 1] = -math.inf
    samples = toy_samples(logits, 260, k=4, repeats=2)
    assert samples.log_probs.max() < -1000
    quarters = torch.full((2, 4), 0.25, dtype=torch.float64)
    torch.testing.assert_close(samples.weights(), quarters)
    torch.testing.assert_close(samples.weights("normalized"), quarters)
    torch.testing.assert_close(samples.weights("importance"), samples.threshold.exp()[:, None] + 0 * quarters)
    values = samples.tokens[..., 0].double()
    torch.testing.assert_close(samples.estimate(values).stderr, values.std(1) / 2)
    assert samples.reinforce_coefficients(values).isfinite().all()
    assert samples.entropy().value.tolist() == pytest.approx([260 * math.log(59)] * 2, rel=0.01)


def test_a_target_far_more_probable_than_the_sampled_distribution_does_not_overflow():
    samples = sample_of(torch.tensor([0.0, -2000.0]), torch.tensor(-2100.0))
    estimate = samples.estimate([[1.0, 3.0]], target=torch.tensor([[0.5, 0.5]]).log(), bounds=(0, 4))
    assert estimate.value.item() == pytest.approx(2)
    assert [end.item() for end in estimate.interval] == pytest.approx([2, 2])


@given(k=st.integers(1, 9), extra=st.integers(0, 9), seed=st.integers(0, 99), vocab_size=st.integers(2, 4))
def test_the_head_is_what_a_smaller_search_returns(k, extra, seed, vocab_size):
    model = markov_model(random_logits(vocab_size, seed), 3, batch_size=2)
    prompts = torch.tensor([[7, 8], [9, 9]])
    small, large = (
        Samples.from_draw(stochastic_beam_search(model, n, seed), prompts) for n in (k, k + extra)
    )
    head = large.head(k)
    assert head.keys() == small.keys()
    for name in head.keys() - {"settings", "trail"}:
        torch.testing.assert_close(head[name], small[name])


@pytest.mark.parametrize(("count", "message"), [(0, "at least 1"), (4, "4 rows from a sample of 3")])
def test_a_head_must_fit(count, message):
    with pytest.raises(ValueError, match=message):
        toy_samples(random_logits(4), 3, k=3).head(count)
