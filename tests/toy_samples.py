"""Samples of toy models, and checks of estimates against enumeration."""

import math
from dataclasses import replace

import torch
from toys import drawn, markov_model

from sbs_decode import Samples, stochastic_beam_search
from sbs_decode.estimators.intervals import Distances, Range


def toy_samples(logits, max_length, k, repeats=1, temperature=1.0, seed=0):
    model = markov_model(logits, max_length, temperature=temperature)
    return Samples.from_draw(stochastic_beam_search(model, k, seed, repeats))


def sample_of(log_probs, log_unsampled_mass):
    """A sample of one input with these probabilities, for what reads no token."""
    log_probs, log_mass = log_probs.double()[None], log_unsampled_mass.double()[None]
    return Samples(
        sequences=torch.zeros(log_probs.shape[1], 1),
        log_probs=log_probs,
        valid=log_probs > -math.inf,
        threshold=log_mass,
        log_unsampled_mass=log_mass,
        settings={},
    )


def values_of(function, samples):
    """`function` of each row's tokens, `[B, k]`, with NaN for fillers."""
    k = samples.valid.shape[1]
    rows = [[*map(function, row)] + [math.nan] * (k - len(row)) for row in drawn(samples)]
    return torch.tensor(rows, dtype=torch.float64)


def expectation(function, distribution):
    return sum(math.exp(log_prob) * function(sequence) for sequence, log_prob in distribution.items())


def z_scores(estimates, truth):
    """How many standard errors the mean of independent `estimates` `[n, ...]` lies from the truth."""
    return (estimates.mean(0) - truth).abs() / (estimates.std(0) / len(estimates) ** 0.5 + 1e-12)


def assert_unbiased(estimates, truth):
    assert z_scores(estimates, truth).max() < 4


def coverage(interval, truth):
    """The share of intervals `[n, ...]` that hold the truth, for the entry that does worst."""
    return ((interval.low - 1e-12 <= truth) & (truth <= interval.high + 1e-12)).double().mean(0).min()


def means_of(estimate, count):
    """The means of many separate groups of `count` inputs, side by side."""

    def regroup(field):
        return field.unflatten(0, (count, -1))

    return replace(
        estimate,
        value=regroup(estimate.value),
        stderr=None if estimate.stderr is None else regroup(estimate.stderr),
        bounds=Range(*map(regroup, estimate.bounds)),
        distances=Distances(*map(regroup, estimate.distances)),
        input_keys=None,
    ).mean()


class Words:
    """A tokenizer in which tokens 2 and 3 spell the same word."""

    def decode(self, ids, skip_special_tokens):
        return " ".join(["the cat", None, "sat down", "sat down"][token] for token in ids if token != 1)


def text(sequence):
    return Words().decode(sequence, True)
