"""Distinct keys and accepted outputs, against enumeration."""

import json
import math
import re
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_samples import assert_unbiased, coverage, values_of
from toys import (
    assert_follows,
    drawn,
    markov_distribution,
    markov_model,
    ordered_pair_distribution,
    random_logits,
)

from sbs_decode import Estimate, minimum_bayes_risk
from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.search.beam import beam_search
from sbs_decode.search.distinct import Selection
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies.distinct import tally_for
from sbs_decode.strategies.stochastic_beam import draw_keys, stochastic_beam

LOGITS, LENGTH = random_logits(4, seed=3, scale=0.8), 3
DISTRIBUTION = markov_distribution(LOGITS, LENGTH)


def spell(tokens):
    """Tokens 2 and 3 are the same letter."""
    return "".join("a_bb"[token] for token in tokens if token != 1)


def count_b(text):
    return text.count("b")


def has_a(index, text):
    return "a" in text


def select(k, repeats=1, seed=0, model=None, first=None, **options):
    selection, engine = Selection(**options), engine_of(model or markov_model(LOGITS, LENGTH))
    keys, spelled = root_keys(seed, engine.batch_size, repeats), lambda _, tokens: spell(tokens)
    tree, sizes = beam_search(engine, keys, first or selection.first_round(k)), [k] * keys.numel()
    return draw_keys(tree, tally_for(selection, spelled, sizes, repeats)).by_key()


def key_distribution(key, accept=None):
    """{key: its probability}, not normalised."""
    distribution = defaultdict(float)
    for tokens, log_prob in DISTRIBUTION.items():
        if accept is None or accept(0, spell(tokens)):
            distribution[key(tokens)] += math.exp(log_prob)
    return distribution


def b_of(tokens):
    return count_b(spell(tokens))


def weights_by(key, keys, samples, method=None):
    """`[B, keys]`"""
    rows = zip(drawn(samples), samples.weights(method).tolist(), strict=True)
    found = [dict(zip(map(key, sequences), weights, strict=False)) for sequences, weights in rows]
    return torch.tensor([[each.get(name, 0.0) for name in keys] for each in found], dtype=torch.float64)


@pytest.mark.parametrize("accept", [None, has_a])
@pytest.mark.parametrize(("distinct_by", "key"), [("text", spell), (count_b, b_of), ("tokens", tuple)])
def test_ordered_pairs_of_keys_follow_the_distribution_over_keys(distinct_by, key, accept):
    samples = select(2, 4000, distinct_by=distinct_by, accept=accept)
    distribution = key_distribution(key, accept)
    pairs = ordered_pair_distribution(
        {name: math.log(p / sum(distribution.values())) for name, p in distribution.items()}
    )
    assert_follows([tuple(map(key, rows)) for rows in drawn(samples)], pairs)


@pytest.mark.slow
@pytest.mark.parametrize(("k", "max_draws"), [(1, None), (2, None), (3, None), (3, 4)])
def test_the_weights_of_keys_are_unbiased(k, max_draws):
    samples, distribution = select(k, 8000, distinct_by=count_b, max_draws=max_draws), key_distribution(b_of)
    assert (samples.capped.double().mean() > 0.2) == (max_draws is not None)
    for method in (None, "importance"):
        assert_unbiased(
            weights_by(b_of, distribution, samples, method), torch.tensor([*distribution.values()])
        )
    assert_unbiased(
        weights_by(tuple, DISTRIBUTION, samples.draws), torch.tensor([*DISTRIBUTION.values()]).exp()
    )


@pytest.mark.parametrize(("k", "max_draws"), [(1, None), (2, None), (3, 4)])
@pytest.mark.slow
def test_acceptance_is_unbiased(k, max_draws):
    samples, truth = (
        select(k, 8000, accept=has_a, max_draws=max_draws),
        sum(key_distribution(tuple, has_a).values()),
    )
    acceptance = samples.acceptance
    assert_unbiased(acceptance.value, truth)
    assert coverage(acceptance.interval, truth) > 0.92
    assert (samples.capped == ~samples.valid.all(1)).all()
    assert samples.capped.any() == (max_draws is not None)


@pytest.mark.parametrize("k", [1, 2, 4, 10])
def test_conditional_intervals_hold_their_level(k):
    samples, distribution = select(k, 2000, accept=has_a), key_distribution(b_of, has_a)
    truth = sum(name * p for name, p in distribution.items()) / sum(distribution.values())
    estimate = samples.estimate(values_of(b_of, samples), bounds=(0, 2))
    assert coverage(estimate.interval, truth) > 0.94
    assert coverage(estimate.bounds, truth) == 1
    assert coverage(Estimate.cat([estimate, estimate]).mean().interval, torch.tensor([truth])) == 1
    if k == 10:
        assert abs(estimate.value.mean() - truth) < 0.01
        assert (estimate.interval.high - estimate.interval.low).mean() < 7 * estimate.value.std()
        assert estimate.stderr.square().mean().sqrt() == pytest.approx(estimate.value.std(), rel=0.25)


@pytest.mark.parametrize(
    "options", [{"distinct_by": count_b}, {"accept": has_a}, {"distinct_by": count_b, "accept": has_a}]
)
def test_records_bound_each_rows_probability_and_the_answers_entropy_is_covered(options):
    key = b_of if "distinct_by" in options else tuple
    masses = key_distribution(key, *([has_a] if "accept" in options else []))
    probs = {name: mass / sum(masses.values()) for name, mass in masses.items()}
    samples = select(2, 100, **options)
    for record in samples.records():
        assert (
            record["min_probability"] - 1e-12
            <= probs[key(record["tokens"])]
            <= record["max_probability"] + 1e-12
        )
    ends = samples.answer_entropy([[*map(key, rows)] for rows in drawn(samples)])
    assert coverage(ends, -sum(p * math.log(p) for p in probs.values())) >= 0.95


def test_estimates_over_keys_are_unbiased_and_covered():
    samples = select(3, 4000, distinct_by="text")
    for estimate, function in [
        (samples.estimate(values_of(b_of, samples), bounds=(0, 3)), b_of),
        (samples.estimate(samples.lengths), len),
        (samples.entropy(), lambda tokens: -DISTRIBUTION[tokens]),
    ]:
        truth = sum(math.exp(log_prob) * function(tokens) for tokens, log_prob in DISTRIBUTION.items())
        assert_unbiased(estimate.value, truth)
        assert coverage(estimate.interval, truth) > 0.92


@pytest.mark.parametrize("k", [1, 2])
def test_reinforce_on_the_draws_is_unbiased(k):
    draws = select(k, 8000, distinct_by=count_b).draws
    score, reward = len, b_of  # any score of mean 0 may stand in for ∇ log p
    mean = sum(math.exp(log_prob) * score(tokens) for tokens, log_prob in DISTRIBUTION.items())
    truth = sum(
        math.exp(log_prob) * (score(tokens) - mean) * reward(tokens)
        for tokens, log_prob in DISTRIBUTION.items()
    )
    coefficients = draws.reinforce_coefficients(values_of(reward, draws))
    assert_unbiased((coefficients * (values_of(score, draws) - mean)).nansum(1), truth)


@given(
    st.integers(0, 10**6), st.integers(1, 5), st.sampled_from([None, has_a]), st.sampled_from([None, 5, 9])
)
def test_the_result_is_a_walk_through_the_whole_order(seed, k, accept, max_draws):
    engine = engine_of(markov_model(LOGITS, LENGTH))
    [order] = drawn(stochastic_beam(engine, root_keys(seed, 1), len(DISTRIBUTION)))
    kept, groups = [], defaultdict(list)
    for tokens in order[:max_draws]:
        if accept is None or accept(0, spell(tokens)):
            if len(groups) == k and spell(tokens) not in groups:
                break
            groups[spell(tokens)].append(tokens)
        kept.append(tokens)

    options = {"distinct_by": "text", "accept": accept, "max_draws": max_draws}
    samples = select(k, seed=seed, **options)
    assert drawn(samples.draws) == [kept] == drawn(select(k, seed=seed, first=1, **options).draws)
    assert drawn(samples) == [[max(group, key=DISTRIBUTION.get) for group in groups.values()]]
    assert (samples.gumbels[samples.valid].diff() < 0).all()
    assert samples.weights().sum() == pytest.approx(1 if groups else 0)
    head = select(5, seed=seed, **options).head(k)
    assert (drawn(head), drawn(head.draws)) == (drawn(samples), [kept])
    torch.testing.assert_close(head.weights(), samples.weights())


def test_accept_is_called_once_per_text_and_input_and_not_past_the_end():
    calls = Counter()

    def accept(index, text):
        calls[index, text] += 1
        return has_a(index, text)

    samples = select(2, 3, model=markov_model(LOGITS, LENGTH, batch_size=2), accept=accept)
    assert set(calls.values()) == {1}
    texts = {
        (search // 3, spell(tokens)) for search, rows in enumerate(drawn(samples.draws)) for tokens in rows
    }
    assert texts <= calls.keys()
    assert len(calls) <= len(texts) + 6


def test_an_input_that_is_done_costs_no_rows():
    inner, calls = markov_model(random_logits(4), 6, batch_size=2), []

    def step(prefixes):
        calls.append(prefixes.inputs.tolist() if prefixes.tokens.shape[1] else None)
        return inner.step(prefixes)

    model = type(inner)(step, inner.is_finished, 6, 2)
    samples = select(2, model=model, accept=lambda index, text: index == 0, max_draws=40)
    assert samples.draws.valid.sum(1).tolist() == [2, 40]
    assert samples.capped.tolist() == [False, True]
    assert {index for rows in calls[calls.index(None, 1) :] for index in rows or []} == {1}
    estimate = samples.estimate(samples.valid)
    assert estimate.value[1].isnan()
    assert [end[1] for end in estimate.interval] == [0, 1]
    for average in (estimate.mean, (estimate - estimate).bootstrap):
        with pytest.raises(InputError, match="input 1 has no estimate"):
            average()
    passed = samples.select(samples.valid.any(1))
    assert passed.estimate(passed.valid).mean().value.item() == pytest.approx(1)
    assert samples.vote([["x", "x"], ["", ""]]) == ["x", None]
    assert samples.select(1).draws.valid.sum() == 40


def test_the_search_for_a_further_key_ends_when_the_rest_is_negligible():
    samples = select(1, model=markov_model(LOGITS, 8, temperature=0.02), distinct_by=lambda text: 0)
    assert samples.draws.valid.sum() < 10
    assert samples.draws.log_unsampled_mass < math.log(1e-4)
    assert not samples.capped


def test_rare_keys_are_still_found_and_too_few_keys_give_fillers():
    samples = select(4, model=markov_model(LOGITS, LENGTH, temperature=0.002), distinct_by=count_b)
    assert sorted(map(b_of, drawn(samples)[0])) == [0, 1, 2, 3]
    samples = select(6, distinct_by=count_b)
    assert samples.valid.sum() == 4
    assert not samples.capped
    distribution = key_distribution(b_of)
    torch.testing.assert_close(
        weights_by(b_of, distribution, samples)[0], torch.tensor([*distribution.values()]).double()
    )


def test_voting_and_risk_use_the_weights_of_keys():
    samples, distribution = select(len(key_distribution(spell)), distinct_by="text"), key_distribution(spell)
    texts = [[*map(spell, rows)] for rows in drawn(samples)]
    assert samples.group(texts) == [pytest.approx(distribution)]
    [decision] = minimum_bayes_risk(samples, texts, lambda left, right: torch.eye(len(left)))
    assert samples.vote(texts) == [decision.text] == [max(distribution, key=distribution.get)]


def test_keys_are_compared_by_value():
    def as_object(text):
        return json.loads(json.dumps({"b": [count_b(text)], "none": math.nan}))

    assert drawn(select(3, 20, distinct_by=as_object)) == drawn(select(3, 20, distinct_by=count_b))
    with pytest.raises(InputTypeError, match="bytearray"):
        select(2, distinct_by=lambda text: bytearray())


def test_what_needs_every_draw_is_refused_by_name():
    keyed, accepted = select(2, distinct_by="text"), select(2, accept=has_a)
    assert keyed.acceptance is None
    for name, call in [
        ("REINFORCE", lambda: keyed.reinforce_coefficients(keyed.lengths)),
        ("`target`", lambda: keyed.weights(target=keyed.log_probs)),
        ("`entropy`", accepted.entropy),
    ]:
        with pytest.raises(InputError, match=f"{name} needs .* `samples.draws`"):
            call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distinct_by": "texts"}, "distinct_by must be"),
        ({"accept": True}, "accept must be a function"),
        ({"max_draws": 9}, "pass one of them"),
        ({"accept": has_a, "max_draws": 2}, "at least k=3"),
        ({"accept": has_a, "max_draws": 0.5}, "max_draws must be an integer"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        select(3, **options)


async def never(*_):
    return False


@pytest.mark.parametrize(
    "verdict", [never, lambda *_: "no", lambda *_: 0.01, lambda *_: [False], lambda *_: (each for each in ())]
)
def test_a_verdict_must_be_plainly_true_or_false(verdict):
    with pytest.raises(InputTypeError, match="accept must return True or False"):
        select(2, accept=verdict)


@pytest.mark.parametrize(
    "plain", [int, float, torch.tensor, np.bool_, lambda passes: re.match("1", f"{+passes}")]
)
def test_other_plain_verdicts_count(plain):
    assert drawn(select(3, accept=lambda *case: plain(has_a(*case)))) == drawn(select(3, accept=has_a))


@pytest.mark.parametrize("key", [never, iter, lambda text: re.match(".*", text)])
def test_a_key_that_is_new_at_every_call_is_refused(key):
    with pytest.raises(InputTypeError, match="by value"):
        select(2, distinct_by=key)


@pytest.mark.parametrize("form", ["{}", "[{}]", '{{"a": {}}}'])
def test_true_and_1_are_different_keys(form):
    def key(text):
        return json.loads(form.format(["1", "true", "0", "false"][len(text)]))

    assert select(4, distinct_by=key).valid.all()
