from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import drawn, markov_model, padded_batch, random_logits, tiny_llama, tiny_t5

from sbs_decode import sample, stochastic_beam_search
from sbs_decode.core.noise import root_keys
from sbs_decode.core.sequence_model import SequenceModelEngine
from sbs_decode.strategies.continuing import continue_search
from sbs_decode.strategies.look_ahead import look_ahead_search
from sbs_decode.strategies.stochastic_beam import traced_search


def with_look_ahead(model, k, seed, repeats=1):
    return look_ahead_search(SequenceModelEngine(model), root_keys(seed, model.batch_size, repeats), k)


def assert_same(first, second, tolerance=1e-9):
    assert drawn(first) == drawn(second)
    for name in ("log_probs", "gumbels", "threshold", "log_unsampled_mass", "token_log_probs", "truncated"):
        torch.testing.assert_close(getattr(first, name), getattr(second, name), atol=tolerance, rtol=0)


def recorded(model):
    """The model, and a list that gains the number of rows of each of its searches."""
    searches = []

    def step(prefixes):
        if prefixes.tokens.shape[1] == 0:
            searches.append(0)
        searches[-1] += len(prefixes.inputs)
        return model.step(prefixes)

    return replace(model, step=step), searches


@given(
    vocab_size=st.integers(2, 30),
    max_length=st.integers(1, 12),
    temperature=st.sampled_from([0.02, 0.3, 1.0, 5.0]),
    repeats=st.integers(1, 2),
    seed=st.integers(0, 1000),
)
def test_it_draws_what_the_plain_search_draws(vocab_size, max_length, temperature, repeats, seed):
    model = markov_model(random_logits(vocab_size, seed), max_length, batch_size=3, temperature=temperature)
    watched, searches = recorded(model)
    assert_same(with_look_ahead(watched, 50, seed, repeats), stochastic_beam_search(model, 50, seed, repeats))
    assert len(searches) == 2  # after a pilot, and never thrown away


def test_it_runs_fewer_rows_when_sequences_branch_late():
    logits = random_logits(30)
    logits[:, 1] = -torch.inf
    model = markov_model(logits, max_length=30, temperature=0.05)
    (pruned_model, pruned_rows), (plain_model, plain_rows) = recorded(model), recorded(model)
    with_look_ahead(pruned_model, 200, seed=0)
    stochastic_beam_search(plain_model, 200, seed=0)
    assert sum(pruned_rows) < 0.85 * sum(plain_rows)


def test_a_misled_pilot_costs_time_but_not_exactness():
    model = markov_model(random_logits(10), max_length=8, temperature=0.1)
    watched, searches = recorded(model)

    def flatter_for_the_pilot(prefixes):
        return watched.step(prefixes) * (0.1 if len(searches) == 1 else 1)

    assert_same(
        with_look_ahead(replace(model, step=flatter_for_the_pilot), 200, seed=0),
        stochastic_beam_search(model, 200, seed=0),
    )
    assert len(searches) == 3


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
@pytest.mark.parametrize("prompt_length", [3, 70])
def test_a_transformers_model_can_be_searched_twice(build, prompt_length):
    model = build(vocab_size=20)
    inputs = padded_batch(model, [[2, 3], [4 + i % 9 for i in range(prompt_length)]])
    settings = {"k": 64, "seed": 0, "temperature": 0.3, "max_new_tokens": 10}
    plain = sample(model, **inputs, **settings, strategy=traced_search, use_cache=False)
    assert_same(sample(model, **inputs, **settings), plain, tolerance=1e-3)


@given(
    vocab_size=st.integers(2, 12),
    max_length=st.integers(1, 10),
    temperature=st.sampled_from([0.005, 0.3, 1.0]),
    k=st.sampled_from([1, 3, 50]),
    additions=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    seed=st.integers(0, 1000),
)
def test_continuing_equals_one_search_and_runs_only_the_new_rows(
    vocab_size, max_length, temperature, k, additions, seed
):
    model = markov_model(random_logits(vocab_size, seed), max_length, batch_size=3, temperature=temperature)
    seeds, (watched, searches) = [seed, seed, 0], recorded(model)
    draw = with_look_ahead(model, k, seeds, repeats=2)
    for n in additions:
        k += n
        draw = continue_search(SequenceModelEngine(watched), draw, [n] * len(draw.valid), 1e-9)
        assert_same(draw, stochastic_beam_search(model, k, seeds, repeats=2))
        assert searches[-1] <= 6 * n * max_length
