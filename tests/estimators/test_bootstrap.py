import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from toy_samples import coverage, toy_samples, values_of
from toys import random_logits

from sbs_decode.errors import InputError
from sbs_decode.estimators import bootstrap
from sbs_decode.estimators.bootstrap import bootstrap_interval
from sbs_decode.estimators.corpus import CorpusMetric
from sbs_decode.estimators.intervals import Range


@pytest.fixture(autouse=True)
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(bootstrap, "_MOST_RESAMPLES", 1000)


@pytest.mark.parametrize("count", [5, 15])
def test_it_covers_a_skewed_mean(count):
    values = torch.from_numpy(np.random.default_rng(0).gamma(2, size=(count, 200)))
    assert 0.9 <= coverage(bootstrap_interval(values, 0.95), 2) < 1


@pytest.mark.parametrize("accuracy", [0.01, 0.06, 0.5, 0.98])
@pytest.mark.parametrize("count", [10, 50])
def test_it_covers_an_accuracy_however_rare_the_exceptions(accuracy, count):
    values = torch.from_numpy(np.random.default_rng(0).random((count, 300)) < accuracy).double()
    low, high = bootstrap_interval(values, 0.95, limits=(0, 1))
    assert coverage(Range(low, high), accuracy) >= 0.9
    assert (high - low).max() < 2.1 / count**0.5


def test_it_covers_the_mean_over_inputs_that_differ_and_are_sampled():
    """Each input has one of four temperatures, and so one of four true values."""
    logits, rng = random_logits(4, seed=1), np.random.default_rng(0)

    def has_a_two(samples):
        return samples.estimate(values_of(lambda tokens: 2 in tokens, samples).nan_to_num(0), bounds=(0, 1))

    temperatures = (0.2, 0.5, 1, 4)
    truth = np.mean([float(has_a_two(toy_samples(logits, 3, 50, 1, each)).value) for each in temperatures])
    pool = [has_a_two(toy_samples(logits, 3, 2, 1000, each, seed)) for seed, each in enumerate(temperatures)]
    joined = type(pool[0]).cat(pool)
    chosen = joined.value[rng.integers(4000, size=(30, 200))]
    ends = replace(joined, value=chosen, input_keys=None).bootstrap()
    assert 0.91 <= coverage(ends, truth) <= 0.99


def test_it_covers_corpus_bleu():
    rng, metric = np.random.default_rng(0), CorpusMetric("bleu")

    def counts():
        words = rng.integers(50, size=rng.integers(5, 30))
        output = np.where(rng.random(len(words)) < rng.uniform(0.4, 1), words, 99)[: rng.integers(4, 40)]
        text, reference = (" ".join(map(str, each)) for each in (output, words))
        return metric.expected_counts([text], torch.ones(1).double(), [reference])

    population = torch.stack([counts() for _ in range(500)])
    corpora = [metric.linearized(population[rng.integers(500, size=40)]) for _ in range(200)]
    ends = bootstrap_interval(torch.stack(corpora, 1), 0.95, limits=(0, 100))
    assert 0.9 <= coverage(ends, metric.score(population.sum(0))) <= 0.99


def test_one_input_and_equal_values():
    assert bootstrap_interval(torch.ones(1), 0.95) == Range(-math.inf, math.inf)
    assert bootstrap_interval(torch.zeros(9), 0.95) == Range(0, 0)


def test_repeats_are_not_inputs_and_a_mean_has_none():
    samples = toy_samples(random_logits(4), 5, 3, 12)
    estimate = replace(samples.estimate(samples.lengths.clone()), input_keys=torch.arange(12) // 3 + 1)
    assert estimate.bootstrap() == bootstrap_interval(estimate.value.view(4, 3).mean(1), 0.95)
    with pytest.raises(InputError, match="not on its mean"):
        estimate.mean().bootstrap()
