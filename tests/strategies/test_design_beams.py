"""The conditional Poisson and systematic beams, against enumeration and the plain designs."""

import math
from collections import Counter
from dataclasses import replace
from itertools import combinations

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from toys import (
    EOS,
    SIGNIFICANCE,
    assert_follows,
    assert_rescores,
    drawn,
    markov_distribution,
    markov_model,
    model_distribution,
    padded_batch,
    random_logits,
    tiny_llama,
    tiny_t5,
)

import sbs_decode
from sbs_decode import SequenceModel
from sbs_decode.designs import ConditionalPoisson, Systematic, log_inclusion_probabilities
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies import STRATEGIES
from sbs_decode.strategies.design_beams import conditional_poisson, policy

POISSON, SYSTEMATIC = "conditional_poisson_beam", "systematic_beam"
both_beams = pytest.mark.parametrize("strategy", [POISSON, SYSTEMATIC])


def run(strategy, model, k, seed, repeats):
    return STRATEGIES[strategy](engine_of(model), root_keys(seed, model.batch_size, repeats), k)


def plain_design(strategy, log_probs, log_weights, k):
    """One step's design over all its candidates, and their log inclusion probabilities."""
    if strategy == POISSON:
        design = ConditionalPoisson.from_logits(log_probs - (-log_probs.expm1()).log(), k)
        return design, design.log_marginals
    log_marginals = log_inclusion_probabilities(log_weights, k)
    return Systematic(log_marginals.exp()), log_marginals


def plain_runs(strategy, table, k, steps, beam=(((), 0.0, 0.0),), chance=1.0):
    """Every run of the search: its chance, and its beam as (tokens, log p, log weight) in prefix order."""
    if steps == 0:
        return [(chance, beam)]
    candidates = [each for each in beam if each[0][-1:] == (EOS,)]
    for tokens, log_prob, log_weight in set(beam) - set(candidates):
        for token, step in enumerate(table[tokens[-1] if tokens else -1].tolist()):
            candidates.append(((*tokens, token), log_prob + step, log_weight + step))
    candidates.sort()
    size = min(k, len(candidates))
    logs = torch.tensor([each[1:] for each in candidates], dtype=torch.float64)
    design, log_marginals = plain_design(strategy, *logs.T, size)
    survivors = [
        (*each[:2], each[2] - pi) for each, pi in zip(candidates, log_marginals.tolist(), strict=True)
    ]
    sets = list(combinations(range(len(candidates)), size))
    chances = design.log_prob(torch.zeros(len(sets), len(candidates)).scatter(1, torch.tensor(sets), 1)).exp()
    return [
        run
        for units, p in zip(sets, chances.tolist(), strict=True)
        if p > 1e-12
        for run in plain_runs(strategy, table, k, steps - 1, [survivors[i] for i in units], chance * p)
    ]


def assert_unbiased(samples, distribution):
    """The mean weight of each likely sequence, and of the others together, is its probability."""
    likely = {
        tokens: i for i, tokens in enumerate(t for t in distribution if distribution[t] > math.log(0.01))
    }
    k = samples.valid.shape[1]
    cells = [
        [likely.get(tokens, len(likely)) for tokens in row] + [0] * (k - len(row)) for row in drawn(samples)
    ]
    weights = torch.zeros(len(cells), len(likely) + 1, dtype=torch.float64)
    weights.scatter_add_(1, torch.tensor(cells), samples.log_weights.exp())
    expected = [math.exp(distribution[tokens]) for tokens in likely]
    errors = weights.mean(0) - torch.tensor([*expected, 1 - sum(expected)], dtype=torch.float64)
    margin = norm.isf(SIGNIFICANCE / 2 / len(errors)) * weights.std(0) / math.sqrt(len(weights))
    assert (errors.abs() <= margin + 1e-6).all()


@both_beams
@pytest.mark.parametrize(("vocab_size", "k", "steps"), [(5, 1, 3), (5, 3, 2), (3, 2, 3), (3, 4, 3)])
def test_sets_and_their_weights_follow_the_design(strategy, vocab_size, k, steps):
    def outcome(sequences, log_weights):
        return tuple((tokens, round(w, 3)) for tokens, w in zip(sequences, log_weights, strict=True))

    logits, distribution = random_logits(vocab_size, seed=k), Counter()
    for chance, beam in plain_runs(strategy, logits.log_softmax(-1), k, steps):
        sequences, _, log_weights = zip(*beam, strict=True)
        distribution[outcome(sequences, log_weights)] += chance
    assert sum(distribution.values()) == pytest.approx(1)
    draw = run(strategy, markov_model(logits, steps), k, 0, 8000)
    assert_follows([*map(outcome, drawn(draw), draw.log_weights.tolist())], distribution)


@pytest.mark.parametrize(
    ("probs", "k"), [([0.45, 0.25, 0.15, 0.1, 0.05], 1), ([0.3, 0.14, 0.13, 0.12, 0.11, 0.1, 0.05, 0.05], 2)]
)
def test_light_candidates_have_their_exact_odds(monkeypatch, probs, k):
    """With most candidates counted as light, collisions and thinning are common enough to see."""

    class CoarseSplit(conditional_poisson.Split):
        def __init__(self, candidates, size, fraction):
            super().__init__(candidates, size, 0.99)

    monkeypatch.setattr(conditional_poisson, "Split", CoarseSplit)
    table = torch.tensor([probs], dtype=torch.float64).log()
    distribution = {tuple(each[0] for each in beam): p for p, beam in plain_runs(POISSON, table, k, 1)}
    draw = run(POISSON, markov_model(table, 1), k, 0, 15_000)
    assert_follows([tuple(row) for row in drawn(draw)], distribution)


def zipf_model(vocab_size, exponent, max_length):
    """Float32 logits that fall as a power of the rank, in an order that depends on the last token."""
    ranks = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))

    def step(prefixes):
        shifted = (torch.arange(vocab_size) + 7 * prefixes.tokens[:, -1:].sum(1, keepdim=True)) % vocab_size
        return -exponent * ranks[shifted].log1p()

    return SequenceModel(step, lambda prefixes: prefixes.inputs < 0, max_length)


@both_beams
@pytest.mark.parametrize(("exponent", "k"), [(0.0, 3), (0.5, 1), (1.0, 8), (2.0, 20), (12.0, 8)])
def test_weights_equal_those_of_the_design_on_a_whole_large_vocabulary(strategy, exponent, k):
    vocab_size = 4001
    model = zipf_model(vocab_size, exponent, 2)
    first, second = (run(strategy, replace(model, max_length=n), k, 0, 1) for n in (1, 2))
    tokens = first.tokens[0]
    steps = model.step(sbs_decode.Prefixes(tokens, tokens, tokens)).double().log_softmax(-1)
    log_probs, log_weights = ((logs.T + steps).flatten() for logs in (first.log_probs, first.log_weights))
    design, log_marginals = plain_design(strategy, log_probs, log_weights, k)

    units = torch.searchsorted(tokens[:, 0], second.tokens[0, :, 0].contiguous()) * vocab_size
    units += second.tokens[0, :, 1]
    assert design.log_prob(torch.zeros_like(log_probs).scatter(0, units, 1)) > -math.inf
    torch.testing.assert_close(second.log_weights[0], (log_weights - log_marginals)[units], atol=1e-6, rtol=0)


@both_beams
def test_every_part_of_a_large_vocabulary_is_drawn_as_often_as_the_design_says(strategy):
    vocab_size, k, repeats = 4001, 4, 2000
    logits = -1.4 * torch.arange(vocab_size).log1p().double()
    _, log_marginals = plain_design(strategy, *[logits.log_softmax(0)] * 2, k)
    tokens = run(strategy, markov_model(logits[None], 1), k, 0, repeats).tokens[..., 0]
    one_each = tokens[range(repeats), torch.arange(repeats) % k]
    octaves = torch.arange(1, vocab_size + 1).log2().long()
    distribution = octaves.bincount(log_marginals.exp() / k)
    assert_follows(octaves[one_each].tolist(), dict(enumerate(distribution.tolist())))


@both_beams
@pytest.mark.parametrize("k", [1, 4])
def test_weights_are_unbiased_for_sequences_of_mixed_lengths(strategy, k):
    logits = random_logits(7, scale=1.5)
    draw = run(strategy, markov_model(logits, 3, temperature=0.8), k, 1, 8000)
    assert draw.lengths.unique().tolist() == [1, 2, 3]
    assert_unbiased(draw, markov_distribution(logits, 3, 0.8))


@both_beams
@given(
    vocab_size=st.integers(2, 6),
    max_length=st.integers(1, 3),
    k=st.integers(1, 40),
    temperature=st.sampled_from([1e-4, 0.01, 0.3, 1.0, 1e6]),
    seed=st.integers(0, 99),
)
def test_rows_are_distinct_and_fill_the_beam(strategy, vocab_size, max_length, k, temperature, seed):
    logits = random_logits(vocab_size, seed)
    logits[:, 1:].masked_fill_(logits[:, 1:] < -1, -math.inf)
    distribution = markov_distribution(logits, max_length, temperature)
    draw = run(strategy, markov_model(logits, max_length, temperature=temperature), k, seed, 2)
    size = min(k, len(distribution))
    assert draw.valid.tolist() == [[True] * size + [False] * (k - size)] * 2
    assert torch.equal(draw.log_weights.isfinite(), draw.valid)
    for sequences, log_probs in zip(drawn(draw), draw.log_probs.tolist(), strict=True):
        assert sequences == sorted(set(sequences))
        assert log_probs[:size] == pytest.approx([distribution[tokens] for tokens in sequences], abs=1e-9)
    if k >= len(distribution):
        torch.testing.assert_close(draw.log_weights, draw.log_probs, atol=1e-9, rtol=0)
    if strategy == SYSTEMATIC:
        assert draw.log_weights.exp().sum(1).tolist() == pytest.approx([1, 1])


@both_beams
@pytest.mark.parametrize("mask", [-1e9, -1e20, torch.finfo(torch.float32).min])
def test_tokens_masked_by_a_finite_number_displace_no_others(strategy, mask):
    logits = random_logits(6).float()
    logits[:, 2:] = mask
    draw = run(strategy, markov_model(logits, 3), 9, 0, 2)
    assert draw.log_weights.exp().sum(1).tolist() == pytest.approx([1, 1])


@both_beams
def test_beside_a_probability_that_rounds_to_one_the_rest_keep_their_proportions(strategy):
    shares = torch.tensor([0.5, 0.3, 0.2], dtype=torch.float64)
    logits = torch.cat([torch.zeros(1), shares.log() - 2000])
    draw = run(strategy, markov_model(logits[None], 1), 2, 0, 3000)
    assert (draw.log_probs[:, 0] == 0).all()
    assert_follows(draw.tokens[:, 1, 0].tolist(), dict(enumerate(shares.tolist(), 1)))
    torch.testing.assert_close(draw.log_weights, torch.tensor([0, -2000]).double().expand(3000, 2))
    alone = run(strategy, markov_model(logits[None], 1), 1, 0, 1)
    assert (alone.tokens.item(), alone.log_weights.item()) == (0, pytest.approx(0))


@both_beams
def test_long_sequences_keep_exact_weights(strategy):
    """All sequences are equally likely, so each of the k weighs 1/k."""
    logits = torch.zeros(1, 30_000)
    model = SequenceModel(lambda rows: logits.expand(len(rows.inputs), -1), lambda rows: rows.inputs < 0, 100)
    draw = run(strategy, model, 3, 0, 1)
    assert (draw.log_probs < -1000).all()
    assert len(set(drawn(draw)[0])) == 3
    assert draw.log_weights[0].exp().tolist() == pytest.approx([1 / 3] * 3)


@both_beams
def test_searches_do_not_depend_on_how_they_are_chunked(strategy, monkeypatch):
    model = zipf_model(2000, 1.3, 4)
    together = run(strategy, model, 6, 0, 10)
    monkeypatch.setattr(policy, "_BLOCKS_PER_CHUNK", 1)
    apart = run(strategy, model, 6, 0, 10)
    assert drawn(apart) == drawn(together)
    torch.testing.assert_close(apart.log_weights, together.log_weights)


@both_beams
@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_an_input_gives_the_same_alone_and_in_a_batch(strategy, build):
    model, prompts, seeds = build(vocab_size=12), [[2, 3], [2, 4, 5, 6, 7, 8, 9], [5]], [7, 8, 9]
    settings = {"k": 4, "repeats": 2, "strategy": strategy, "max_new_tokens": 6}
    batch = sbs_decode.sample(model, **padded_batch(model, prompts), seed=seeds, **settings)
    assert_rescores(model, [prompt for prompt in prompts for _ in range(2)], batch)
    for i, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True)):
        alone = sbs_decode.sample(model, **padded_batch(model, [prompt]), seed=[seed], **settings)
        assert drawn(alone) == drawn(batch)[2 * i : 2 * i + 2]
        assert drawn(alone)[0] != drawn(alone)[1]
        torch.testing.assert_close(alone.weights(), batch.weights()[2 * i : 2 * i + 2], atol=0, rtol=1e-4)


@both_beams
def test_sample_estimates_without_bias(strategy):
    model, prompt = tiny_llama(), [2, 3, 4]
    samples = sbs_decode.sample(
        model, **padded_batch(model, [prompt]), k=3, seed=0, repeats=4000, strategy=strategy, max_new_tokens=3
    )
    distribution = model_distribution(model, prompt, 3)
    assert_unbiased(samples, distribution)
    estimates = samples.estimate(samples.lengths, "importance").value
    mean_length = sum(len(tokens) * math.exp(log_prob) for tokens, log_prob in distribution.items())
    assert abs(estimates.mean() - mean_length) < 3.3 * estimates.std() / math.sqrt(len(estimates))


@both_beams
def test_generate_gives_own_weights_and_refuses_the_gumbel_methods(strategy):
    sbs_decode.install()
    model = tiny_t5()
    settings = padded_batch(model, [[2, 3], [4]]) | {"strategy": strategy, "seed": 0, "max_new_tokens": 4}
    samples = model.generate(**settings, num_beams=3, return_dict_in_generate=True)
    assert torch.equal(model.generate(**settings, num_beams=3), samples.sequences)
    assert torch.equal(
        samples.weights("importance"), sbs_decode.sample(model, **settings, k=3).log_weights.exp()
    )
    assert samples.weights("normalized").sum(1).tolist() == pytest.approx([1, 1])
    assert samples.gumbels is samples.threshold is samples.log_unsampled_mass is None
    for refused in (
        lambda: samples.estimate(samples.lengths, "unordered_set"),
        lambda: samples.head(2),
    ):
        with pytest.raises(ValueError, match="Gumbel threshold"):
            refused()
