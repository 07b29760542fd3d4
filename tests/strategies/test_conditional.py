"""The conditional search, against enumeration."""

import math
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_samples import assert_unbiased, coverage, values_of
from toys import (
    EOS,
    assert_follows,
    drawn,
    markov_distribution,
    markov_model,
    ordered_pair_distribution,
    random_logits,
)

from sbs_decode import stochastic_beam_search
from sbs_decode.errors import InputError, SearchBudgetError, UndefinedDistributionError
from sbs_decode.search import expansion
from sbs_decode.search.distinct import Selection
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.search.tree import Tree
from sbs_decode.strategies.distinct import tally_for
from sbs_decode.strategies.stochastic_beam import draw_keys

LOGITS, LENGTH = random_logits(4, seed=3, scale=0.8), 4


def is_valid(tokens):
    return 0 in tokens and tokens[-1] != 2 and (3, 3) not in pairwise(tokens)


DISTRIBUTION = {
    tokens: log_prob for tokens, log_prob in markov_distribution(LOGITS, LENGTH).items() if is_valid(tokens)
}
TOTAL = sum(map(math.exp, DISTRIBUTION.values()))


class Rules:
    """No token 3 after another, and no EOS before a 0. The last rule shows only at the end."""

    def start(self, index):
        return ()

    def advance(self, state, token):
        return (*state, token)

    def allowed(self, states, vocab_size):
        mask = torch.ones(len(states), vocab_size, dtype=torch.bool)
        mask[:, 3] = torch.tensor([state[-1:] != (3,) for state in states])
        mask[:, EOS] = torch.tensor([0 in state for state in states])
        return mask

    def is_complete(self, state):
        return is_valid(state)


def spell(tokens):
    return "".join("a_bbcd"[token] for token in tokens if token != EOS)


def zeros(tokens):
    return tokens.count(0)


def condition(k, repeats=1, seed=0, model=None, rules=None, budget=None, **options):
    engine = replace(engine_of(model or markov_model(LOGITS, LENGTH)), constraint=rules or Rules())
    tally = tally_for(Selection(**options), lambda _, tokens: spell(tokens), [k] * repeats, repeats, True)
    return draw_keys(Tree(engine, root_keys(seed, 1, repeats)), tally, budget).by_key()


@pytest.mark.slow
@pytest.mark.parametrize(("distinct_by", "key"), [("tokens", tuple), ("text", spell)])
def test_ordered_pairs_follow_the_conditional_distribution(distinct_by, key):
    distribution = defaultdict(float)
    for tokens, log_prob in DISTRIBUTION.items():
        distribution[key(tokens)] += math.exp(log_prob) / TOTAL
    samples = condition(2, 3000, distinct_by=distinct_by)
    pairs = [tuple(map(key, rows)) for rows in drawn(samples)]
    assert_follows(pairs, ordered_pair_distribution({name: math.log(p) for name, p in distribution.items()}))
    assert_follows([first for first, _ in pairs], distribution)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"distinct_by": "text"}, {"distinct_by": len, "max_draws": 4}])
def test_unnormalised_weights_are_unbiased_and_intervals_hold(options):
    samples = condition(3, 1500, **options)
    assert samples.capped.any() == ("max_draws" in options)
    acceptance, draws = samples.acceptance, samples.draws
    estimate = draws.estimate(values_of(zeros, draws), bounds=(1, 4))
    truth = sum(math.exp(log_prob) * zeros(tokens) for tokens, log_prob in DISTRIBUTION.items())
    assert_unbiased(acceptance.value, TOTAL)
    assert_unbiased(acceptance.value * estimate.value, truth)
    assert coverage(acceptance.interval, TOTAL) > 0.93
    assert coverage(estimate.interval, truth / TOTAL) > 0.93
    assert coverage(acceptance.bounds, TOTAL) == coverage(estimate.bounds, truth / TOTAL) == 1


@given(st.integers(0, 10**6), st.integers(4, 9), st.integers(1, 30), st.sampled_from([0.05, 1.0]))
def test_the_draws_are_the_valid_ones_of_an_unconstrained_search(seed, vocab_size, k, temperature):
    model = markov_model(random_logits(vocab_size, seed), 3, temperature=temperature)
    free = stochastic_beam_search(model, vocab_size**3, seed)
    places = [place for place, tokens in enumerate(drawn(free)[0]) if is_valid(tokens)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(expansion, "_FEW_CHILDREN", seed % 4)
        samples = condition(k, seed=seed, model=model)
    expected = free.take(torch.tensor([(places + [-1] * k)[:k]]))
    for name in ("tokens", "token_log_probs", "token_entropies", "log_probs", "gumbels", "truncated"):
        torch.testing.assert_close(samples[name], expected[name])
    threshold = free.gumbels[0, places[k]] if k < len(places) else -math.inf
    assert samples.draws.threshold == pytest.approx(float(threshold))
    assert samples.draws.log_unsampled_mass >= free.log_probs[0, places[k:]].logsumexp(0) - 1e-9


def test_only_final_sequences_are_counted():
    model = markov_model(random_logits(6), 4)
    free = drawn(stochastic_beam_search(model, 200, seed=0, repeats=40))
    draws = condition(3, 40, model=model, distinct_by=lambda text: text.count("a"), max_draws=25).draws
    assert draws.valid.sum(1).max() > 10
    for rows, order in zip(drawn(draws), free, strict=True):
        assert rows == [*filter(is_valid, order)][: len(rows)]


def test_the_whole_support_gives_exact_probabilities():
    samples = condition(len(DISTRIBUTION) + 1)
    expected = [math.exp(DISTRIBUTION[tokens]) / TOTAL for tokens in drawn(samples)[0]]
    assert samples.weights()[0].tolist() == pytest.approx([*expected, 0])
    assert [float(end) for end in samples.acceptance.interval] == pytest.approx([TOTAL] * 2)
    assert not samples.capped
    head, fewer = samples.head(3), condition(3)
    torch.testing.assert_close(head.weights(), fewer.weights())


@pytest.mark.slow
def test_the_search_for_a_key_that_does_not_exist_ends_early_with_little_bias():
    samples = condition(2, 3000, distinct_by=lambda text: text.count("a") > 1)
    truth = sum(math.exp(log_prob) * (zeros(tokens) > 1) for tokens, log_prob in DISTRIBUTION.items()) / TOTAL
    assert samples.draws.valid.sum(1).max() < len(DISTRIBUTION)
    assert (samples.acceptance.value.mean() / TOTAL - 1).abs() < 0.002
    assert (samples.estimate(values_of(zeros, samples) > 1).value.mean() - truth).abs() < 0.002


def test_the_budget_is_an_error_that_names_the_way_out():
    needed = int(condition(5).expansions)
    assert drawn(condition(5, budget=needed)) == drawn(condition(5))
    with pytest.raises(SearchBudgetError, match=rf"{needed - 1} .*`max_expansions`.*`conditional=False`"):
        condition(5, budget=needed - 1)


def test_an_impossible_condition_and_undefined_logits_are_errors():
    rules = Rules()
    rules.is_complete = lambda state: False
    with pytest.raises(UndefinedDistributionError, match="no valid output of up to 4 tokens"):
        condition(1, rules=rules)
    with pytest.raises(UndefinedDistributionError, match="NaN"):
        condition(9, model=markov_model(LOGITS.index_fill(0, torch.tensor(0), math.nan), LENGTH))


def test_what_needs_normalised_probabilities_is_refused_by_name():
    result = condition(3)
    for samples in (result, result.draws):
        with pytest.raises(InputError, match="`entropy` needs normalised"):
            samples.entropy()
        with pytest.raises(InputError, match="REINFORCE needs normalised"):
            samples.reinforce_coefficients(samples.lengths)
        with pytest.raises(InputError, match="`target` needs normalised"):
            samples.weights(target=samples.log_probs)
        with pytest.raises(InputError, match="unordered_set"):
            samples.weights("unordered_set")
