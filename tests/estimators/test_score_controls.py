"""The control variate of BLEU and chrF, with its constants as they are in use, against enumeration."""

import math
from dataclasses import replace
from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_samples import assert_unbiased, coverage
from toy_translators import (
    METRICS,
    ONE,
    SENTENCE,
    TWO,
    WORDS,
    Letters,
    Pieces,
    draw,
    translator,
    truth,
    word_by_word,
)

from sbs_decode import Estimate, Samples, expected_score
from sbs_decode.estimators import score_controls


def every_set(whole, k):
    """A sample for each set of k of the sequences in `whole`, and the probability of drawing it."""
    probs = whole.log_probs[0, whole.valid[0]].exp()
    sets = torch.combinations(torch.arange(len(probs)), k)
    orders = probs[sets[:, [*permutations(range(k))]]]
    chances = (orders / (1 - orders.cumsum(2) + orders)).prod(2).sum(1)
    samples = whole.select([0] * len(sets)).take(sets)
    left = (1 - probs[sets].sum(1)).log()
    return replace(samples, threshold=left, log_unsampled_mass=left), chances


@pytest.mark.parametrize(
    ("k", "temperature", "references"), [(2, 1.0, ONE), (2, 0.4, TWO), (3, 0.6, ONE), (4, 1.0, TWO)]
)
def test_its_mean_over_every_possible_sample_is_the_truth(k, temperature, references, monkeypatch):
    if k == 4:  # as for long references
        monkeypatch.setattr(score_controls, "_MOST_CAUSES", 3)
    logits = translator()
    logits[logits < logits.topk(2 if k > 2 else 3).values[:, -1:]] = -math.inf
    samples, chances = every_set(draw(logits, references, 100, 1, temperature, length=4)[0], k)
    texts = samples.texts(Pieces())
    for metric in METRICS:
        ours, plain = (
            expected_score(samples, texts, [references] * len(texts), metric, method=method).value
            for method in (None, "unordered_set")
        )
        assert chances @ (ours - plain).abs() > 0.3
        assert abs(chances @ ours - truth(logits, references, metric, temperature, length=4)) < 1e-4


@pytest.mark.parametrize(
    ("k", "temperature", "references"), [(2, 1.0, ONE), (3, 0.4, TWO), (5, 0.3, ONE), (10, 1.0, ONE)]
)
def test_it_is_unbiased_and_its_interval_covers(k, temperature, references):
    logits = translator()
    samples, texts = draw(logits, references, k, 6000 // k, temperature, length=5)
    for metric in METRICS:
        estimate = expected_score(samples, texts, [references], metric)
        expected = truth(logits, references, metric, temperature, length=5)
        assert estimate.has_control_variate
        assert_unbiased(estimate.value, expected)
        assert coverage(estimate.interval, expected) >= 0.95
        assert 0.7 < estimate.stderr.square().mean() / estimate.value.var() < 1.3
        low, high = replace(estimate, level=0.999).mean().interval
        assert low < expected < high
        assert high - low < 9 * estimate.mean().stderr


@pytest.mark.parametrize("metric", METRICS)
def test_it_has_less_error_and_a_narrower_interval(metric):
    samples, texts = draw(translator(), ONE, 10, 500)
    ours, plain = (
        expected_score(samples, texts, [ONE], metric, method=method) for method in (None, "unordered_set")
    )
    assert not plain.has_control_variate
    assert plain.value.var() > 1.5 * ours.value.var()
    assert (ours.interval.high - ours.interval.low).mean() < (plain.interval.high - plain.interval.low).mean()


@pytest.mark.parametrize(("k", "temperature", "length"), [(1, 1.0, 4), (30, 1.0, 2), (10, 0.02, 4)])
def test_a_lone_row_and_a_sample_of_nearly_everything_are_left_alone(k, temperature, length):
    samples, texts = draw(translator(), ONE, k, 5, temperature, length)
    ours, plain = (expected_score(samples, texts, [ONE], method=method) for method in (None, "unordered_set"))
    assert torch.equal(ours.value, plain.value)


def test_fillers_change_nothing():
    few, many = (draw(translator(), ONE, k, 3)[0] for k in (4, 12))
    joined = Samples.cat([few, many])
    alone = [expected_score(each, each.texts(Pieces()), [ONE]) for each in (few, many)]
    together = expected_score(joined, joined.texts(Pieces()), [ONE] * 6)
    torch.testing.assert_close(together.value, Estimate.cat(alone).value)
    torch.testing.assert_close(together.interval, Estimate.cat(alone).interval)


def test_it_learns_from_the_other_rows_what_a_token_leads_to(monkeypatch):
    """The guess cannot know that the first word decides all the others."""
    logits = word_by_word(slip=0.3, stray=0.5)
    samples, texts = draw(logits, SENTENCE, 10, 200, length=WORDS + 1, tokenizer=Letters())
    learnt = expected_score(samples, texts, [SENTENCE]).value
    monkeypatch.setattr(score_controls, "_PENALTY", 1e9)
    assert learnt.var() < 0.85 * expected_score(samples, texts, [SENTENCE]).value.var()


def test_an_early_end_that_no_row_drew_still_lowers_the_estimate():
    (samples, texts), (never, other_texts) = (
        draw(word_by_word(slip=0.4, stop=stop), SENTENCE, 4, 200, length=WORDS + 1, tokenizer=Letters())
        for stop in (0.1, 0)
    )
    missed = (samples.tokens == never.tokens).flatten(1).all(1)
    ours = expected_score(samples, texts, [SENTENCE], "chrf").value[missed]
    without = expected_score(never, other_texts, [SENTENCE], "chrf").value[missed]
    assert 0.04 < 1 - ours.mean() / without.mean() < 0.15


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.sampled_from(["the", "cat", "cats", "sat"]), max_size=6), min_size=1, max_size=3),
    st.integers(0, 100),
    st.sampled_from([{}, {"tokenize": "char"}, {"max_ngram_order": 2}, {"metric": "chrf", "word_order": 2}]),
)
def test_any_references_give_a_correction_with_mean_zero(words, seed, options):
    references, logits = tuple(map(" ".join, words)), translator(seed)
    logits[0, 4] = -math.inf
    samples, texts = draw(logits, references, 3, 300, length=4)
    ours, plain = (
        expected_score(samples, texts, [references], method=method, **options)
        for method in (None, "unordered_set")
    )
    assert ours.has_control_variate
    assert_unbiased(ours.value - plain.value, 0)
    assert ((ours.bounds.low <= ours.interval.low) & (ours.interval.high <= ours.bounds.high)).all()
