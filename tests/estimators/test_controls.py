"""Control variates for any function."""

import math
from dataclasses import replace

import pytest
import torch
from tiny_commands import tiny_tokenizer
from toy_samples import assert_unbiased, coverage, expectation, toy_samples, values_of
from toys import EOS, markov_distribution, padded_batch, random_logits, tiny_llama

from sbs_decode import sample
from sbs_decode.errors import InputError

LOGITS, LENGTH = random_logits(4, seed=3), 4
DISTRIBUTION = markov_distribution(LOGITS, LENGTH)


def score(tokens):
    return len(tokens) ** 2 + (tokens[0] == 2)


@pytest.mark.parametrize("method", [None, "importance"])
@pytest.mark.parametrize("coefficients", [None, 5.0])
def test_a_known_mean_gives_less_error_and_no_bias(method, coefficients):
    samples = toy_samples(LOGITS, LENGTH, k=3, repeats=4000)
    values, truth = values_of(score, samples), expectation(score, DISTRIBUTION)
    control = {"controls": samples.lengths, "control_means": expectation(len, DISTRIBUTION)}
    estimate = samples.estimate(values, method, bounds=(1, 17), coefficients=coefficients, **control)
    assert_unbiased(estimate.value, truth)
    assert coverage(estimate.interval, truth) >= 0.92
    if method is None:
        assert samples.estimate(values).value.var() > 5 * estimate.value.var()
        assert 0.8 < estimate.stderr.square().mean() / estimate.value.var() < 1.2


def test_coefficients_from_a_single_other_repeat_leave_no_bias():
    """Fitting on a sample's own rows as well would show most with so few."""
    samples = toy_samples(LOGITS, LENGTH, k=6, repeats=3000)
    samples = replace(samples, inputs_digest=torch.arange(3000) // 2)
    values = values_of(lambda tokens: math.exp(-DISTRIBUTION[tokens] / 2), samples)
    estimate = samples.estimate(values, controls=samples.free_controls())
    assert_unbiased(
        estimate.value, expectation(lambda tokens: math.exp(-DISTRIBUTION[tokens] / 2), DISTRIBUTION)
    )


def test_a_copy_of_a_sample_is_not_another_sample():
    samples = toy_samples(LOGITS, LENGTH, k=4, repeats=3)
    twice = samples.select([0, 0])
    estimate = twice.estimate(twice.lengths, controls=twice.free_controls())
    assert torch.equal(estimate.value, twice.estimate(twice.lengths).value)


def test_vectors_fillers_and_collinear_controls():
    samples = toy_samples(LOGITS, LENGTH, k=5, repeats=50).cut([5] * 49 + [3])
    lengths, mean = values_of(len, samples), expectation(len, DISTRIBUTION)
    controls = torch.stack([lengths, 1e6 * lengths, 0 * lengths], -1)
    values = torch.stack([lengths, 3 - 2 * lengths], -1)
    estimate = samples.estimate(values, controls=controls, control_means=[mean, 1e6 * mean, 0])
    torch.testing.assert_close(estimate.value, values.new_tensor([mean, 3 - 2 * mean]).expand(50, 2))


def test_the_free_controls_have_mean_zero():
    model = tiny_llama()
    settings = {"k": 3, "seed": 0, "max_new_tokens": 4, "repeats": 2000, "temperature": 0.8}
    inputs = padded_batch(model, [[2, 3]])
    samples = sample(model, **inputs, **settings, references=[""], tokenizer=tiny_tokenizer())
    controls = samples.free_controls()
    assert controls.shape == (2000, 3, 2)
    assert_unbiased(samples.estimate(controls).value, 0)
    has_ended = (samples.tokens == EOS).any(-1)
    plain, estimate = samples.estimate(has_ended), samples.estimate(has_ended, controls=controls)
    assert plain.value.var() > 2 * estimate.value.var()
    assert sample(model, **inputs, **settings | {"repeats": 1}).free_controls().shape == (1, 3, 1)


@pytest.mark.parametrize(
    ("repeats", "arguments", "message"),
    [
        (1, {}, "pass `coefficients`"),
        (2, {"target": torch.full((2, 3), -9.0)}, "under a `target`"),
        (2, {"control_means": [1, 2, 3]}, r"control_means must be finite and broadcast to \[2, 1\]"),
        (2, {"coefficients": math.nan}, "coefficients must be finite"),
        (2, {"controls": torch.full((2, 3), math.inf)}, "controls must be finite"),
        (2, {"controls": None, "coefficients": 1}, "pass `controls` too"),
    ],
)
def test_refusals(repeats, arguments, message):
    samples = toy_samples(LOGITS, LENGTH, k=3, repeats=repeats)
    with pytest.raises(InputError, match=message):
        samples.estimate(samples.lengths, **{"controls": samples.free_controls()} | arguments)
