"""The interval of corrected BLEU and chrF, against enumeration."""

import math
from dataclasses import replace

import pytest
import torch
from toy_samples import coverage, means_of
from toy_translators import METRICS, ONE, SENTENCE, TWO, WORDS, Letters, draw, translator, truth, word_by_word
from toys import EOS

from sbs_decode import expected_score
from sbs_decode.estimators.intervals import Distances, Range


def scored(logits, references, k, repeats=300, **settings):
    samples, texts = draw(logits, references, k, repeats, **settings)
    return [
        (expected_score(samples, texts, [references], metric), truth(logits, references, metric, **settings))
        for metric in METRICS
    ]


def resampled_means(estimate, count):
    """The means of 400 random groups of `count` samples."""
    picks = torch.randint(len(estimate.value), (400 * count,), generator=torch.Generator().manual_seed(0))
    kinds = {"bounds": Range, "distances": Distances}
    fields = {name: kind(*(each[picks] for each in getattr(estimate, name))) for name, kind in kinds.items()}
    return means_of(
        replace(estimate, value=estimate.value[picks], stderr=estimate.stderr[picks], **fields), count
    )


def relative_width(estimate):
    return (estimate.interval.high - estimate.interval.low).mean() / (3.92 * estimate.value.std())


@pytest.mark.parametrize(
    ("seed", "temperature", "k", "references"),
    [(0, 0.3, 10, ONE), (1, 0.5, 10, TWO), (2, 0.3, 4, TWO), (4, 2.0, 10, ONE), (6, 0.3, 20, TWO)],
)
def test_it_covers_alone_and_in_a_mean(seed, temperature, k, references):
    for estimate, expected in scored(translator(seed), references, k, temperature=temperature, length=5):
        for each in (estimate, means_of(estimate, 3)):
            assert coverage(each.interval, expected) >= 0.9


@pytest.mark.parametrize(
    "chances",
    [
        {"slip": 0.05},
        {"slip": 0.5},
        {"slip": 0.2, "stop": 0.15},
        {"slip": 0.05, "stray": 0.05},
        {"slip": 0.3, "stray": 0.05},
        {"slip": 0.2, "stray": 0.002},
    ],
)
def test_it_covers_a_translator_that_slips_stops_or_strays_and_a_mean_tightens(chances):
    found = scored(word_by_word(**chances), SENTENCE, 10, 600, length=WORDS + 1, tokenizer=Letters())
    for estimate, expected in found:
        assert coverage(estimate.interval, expected) >= 0.9
        assert coverage(means_of(estimate, 5).interval, expected) >= 0.9
        # A group is drawn from the samples at hand, so their mean is its truth.
        for count in (20, 100):
            mean = resampled_means(estimate, count)
            assert coverage(mean.interval, estimate.value.mean()) >= 0.93
        assert relative_width(mean) < max(1.2, relative_width(estimate) / 2.5)


def test_the_whole_support_leaves_no_width():
    samples, texts = draw(translator(), ONE, 30, 1, length=2)
    estimate = expected_score(samples, texts, [ONE])
    for end in (*estimate.interval, *estimate.mean().interval):
        assert end.item() == pytest.approx(truth(translator(), ONE, "bleu", length=2))


def test_it_covers_a_short_answer_that_is_wholly_right_or_wholly_wrong():
    """The one right word is as likely as not to be among the rows, and nothing else scores."""
    logits = torch.zeros(43, 42, dtype=torch.float64)
    logits[:, EOS], logits[-1, EOS], logits[-1, 2] = 20, -math.inf, 0.7
    for estimate, expected in scored(logits, ("ax",), 20, length=1, tokenizer=Letters()):
        assert coverage(estimate.interval, expected) >= 0.9
