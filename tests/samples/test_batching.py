"""`select`, `cat` and `to` keep every input's sample as it was, and it can still be extended."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sample_kinds import (
    EXTENDABLE,
    KINDS,
    PROMPTS,
    assert_identical,
    assert_same_draws,
    every_extendable_kind,
    every_kind,
    with_every_field,
)
from toys import drawn, markov_model, random_logits

from sbs_decode import Samples, extend, rescore, stochastic_beam_search
from sbs_decode.errors import ChangedModelError, InputError, InputTypeError
from sbs_decode.estimators.bootstrap import bootstrap_interval

PLAIN = KINDS["plain"]


def numbers(samples):
    """Per search, what the estimators make of it."""
    estimate = samples.estimate(samples.tokens[..., 0] == 3)
    return torch.stack([estimate.value, *estimate.bounds, *(estimate.interval or ()), samples.capped], 1)


def test_every_field_survives():
    samples = with_every_field()
    assert_identical(samples.to("cpu"), samples)
    shuffled = Samples.cat([samples.select([3, 1]), samples.select([0, 2])])
    assert_identical(shuffled.select([2, 1, 3, 0]), samples)


@every_kind
def test_a_selection_keeps_its_draws_and_estimates(kind):
    samples, searches = kind.draw(), [3, 0, 3, 2]
    chosen = samples.select(searches)
    assert drawn(chosen) == [drawn(samples)[search] for search in searches]
    torch.testing.assert_close(numbers(chosen), numbers(samples)[searches])
    log_probs = rescore(kind.model, chosen, **kind.inputs_of(searches))
    torch.testing.assert_close(log_probs[chosen.valid], chosen.log_probs[chosen.valid], atol=1e-4, rtol=0)


@every_extendable_kind
@pytest.mark.parametrize("searches", [[3], [2, 1]])
def test_a_selection_extends_as_the_whole_would(kind, searches):
    longer = extend(kind.model, kind.draw().select(searches), **kind.inputs_of(searches), n=2)
    assert_same_draws(longer, kind.draw(k=5).select(searches))
    again = extend(kind.model, longer, **kind.inputs_of(searches), n=1)
    assert_same_draws(again, kind.draw(k=6).select(searches))


@pytest.mark.parametrize(
    ("index", "searches"),
    [
        (-1, [3]),
        (np.int64(1), [1]),
        (slice(None, None, -2), [3, 1]),
        (range(2), [0, 1]),
        ((2, 0), [2, 0]),
        (np.array([1, 1]), [1, 1]),
        (torch.tensor([2], dtype=torch.uint8), [2]),
        (torch.tensor([False, True, False, True]), [1, 3]),
        ([False] * 4, []),
        ([], []),
    ],
)
def test_ways_to_select(index, searches):
    samples = PLAIN.draw()
    chosen = samples.select(index)
    assert drawn(chosen) == [drawn(samples)[search] for search in searches]
    assert drawn(Samples.cat([chosen, samples])) == drawn(chosen) + drawn(samples)


@pytest.mark.parametrize("index", [4, [0, -5], [True, False], [[0, 1]], 0.5, "tokens", None])
def test_a_bad_index_is_refused(index):
    with pytest.raises(InputError, match="an index below 4"):
        PLAIN.draw().select(index)


def test_the_settings_follow_the_inputs():
    samples = PLAIN.draw(PROMPTS[:2], seed=[5, 6], repeats=2)

    def seed_and_repeats(samples):
        return samples.settings["seed"], samples.settings["repeats"]

    assert seed_and_repeats(samples.select([3, 0])) == ([6, 5], 1)
    assert seed_and_repeats(Samples.cat([samples, samples])) == ([5, 6, 5, 6], 2)
    assert seed_and_repeats(Samples.cat([samples, samples.select(2)])) == ([5, 5, 6, 6, 6], 1)
    assert seed_and_repeats(Samples.cat([PLAIN.draw(seed=1), PLAIN.draw(seed=1)])) == (1, 1)
    assert seed_and_repeats(Samples.cat([PLAIN.draw(seed=1), PLAIN.draw(seed=2)])) == (None, 1)
    assert seed_and_repeats(samples) == ([5, 6], 2)


@pytest.mark.parametrize("name", ["plain", "accepted", "systematic_beam"])
@pytest.mark.parametrize("searches", [[*range(12)], [9, 0, 4, 10, 1, 5, 3, 8, 6, 2]])
def test_the_repeats_of_an_input_stay_one_input(name, searches, tmp_path):
    kind, inputs = KINDS[name], [search // 3 for search in searches]
    chosen = kind.draw(repeats=3).select(searches)
    chosen.save(tmp_path / "chosen")
    forms = [chosen, Samples.load(tmp_path / "chosen"), Samples.cat(map(chosen.select, range(len(inputs))))]
    if name in EXTENDABLE:
        forms.append(extend(kind.model, chosen, **kind.inputs([PROMPTS[each] for each in inputs]), n=1))
    for samples in forms:
        estimate = samples.estimate(samples.log_probs)
        means = [estimate.value[torch.tensor(inputs) == each].mean() for each in dict.fromkeys(inputs)]
        torch.testing.assert_close(estimate.bootstrap(), bootstrap_interval(torch.stack(means), 0.95))


def test_a_selection_of_systematic_samples_keeps_the_error_of_their_mean():
    samples = KINDS["systematic_beam"].draw(repeats=3)
    both = samples, samples.select(torch.arange(12).view(4, 3).T.flatten())
    torch.testing.assert_close(*(each.estimate(each.lengths).mean().stderr for each in both))


@every_kind
def test_joined_batches_keep_their_draws_and_estimates(kind):
    parts = [kind.draw(PROMPTS[1:], seed=1), kind.draw(PROMPTS[:1], seed=[2])]
    both = Samples.cat(iter(parts))
    assert drawn(both) == drawn(parts[0]) + drawn(parts[1])
    torch.testing.assert_close(numbers(both), torch.cat([*map(numbers, parts)]))
    assert both.prompts.equal(kind.draw(PROMPTS[1:] + PROMPTS[:1]).prompts)


@every_extendable_kind
def test_joined_batches_extend_as_each_would(kind):
    def batches(k):
        return Samples.cat([kind.draw(PROMPTS[1:], k, seed=1), kind.draw(PROMPTS[:1], k + 2, seed=[2])])

    longer = extend(kind.model, batches(3), **kind.inputs(PROMPTS[1:] + PROMPTS[:1]), n=2)
    assert_same_draws(longer, batches(5))


def test_a_part_without_a_trace_can_be_joined_and_extended():
    both = Samples.cat([PLAIN.draw(k=4).head(3), PLAIN.draw(PROMPTS[:1], seed=1, repeats=2)])
    expected = Samples.cat([PLAIN.draw(k=4), PLAIN.draw(PROMPTS[:1], k=4, seed=1, repeats=2)])
    assert_same_draws(extend(PLAIN.model, both, **PLAIN.inputs(PROMPTS + PROMPTS[:1] * 2), n=1), expected)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=3))
def test_any_sizes_join_with_their_estimates_intact(sizes):
    parts = [
        stochastic_beam_search(markov_model(random_logits(4), max_length, inputs), k, seed=k)
        for inputs, k, max_length in sizes
    ]
    both = Samples.cat(parts)
    torch.testing.assert_close(numbers(both), torch.cat([*map(numbers, parts)]))
    torch.testing.assert_close(both.entropy().value, torch.cat([part.entropy().value for part in parts]))


def test_inputs_with_different_length_limits_extend_only_apart():
    both = Samples.cat([PLAIN.draw(max_new_tokens=2), PLAIN.draw(max_new_tokens=4)])
    with pytest.raises(InputError, match="different length limits"):
        extend(PLAIN.model, both, **PLAIN.inputs(PROMPTS * 2), n=1)
    longer = extend(PLAIN.model, both.select(both.max_length == 2), **PLAIN.inputs(), n=1)
    assert_same_draws(longer, PLAIN.draw(k=4, max_new_tokens=2))


def test_a_selection_needs_its_own_inputs():
    chosen = PLAIN.draw().select([0, 1])
    with pytest.raises(InputError, match="got 4 inputs, and the sample was drawn for 2"):
        extend(PLAIN.model, chosen, **PLAIN.inputs(), n=1)
    with pytest.raises(ChangedModelError):
        extend(PLAIN.model, chosen, **PLAIN.inputs_of([1, 0]), n=1)


def test_what_cannot_be_joined_is_named():
    samples, design, distinct = PLAIN.draw(), KINDS["systematic_beam"], KINDS["distinct"].draw()
    for parts, message in [
        ([], "nothing to join"),
        ([samples, samples, PLAIN.draw(temperature=0.5)], "0 and 2 .* temperature=1.0 and temperature=0.5"),
        ([samples, design.draw()], "strategy="),
        ([distinct, distinct.draws], "only one of them has"),
        ([design.draw(k=2), design.draw(k=3)], "2 and 3 rows per input"),
    ]:
        with pytest.raises(InputError, match=message):
            Samples.cat(parts)
    with pytest.raises(InputTypeError, match="part 1 is a Tensor"):
        Samples.cat([samples, samples.sequences])
