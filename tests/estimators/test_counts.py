"""pass@n and majority@n, against enumeration of all runs of n ordinary draws."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import combinations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_samples import assert_unbiased, coverage, means_of, toy_samples, values_of, z_scores
from toys import drawn, markov_distribution, markov_model, random_logits

from sbs_decode import Samples
from sbs_decode.errors import InputError
from sbs_decode.estimators import counts
from sbs_decode.search.beam import beam_search
from sbs_decode.search.distinct import Selection
from sbs_decode.search.noise import root_keys
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.strategies.distinct import tally_for
from sbs_decode.strategies.stochastic_beam import draw_keys

LOGITS, LENGTH, K = random_logits(4, seed=1), 4, 4


def answer(tokens):
    """Rows that hold no 3 abstain."""
    return tokens.count(3) or None


def is_correct(key):
    return key == 2


def chance_to_win(keys, correct=is_correct):
    votes = Counter(key for key in keys if key is not None)
    leaders = [key for key in votes if votes[key] == max(votes.values())]
    return sum(map(correct, leaders)) / max(1, len(leaders))


def truths(n, temperature=1.0):
    probs = Counter()
    for tokens, log_prob in markov_distribution(LOGITS, LENGTH, temperature).items():
        probs[answer(tokens)] += math.exp(log_prob)
    runs = {keys: math.prod(map(probs.get, keys)) for keys in product(probs, repeat=n)}
    statistics = (lambda keys: any(map(is_correct, keys))), chance_to_win
    return [sum(prob * statistic(keys) for keys, prob in runs.items()) for statistic in statistics]


def estimates(samples, n):
    k = samples.valid.shape[1]
    keys = [[*map(answer, row), *[None] * k][:k] for row in drawn(samples)]
    correct = [[*map(is_correct, row)] for row in keys]
    return samples.pass_at(correct, n), samples.majority_at(keys, correct, n)


@cache
def plain(temperature=1.0, repeats=1500):
    return toy_samples(LOGITS, LENGTH, K, repeats, temperature)


def keyed(repeats, **options):
    """Tokens 0 and 2 spell the same letter."""
    selection, engine = Selection(**options), engine_of(markov_model(LOGITS, LENGTH))
    tree = beam_search(engine, root_keys(0, 1, repeats), selection.first_round(K))
    tally = tally_for(
        selection, lambda _, tokens: "".join("a_ab"[each] for each in tokens), [K] * repeats, repeats
    )
    return draw_keys(tree, tally).by_key()


@pytest.mark.parametrize("temperature", [0.3, 1.0, 3.0])
@pytest.mark.parametrize("n", [2, K])
def test_they_are_unbiased_and_their_intervals_cover(temperature, n):
    for estimate, truth in zip(estimates(plain(temperature), n), truths(n, temperature), strict=True):
        assert_unbiased(estimate.value, truth)
        assert coverage(estimate.interval, truth) >= 0.9
        assert estimate.stderr.square().mean() > 0.9 * estimate.value.var()
        means = means_of(estimate, 30)
        assert coverage(means.interval, truth) >= 0.9
        assert (means.interval.high - means.interval.low).mean() < 0.4


def test_the_rows_as_they_are_would_be_biased(monkeypatch):
    monkeypatch.setattr(counts, "_counts", lambda sample, what: sample.valid.double())
    for estimate, truth in zip(estimates(plain(1.0), K), truths(K), strict=True):
        assert z_scores(estimate.value, truth) > 4


@pytest.mark.parametrize("max_draws", [None, K])
def test_they_are_unbiased_under_distinct_by(max_draws):
    samples = keyed(1500, distinct_by="text", max_draws=max_draws)
    assert (samples.draws.valid.sum(1) > samples.valid.sum(1)).any()
    for estimate, truth in zip(estimates(samples, K), truths(K), strict=True):
        assert_unbiased(estimate.value, truth)
        assert coverage(estimate.interval, truth) >= 0.9


def test_the_counts_give_pass_at_n_by_the_usual_formula_in_any_batch():
    samples = plain()
    correct = values_of(lambda tokens: is_correct(answer(tokens)), samples)
    found = samples.counts()
    assert torch.equal(samples.select([7, 3]).counts(), found[[7, 3]])
    totals, wrong = found.sum(1).long().tolist(), (found * (1 - correct)).sum(1).long().tolist()
    usual = [1 - math.comb(each, 3) / math.comb(total, 3) for each, total in zip(wrong, totals, strict=True)]
    assert samples.pass_at(correct, 3).value.tolist() == pytest.approx(usual)


def test_the_whole_support_gives_exact_answers():
    samples = toy_samples(LOGITS, LENGTH, 130)
    assert samples.counts().isinf().equal(samples.valid)
    for estimate, truth in zip(estimates(samples, 5), truths(5), strict=True):
        assert [float(each) for each in (estimate.value, *estimate.interval)] == pytest.approx([truth] * 3)


def test_a_run_of_more_draws_than_a_float_can_count():
    samples = toy_samples(LOGITS, LENGTH, K, temperature=1e-3)
    assert samples.counts().max() > 1e30
    for estimate, truth in zip(estimates(samples, K), truths(K, 1e-3), strict=True):
        assert float(estimate.value) == pytest.approx(truth, abs=1e-9)


@given(st.lists(st.sampled_from([None, 1, 2, 3, 4]), min_size=1, max_size=9), st.data())
def test_the_majority_is_the_mean_over_all_subsets(run, data):
    n, votes = data.draw(st.integers(1, len(run))), np.bincount([key or 0 for key in run], minlength=5)
    expected = np.mean([chance_to_win(keys, lambda key: key % 2) for keys in combinations(run, n)])
    assert counts._chance_to_win(votes * 1.0, np.arange(5) % 2 == 1, n) == pytest.approx(expected, abs=1e-9)


def test_what_would_be_biased_is_refused():
    samples, correct = plain().select([0]), [True, False, False, False]
    with pytest.raises(InputError, match="biased for n=5, since the sample has k=4"):
        samples.pass_at(correct, 5)
    with pytest.raises(InputError, match="has k=2"):
        Samples.cat([samples, samples.head(2)]).pass_at(correct * 2, 3)
    with pytest.raises(InputError, match="True or False"):
        samples.pass_at([0.5] * 4, 2)
    with pytest.raises(InputError, match="only some are correct"):
        samples.majority_at(["a", "a", "b", "b"], correct, 2)
    with pytest.raises(InputError, match="weights of its own"):
        replace(samples, threshold=None, log_weights=samples.log_probs).counts()
    for conditional in (
        replace(samples, settings={"conditional": True}),
        keyed(1, accept=lambda _, text: "b" in text),
    ):
        with pytest.raises(InputError, match="under `accept` or a condition"):
            conditional.counts()
