"""`Grammar.tokens`, against enumeration and against the same catalogue as a Python function."""

import math
import random

import numpy as np
import pytest
import torch
from tiny_models import observe
from toys import (
    EOS,
    assert_follows,
    drawn,
    enumerate_sequences,
    model_distribution,
    ordered_pair_distribution,
    padded_batch,
    plain_logits,
    tiny_llama,
    tiny_t5,
)

from sbs_decode import Grammar, Samples, extend, rescore, sample
from sbs_decode.errors import ChangedModelError, GrammarError, InputError, InputTypeError

# They are ragged, one is listed twice, one starts another, and one brings its own EOS.
ITEMS = [[2], [2, 3], [4, 0, 2], [2, 3], [4, 0, 4], [3, 3, EOS], [4, 2]]
PROMPTS = [[2, 3, 4], [3]]


def ended(items):
    return {(*item, EOS) if item[-1] != EOS else tuple(item) for item in items}


def following(items, prefix):
    return sorted({each[len(prefix)] for each in ended(items) if each[:-1][: len(prefix)] == tuple(prefix)})


def distribution(model, prompt, conditional):
    if conditional:
        free = model_distribution(model, prompt, 4)
        total = math.log(sum(math.exp(free[each]) for each in ended(ITEMS)))
        return {each: free[each] - total for each in ended(ITEMS)}

    def masked(prefix):
        logits, allowed = plain_logits(model, prompt, prefix)[-1], following(ITEMS, prefix)
        return logits.where(torch.isin(torch.arange(5), torch.tensor(allowed)), -math.inf).log_softmax(-1)

    return enumerate_sequences(masked, 4)


def draw(model, items=ITEMS, **options):
    options = {"k": 3, "seed": 0, "max_new_tokens": 4} | options
    return sample(model, **padded_batch(model, PROMPTS), grammar=Grammar.tokens(items), **options)


@pytest.mark.parametrize("conditional", [None, True])
@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_pairs_of_items_follow_the_enumerated_distribution(build, conditional):
    model, repeats = build(), 1500
    pairs = [*map(tuple, drawn(draw(model, k=2, repeats=repeats, conditional=conditional)))]
    for index, prompt in enumerate(PROMPTS):
        expected = ordered_pair_distribution(distribution(model, prompt, conditional))
        assert_follows(pairs[index * repeats : (index + 1) * repeats], expected)


@pytest.mark.parametrize("conditional", [False, True])
def test_a_wide_sample_holds_each_item_once_with_its_probability(conditional):
    samples = draw(model := tiny_llama(), k=10, conditional=conditional)
    for prompt, rows, weights in zip(PROMPTS, drawn(samples), samples.weights().tolist(), strict=True):
        expected = distribution(model, prompt, conditional)
        assert sorted(rows) == sorted(expected)
        assert weights[:6] == pytest.approx([math.exp(expected[row]) for row in rows], abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_catalogues_give_the_sample_that_a_function_gives(seed):
    rng, model = random.Random(seed), (tiny_llama, tiny_t5)[seed % 2](vocab_size=7)
    items = [rng.choices([0, 2, 3, 4, 5, 6], k=rng.randint(1, 5)) for _ in range(rng.randint(1, 80))]
    options = {"k": rng.randint(1, 30), "seed": seed, "max_new_tokens": 6, "conditional": seed % 3 == 0}
    options |= rng.choice([{}, {"repeats": 2}, {"temperature": 0.5}, {"repetition_penalty": 1.5}])
    start = 1 if model.config.is_encoder_decoder else 3
    expected = sample(
        model,
        **padded_batch(model, PROMPTS) | options,
        prefix_allowed_tokens_fn=lambda _, ids: following(items, ids[start:].tolist()),
    )
    samples = draw(model, items, **options)
    assert drawn(samples) == drawn(expected)
    torch.testing.assert_close(samples.log_probs, expected.log_probs, atol=1e-5, rtol=0)


def test_the_model_runs_only_where_there_is_a_choice():
    model, rows = tiny_llama(), []
    observe(model.lm_head, lambda _, __, logits: rows.append(len(logits)))
    samples = draw(model, [[2, 3, 4], [2, 4, 4], [3, 0, 0]])
    assert samples.lengths.eq(4).all()
    assert rows[-2:] == [2, 2]  # the prompts, and the prefix (2,) of each


def test_lookup_gives_each_row_its_place_among_the_items():
    samples = draw(tiny_t5(), k=7)
    places = {next(iter(ended([item]))): ITEMS.index(item) for item in ITEMS}
    expected = [[*map(places.get, rows), -1] for rows in drawn(samples)]
    assert Grammar.tokens(ITEMS).catalogue.lookup(samples).tolist() == expected


def test_a_function_can_narrow_a_catalogue():
    samples = draw(tiny_t5(), k=9, conditional=True, prefix_allowed_tokens_fn=lambda *_: [EOS, 2, 4])
    assert [sorted(rows) for rows in drawn(samples)] == [[(2, EOS), (4, 2, EOS)]] * 2


@pytest.mark.parametrize("conditional", [False, True])
def test_a_saved_sample_is_rescored_and_extended_with_its_catalogue(conditional, tmp_path):
    model, grammar = tiny_t5(), Grammar.tokens(ITEMS[::-1])
    draw(model, k=2, conditional=conditional).save(tmp_path / "samples")
    samples, inputs = Samples.load(tmp_path / "samples"), padded_batch(model, PROMPTS)
    log_probs = rescore(model, samples, **inputs, grammar=grammar)
    torch.testing.assert_close(log_probs, samples.log_probs, atol=1e-5, rtol=0)
    longer = extend(model, samples, **inputs, n=3, grammar=grammar)
    assert drawn(longer) == drawn(draw(model, k=5, conditional=conditional))
    with pytest.raises(InputError, match="does not keep its catalogue"):
        extend(model, samples, **inputs, n=1)
    with pytest.raises(ChangedModelError):
        extend(model, samples, **inputs, n=1, grammar=Grammar.tokens([*ITEMS, [4, 0]]))


def test_reinforce_gives_the_gradient_of_the_masked_expected_reward():
    model, grammar = tiny_llama(), Grammar.tokens(ITEMS)
    weight, inputs = model.lm_head.weight, padded_batch(model, PROMPTS)
    expected = 0
    for prompt in PROMPTS:
        for row in ended(ITEMS):
            logits = model(torch.tensor([[*prompt, *row[:-1]]])).logits[0, len(prompt) - 1 :]
            totals = [each[following(ITEMS, row[:step])].logsumexp(0) for step, each in enumerate(logits)]
            expected += len(row) * (logits[range(len(row)), list(row)].sum() - sum(totals)).exp()
    [expected] = torch.autograd.grad(expected, weight)

    samples = draw(model, k=3, repeats=1000)
    log_probs = rescore(model, samples, **inputs, grammar=grammar)
    [gradient] = torch.autograd.grad(
        (samples.reinforce_coefficients(samples.lengths) * log_probs).sum(), weight
    )
    assert (gradient / 1000 - expected).norm() < 0.03 * expected.norm()


def test_every_form_of_the_same_items_is_the_same_grammar():
    items = [[2, 3], [4, 4], [2, 2]]
    forms = [torch.tensor(items), np.array(items, np.uint8), map(tuple, items), [*torch.tensor(items * 2)]]
    assert {*map(Grammar.tokens, forms)} == {Grammar.tokens(items)} != {Grammar.tokens([*items, [2]])}


@pytest.mark.parametrize(
    ("items", "error", "message"),
    [
        ([], GrammarError, "is empty"),
        (torch.zeros(0, 4, dtype=torch.long), GrammarError, "is empty"),
        ([[2], []], GrammarError, "item 1 of the catalogue has no tokens"),
        (torch.tensor([[2, 3], [-100, 2]]), GrammarError, "item 1 of the catalogue holds -100"),
        ([[2], [2**40]], GrammarError, "item 1 of the catalogue holds"),
        ([[2**70]], InputTypeError, "sequences of token ids"),
        ([2, 3], InputTypeError, "sequences of token ids"),
        (["Italy"], InputTypeError, "sequences of token ids"),
        ([[2.5]], InputTypeError, "sequences of token ids"),
        (torch.ones(2, 2), InputTypeError, "integer tensor"),
        (torch.tensor([2, 3]), InputTypeError, r"the shape \[2\]"),
        (torch.tensor(2), InputTypeError, r"the shape \[\]"),
        (None, InputTypeError, "sequences of token ids"),
    ],
)
def test_faulty_items_are_refused(items, error, message):
    with pytest.raises(error, match=message):
        Grammar.tokens(items)


@pytest.mark.parametrize("conditional", [False, True])
@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([[2, 5]], {}, "holds the id 5, and the model has 5 tokens"),
        ([[2, EOS, 0]], {}, "goes on after the id 1"),
        ([[2, 3, 4]], {"max_new_tokens": 2}, "at least 3, got 2"),
        ([[2, 3, 4]], {"max_new_tokens": 3, "forced_eos_token_id": EOS}, "at least 4, got 3"),
        ([[2, 3]], {"eos_token_id": None}, "no EOS"),
        ([[2], [2, 3]], {"eos_token_id": [EOS, 4]}, "pass one of them"),
        ([[2, 3], [3, 3]], {"forced_bos_token_id": 2}, "begin every item with it"),
    ],
)
def test_a_catalogue_that_does_not_fit_the_request_is_refused(items, options, message, conditional):
    with pytest.raises(GrammarError, match=message):
        draw(tiny_t5(), items, conditional=conditional, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stopping_criteria": [lambda ids, _: ids[:, -1] == 4]}, "could cut it"),
        ({"remove_invalid_values": True}, "would be undone"),
    ],
)
def test_what_would_let_other_rows_through_the_mask_is_refused(options, message):
    with pytest.raises(GrammarError, match=message):
        draw(tiny_t5(), **options)
    assert {*drawn(draw(tiny_t5(), conditional=True, **options))[0]} <= ended(ITEMS)


@pytest.mark.parametrize(
    ("options", "end"),
    [
        ({"eos_token_id": [EOS, 4]}, (EOS,)),
        ({"forced_bos_token_id": 2, "forced_eos_token_id": EOS}, (EOS,)),
        ({"strategy": "systematic_beam"}, (EOS,)),
        ({"eos_token_id": None, "max_new_tokens": 2}, ()),
        ({"max_new_tokens": 2, "conditional": True}, ()),
    ],
)
def test_other_ways_to_end_give_each_item_once(options, end):
    samples = draw(tiny_t5(), [[2, 3], [2, 0]], k=5, **options)
    assert [sorted(rows) for rows in drawn(samples)] == [[(2, 0, *end), (2, 3, *end)]] * 2
