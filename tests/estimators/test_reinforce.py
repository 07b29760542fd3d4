import pytest
import torch
from toy_samples import assert_unbiased, toy_samples, values_of
from toys import drawn, markov_distribution, random_logits

LOGITS = random_logits(3)
SEQUENCES = list(markov_distribution(LOGITS, 3))


def reward(sequence):
    return 10.0 + sum(sequence)


def log_probs(logits):
    table = logits.log_softmax(-1)
    return torch.stack([table[[-1, *tokens[:-1]], list(tokens)].sum() for tokens in SEQUENCES])


SCORES = torch.func.jacrev(log_probs)(LOGITS).flatten(1)
REWARDS = torch.tensor([*map(reward, SEQUENCES)], dtype=torch.float64)
GRADIENT = torch.func.grad(lambda logits: log_probs(logits).exp() @ REWARDS)(LOGITS).flatten()


def gradients(samples, coefficients):
    rows = values_of(SEQUENCES.index, samples).nan_to_num().long()
    return (coefficients[..., None] * SCORES[rows]).sum(1)


@pytest.mark.parametrize(
    ("method", "k"), [("unordered_set", 1), ("unordered_set", 2), ("unordered_set", 5), ("importance", 6)]
)
def test_the_gradient_is_unbiased(method, k):
    samples = toy_samples(LOGITS, 3, k, repeats=4000)
    coefficients = samples.reinforce_coefficients(values_of(reward, samples), method)
    assert_unbiased(gradients(samples, coefficients), GRADIENT)


@pytest.mark.parametrize("method", ["unordered_set", "importance"])
def test_the_whole_support_gives_the_exact_gradient(method):
    samples = toy_samples(LOGITS, 3, len(SEQUENCES) + 2)
    assert len(drawn(samples)[0]) == len(SEQUENCES)
    coefficients = samples.reinforce_coefficients(values_of(reward, samples), method)
    assert not coefficients[~samples.valid].any()
    torch.testing.assert_close(gradients(samples, coefficients)[0], GRADIENT)


def test_the_baseline_removes_most_of_the_variance():
    samples = toy_samples(LOGITS, 3, 4, repeats=500)
    rewards = values_of(reward, samples)
    with_baseline = gradients(samples, samples.reinforce_coefficients(rewards)).var(0).sum()
    assert with_baseline < gradients(samples, samples.weights() * rewards).var(0).sum() / 10


def test_biased_weights_and_vector_rewards_are_refused():
    samples = toy_samples(LOGITS, 3, 2)
    with pytest.raises(ValueError, match="needs unbiased weights"):
        samples.reinforce_coefficients([1, 2], "normalized")
    with pytest.raises(ValueError, match="one number per row"):
        samples.reinforce_coefficients(torch.ones(1, 2, 3))
