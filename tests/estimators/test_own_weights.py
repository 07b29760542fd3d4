"""Estimates from the strategies that weight their own draws."""

import pytest
import torch
from toy_samples import assert_unbiased
from toys import model_distribution, padded_batch, tiny_llama

import sbs_decode
from sbs_decode.errors import InputError

MODEL, PROMPT = tiny_llama(), [2, 3, 4]


def draw(strategy, **settings):
    return sbs_decode.sample(MODEL, **padded_batch(MODEL, [PROMPT]), seed=0, strategy=strategy, **settings)


def test_the_conditional_poisson_default_stays_among_the_rows_values():
    samples = draw("conditional_poisson_beam", k=4, repeats=40, min_new_tokens=15, max_new_tokens=20)
    estimate = samples.estimate(samples.lengths)
    assert ((estimate.value > 15) & (estimate.value < 20 + 1e-9)).all()
    assert samples.estimate(samples.lengths, "importance").value.median() < 10


def test_the_conditional_poisson_default_has_far_less_error_than_its_unbiased_weights():
    samples = draw("conditional_poisson_beam", k=5, repeats=1000, max_new_tokens=3)
    distribution = model_distribution(MODEL, PROMPT, 3)
    truth = sum(len(tokens) * torch.tensor(log_prob).exp() for tokens, log_prob in distribution.items())
    default, unbiased = (samples.estimate(samples.lengths, method) for method in (None, "importance"))
    assert_unbiased(unbiased.value, truth)
    assert (default.value - truth).square().mean() < (unbiased.value - truth).square().mean() / 5
    assert ((default.bounds.low - 1e-9 < default.value) & (default.value < default.bounds.high + 1e-9)).all()


@pytest.mark.parametrize("temperature", [0.01, 1.0])
def test_the_systematic_default_is_its_unbiased_weights(temperature):
    samples = draw("systematic_beam", k=4, repeats=20, max_new_tokens=6, temperature=temperature)
    torch.testing.assert_close(samples.weights(), samples.weights("importance"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("strategy", ["conditional_poisson_beam", "systematic_beam"])
def test_fillers_show_that_the_support_is_whole(strategy):
    samples = draw(strategy, k=8, max_new_tokens=1)
    torch.testing.assert_close(samples.weights(), samples.log_probs.exp())
    assert samples.estimate(samples.tokens[..., 0]).bounds.high.isfinite().all()
    with pytest.raises(InputError, match="has none"):
        samples.weights(target=samples.log_probs - 1)
