"""The model-free core, against enumeration."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toy_walks import all_gumbels
from toys import (
    SIGNIFICANCE,
    assert_follows,
    drawn,
    markov_distribution,
    markov_model,
    ordered_pair_distribution,
    random_logits,
)

from sbs_decode import stochastic_beam_search
from sbs_decode.search.noise import root_keys

# Seven tokens make blocks of 3, 3 and 1.
LOGITS = random_logits(7, scale=1.5)
MODEL = markov_model(LOGITS, max_length=3)
DISTRIBUTION = markov_distribution(LOGITS, max_length=3)
PROBABILITIES = {sequence: math.exp(log_prob) for sequence, log_prob in DISTRIBUTION.items()}


@pytest.mark.parametrize(("k", "temperature"), [(2, 1.0), (2, 0.4), (5, 1.0)])
def test_ordered_pairs_follow_sampling_without_replacement(k, temperature):
    draw = stochastic_beam_search(replace(MODEL, temperature=temperature), k, seed=0, repeats=30_000)
    distribution = markov_distribution(LOGITS, 3, temperature)
    assert {len(sequence) for sequence in distribution} == {1, 2, 3}
    assert_follows([tuple(row[:2]) for row in drawn(draw)], ordered_pair_distribution(distribution))


def test_k_of_one_is_ancestral_sampling():
    draw = stochastic_beam_search(MODEL, 1, seed=1, repeats=30_000)
    assert_follows([row[0] for row in drawn(draw)], PROBABILITIES)


def test_the_threshold_has_its_distribution():
    """Given the draws, exp(-κ) exceeds exp(-G_k) by an exponential wait at the unsampled mass's rate."""
    draw = stochastic_beam_search(MODEL, 3, seed=2, repeats=20_000)
    wait = ((-draw.threshold).exp() - (-draw.gumbels[:, -1]).exp()) * draw.log_unsampled_mass.exp()
    assert stats.kstest(wait, "expon").pvalue > SIGNIFICANCE
    assert stats.kstest(draw.gumbels[:, 0], "gumbel_r").pvalue > SIGNIFICANCE


@given(
    vocab_size=st.integers(2, 6),
    max_length=st.integers(1, 3),
    k=st.integers(1, 40),
    temperature=st.sampled_from([0.01, 0.3, 1.0]),
    seed=st.integers(-(2**63), 2**64 - 1),
)
def test_the_beam_finds_the_k_largest_gumbels(vocab_size, max_length, k, temperature, seed):
    logits = random_logits(vocab_size, seed % 100)
    logits[:, 1:].masked_fill_(logits[:, 1:] < -1, -math.inf)
    gumbels = all_gumbels(logits, max_length, temperature, root_keys(seed, 1))
    ranked = [*gumbels]
    distribution = markov_distribution(logits, max_length, temperature)

    draw = stochastic_beam_search(markov_model(logits, max_length, temperature=temperature), k, seed)
    assert drawn(draw) == [ranked[:k]]
    assert draw.valid.sum() == min(k, len(distribution))
    assert draw.log_probs[draw.valid].tolist() == pytest.approx([distribution[each] for each in ranked[:k]])
    assert draw.token_log_probs.sum(-1)[draw.valid].tolist() == pytest.approx(draw.log_probs[draw.valid])
    assert draw.truncated[draw.valid].tolist() == [each[-1] != 1 for each in ranked[:k]]
    assert draw.threshold.item() == pytest.approx(gumbels[ranked[k]] if k < len(distribution) else -math.inf)
    unsampled = torch.tensor([distribution[each] for each in ranked[k:]], dtype=torch.float64).logsumexp(0)
    assert draw.log_unsampled_mass.item() == pytest.approx(unsampled.item(), abs=1e-9)


def test_k_above_the_support_returns_the_support_and_fillers():
    draw = stochastic_beam_search(MODEL, len(DISTRIBUTION) + 3, seed=0)
    assert sorted(drawn(draw)[0]) == sorted(DISTRIBUTION)
    assert draw.valid[0].tolist() == [True] * len(DISTRIBUTION) + [False] * 3
    assert draw.lengths[0, -3:].tolist() == [0, 0, 0]
    assert draw.threshold == draw.log_unsampled_mass == -math.inf


def test_a_long_cold_search_stays_finite():
    logits = random_logits(5)
    logits[:, 1] = -math.inf
    draw = stochastic_beam_search(markov_model(logits, 1000, temperature=0.01), 6, seed=0)
    assert len(set(drawn(draw)[0])) == 6
    for values in (draw.log_probs, draw.gumbels, draw.threshold, draw.log_unsampled_mass):
        assert values.isfinite().all()


def test_the_step_sees_each_active_prefix_once_with_its_parent():
    calls = []

    def step(prefixes):
        calls.append(prefixes)
        return MODEL.step(prefixes)

    stochastic_beam_search(replace(MODEL, step=step, batch_size=2, max_length=6), 5, seed=0, repeats=10)
    assert calls[0].tokens.shape == (2, 0)
    for before, after in pairwise(calls):
        assert torch.equal(before.tokens[after.parents], after.tokens[:, :-1])
        assert torch.equal(before.inputs[after.parents], after.inputs)
        assert (after.tokens != 1).all()
        assert len(torch.cat([after.inputs[:, None], after.tokens], 1).unique(dim=0)) == len(after.inputs)
        kept_rows = after.parents[after.parents < len(after.parents)]
        assert torch.equal(after.parents[kept_rows], kept_rows)


def test_seeds():
    def run(seed, batch_size=1, repeats=1):
        return drawn(stochastic_beam_search(replace(MODEL, batch_size=batch_size), 8, seed, repeats))

    assert run([3, 4], batch_size=2) == run(3) + run(4)
    assert run([3, 4], batch_size=2, repeats=2) == run(3, repeats=2) + run(4, repeats=2)
    first, second = run(3, batch_size=2)
    assert first != second
    torch.manual_seed(0)
    unseeded = run(None)
    assert run(None) != unseeded
    torch.manual_seed(0)
    assert run(None) == unseeded


@pytest.mark.parametrize(("value", "cause"), [(-math.inf, "every token is masked"), (math.nan, "NaN")])
def test_an_undefined_step_names_its_input_and_step(value, cause):
    def step(prefixes):
        broken = (prefixes.inputs == 1) & (prefixes.tokens.shape[1] == 2)
        return MODEL.step(prefixes).masked_fill(broken[:, None], value)

    with pytest.raises(ValueError, match=f"input 1 .* step 2.*{cause}"):
        stochastic_beam_search(replace(MODEL, step=step, batch_size=2), 4, seed=0)


@pytest.mark.parametrize("k", [0, -1, 2.5, True, 10**9])
def test_a_bad_k_is_refused(k):
    with pytest.raises(ValueError, match=r"^k"):
        stochastic_beam_search(MODEL, k)
