"""The interval of corrected BLEU and chrF, against enumeration."""

from dataclasses import replace

import pytest
import torch
from toy_samples import coverage, means_of
from toy_translators import METRICS, ONE, SENTENCE, TWO, WORDS, Letters, draw, translator, truth, word_by_word

from sbs_decode import Estimate, expected_score
from sbs_decode.estimators.intervals import Range

REPEATS = 300


def scored(logits, references, k, **settings):
    samples, texts = draw(logits, references, k, REPEATS, **settings)
    return [
        (expected_score(samples, texts, [references], metric), truth(logits, references, metric, **settings))
        for metric in METRICS
    ]


def scored_sentence(k=10, **chances):
    return scored(word_by_word(**chances), SENTENCE, k, length=WORDS + 1, tokenizer=Letters())


def relative_width(estimate):
    return (estimate.interval.high - estimate.interval.low).mean() / (3.92 * estimate.value.std())


@pytest.mark.parametrize(
    ("seed", "temperature", "k", "references"),
    [
        (0, 0.3, 10, ONE),
        (1, 0.5, 10, TWO),
        (2, 0.3, 10, TWO),
        (5, 1.0, 10, ONE),
        (4, 2.0, 10, ONE),
        (6, 0.3, 20, TWO),
    ],
)
def test_it_covers_and_is_narrower_alone_in_a_mean_and_in_a_difference(seed, temperature, k, references):
    for estimate, expected in scored(translator(seed), references, k, temperature=temperature, length=5):
        mean = means_of(estimate, 3)
        assert coverage(estimate.interval, expected) >= 0.9
        assert coverage(mean.interval, expected) >= 0.9
        assert relative_width(estimate) < min(2, 0.95 * relative_width(replace(estimate, allowance=None)))
        assert relative_width(mean) < 2

        allowance = Range(*(each.roll(1) for each in estimate.allowance))
        bounds = Range(*(each.roll(1) for each in estimate.bounds))
        moved = {"value": estimate.value.roll(1), "stderr": estimate.stderr.roll(1)}
        difference = estimate - replace(estimate, allowance=allowance, bounds=bounds, **moved)
        assert coverage(difference.interval, 0) >= 0.9
        assert relative_width(difference) < 2


@pytest.mark.parametrize("chances", [{"slip": 0.05}, {"slip": 0.5}, {"slip": 0.2, "stop": 0.15}])
def test_it_covers_a_translator_that_slips_or_stops(chances):
    for estimate, expected in scored_sentence(**chances):
        assert coverage(estimate.interval, expected) >= 0.9


@pytest.mark.parametrize("slip", [0.1, 0.3])
def test_it_covers_a_rare_total_failure_that_the_standard_error_misses(slip):
    for estimate, expected in scored_sentence(slip=slip, stray=0.05):
        without = replace(estimate, allowance=Range(*map(torch.zeros_like, estimate.allowance)))
        assert coverage(without.interval, expected) < 0.85
        assert coverage(estimate.interval, expected) >= 0.9
        assert coverage(means_of(estimate, 10).interval, expected) >= 0.9


def test_a_total_failure_can_break_its_assumption_but_not_a_mean_or_the_general_interval():
    _, (chrf, expected) = scored_sentence(slip=0.05, stray=0.05)
    assert coverage(chrf.interval, expected) == pytest.approx(0.77, abs=0.03)  # the figure in the manual
    assert coverage(means_of(chrf, 10).interval, expected) >= 0.9
    assert coverage(replace(chrf, allowance=None).interval, expected) >= 0.9


def test_it_is_near_the_ideal_width_where_the_rows_cover_little():
    for estimate, _ in scored(translator(4), ONE, 10, temperature=2.0, length=5):
        assert relative_width(estimate) < 1.4


def test_fewer_than_ten_rows_and_a_named_method_keep_the_general_interval():
    samples, texts = draw(translator(), ONE, 10, 3)
    tight, named = (expected_score(samples, texts, [ONE], method=each) for each in (None, "unordered_set"))
    few = expected_score(samples.head(9), [row[:9] for row in texts], [ONE])
    assert tight.allowance is not None
    assert named.allowance is few.allowance is Estimate.cat([tight, few]).allowance is None
    assert "allowance" not in repr(tight)


def test_the_allowance_of_a_mean_shrinks_faster_than_its_standard_error():
    samples, texts = draw(translator(), ONE, 10, 1)
    one = expected_score(samples, texts, [ONE])
    mean = Estimate.cat([one] * 16).mean()
    torch.testing.assert_close(mean.stderr, one.stderr[0] / 4)
    torch.testing.assert_close(mean.allowance.low, one.allowance.low[0] / 8)


def test_the_whole_support_leaves_no_width():
    samples, texts = draw(translator(), ONE, 30, 1, length=2)
    estimate = expected_score(samples, texts, [ONE])
    for end in (*estimate.interval, *estimate.mean().interval):
        assert end.item() == pytest.approx(truth(translator(), ONE, "bleu", length=2))
