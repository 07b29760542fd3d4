from dataclasses import replace

import pytest
import torch
from toy_samples import Words, assert_unbiased, coverage, expectation, toy_samples, values_of
from toys import markov_distribution, random_logits

from sbs_decode import expected_score
from sbs_decode.errors import InputError
from sbs_decode.estimators.bootstrap import bootstrap_interval
from sbs_decode.estimators.intervals import Distances, Range

LOGITS = [random_logits(4, seed) for seed in (0, 1)]


def has_a_two(tokens):
    return 2 in tokens


def estimates(k, repeats, seeds=(0, 1)):
    drawn = [toy_samples(each, 5, k, repeats, seed=seed) for each, seed in zip(LOGITS, seeds, strict=True)]
    return [samples.estimate(values_of(has_a_two, samples), bounds=(0, 1)) for samples in drawn]


def truth():
    first, second = (expectation(has_a_two, markov_distribution(each, 5)) for each in LOGITS)
    return first - second


@pytest.mark.parametrize("seeds", [(0, 1), (0, 0)])
@pytest.mark.parametrize("k", [3, 20])
def test_the_interval_covers_the_true_difference(k, seeds):
    first, second = estimates(k, 500, seeds)
    difference = first - second
    assert_unbiased(difference.value, truth())
    assert coverage(difference.interval, truth()) >= 0.93
    widths = [(each.interval.high - each.interval.low).mean() for each in (difference, first, second)]
    if seeds[0] != seeds[1]:
        assert max(widths[1:]) < widths[0] < 0.95 * sum(widths[1:])
        assert 0.8 < difference.stderr.square().mean() / difference.value.var() < 1.2


def test_a_mean_of_many_inputs_has_about_the_normal_interval():
    first, second = estimates(10, 500)
    difference, mean = first - second, (first - second).mean()
    assert mean.value == pytest.approx(difference.value.mean().item())
    for low, high in (mean.interval, difference.bootstrap()):
        assert low < mean.value < high
        assert 0.9 < (high - low) / (3.92 * mean.stderr) < 1.2
    swapped = (second - first).mean().interval
    assert (swapped.low, swapped.high) == (-mean.interval.high, -mean.interval.low)


def mean_differences(tables, scores, k, count, seeds, groups=150):
    """Means over `count` inputs of the difference of two systems that draw one token, and the truth."""
    sides = []
    for table, seed in zip(tables, seeds, strict=True):
        samples = toy_samples(table.expand(len(table) + 1, -1), 1, k, count * groups, seed=seed)
        estimate = samples.estimate(scores[samples.tokens[..., 0]], bounds=(0, 1))
        fields = {name: getattr(estimate, name).view(count, groups) for name in ("value", "stderr")}
        bounds = Range(*(end.view(count, groups) for end in estimate.bounds))
        distances = Distances(*(field.view(count, groups, 2) for field in estimate.distances))
        sides.append(replace(estimate, **fields, bounds=bounds, distances=distances, input_keys=None))
    first, second = (table.softmax(0) @ scores for table in tables)
    return (sides[0] - sides[1]).mean(), first - second


FLAT, SCORES = random_logits(30)[0], torch.linspace(0, 1, 30).double()
# The noise that favours the middle outcomes raises the first system's score, and lowers the second's.
OPPOSED = [torch.tensor([0.0] * 20 + [-30.0] * 10), torch.tensor([-30.0] * 10 + [0.0] * 20)]
SHARED = {
    "alike": ([FLAT, FLAT + 0.05 * random_logits(30, 1)[0]], SCORES),
    "unlike": ([FLAT, random_logits(30, 1)[0]], SCORES),
    "opposed": ([each.double() for each in OPPOSED], (torch.arange(30) // 10).double() / 2),
    "a rare failure": (
        [FLAT.index_fill(0, torch.tensor(0), each) for each in (-9, -0.5)],
        (SCORES > 0).double(),
    ),
}


@pytest.mark.parametrize("case", SHARED)
@pytest.mark.parametrize(("k", "count"), [(1, 20), (4, 2), (4, 5), (4, 100)])
def test_the_interval_of_a_mean_is_right_under_shared_noise(case, k, count):
    mean, truth = mean_differences(*SHARED[case], k, count, seeds=(0, 0))
    assert coverage(mean.interval, truth) >= 0.92
    assert mean.stderr.square().mean() > 0.75 * mean.value.var()


def test_shared_noise_narrows_the_interval_of_systems_that_are_alike():
    shared, apart = (mean_differences(*SHARED["alike"], 4, 100, seeds)[0] for seeds in ((0, 0), (0, 1)))
    assert shared.value.var() < apart.value.var() / 10
    assert torch.sub(*shared.interval[::-1]).mean() < 0.5 * torch.sub(*apart.interval[::-1]).mean()


def test_the_bootstrap_does_not_count_repeats_as_inputs():
    first, second = (replace(each, input_keys=torch.arange(12) // 3 + 1) for each in estimates(3, 12))
    by_input = (first - second).value.view(4, 3).mean(1)
    assert (first - second).bootstrap() == bootstrap_interval(by_input, 0.95, limits=(-1, 1))


def test_refusals():
    first, second = estimates(3, 4)
    with pytest.raises(InputError, match=r"same inputs, and the shapes are \[4\] and \[\]"):
        first - second.mean()
    with pytest.raises(InputError, match="one level"):
        first - replace(second, level=0.9)
    with pytest.raises(InputError, match="not on its mean"):
        (first - second).mean().bootstrap()
    with pytest.raises(TypeError):
        first - 1
    samples = toy_samples(LOGITS[0], 3, 3)
    bleu, chrf = (expected_score(samples, samples.texts(Words()), ["sat"], each) for each in ("bleu", "chrf"))
    with pytest.raises(InputError, match="different ways"):
        bleu - chrf
