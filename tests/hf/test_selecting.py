"""`distinct_by` and `accept` through `sample`, `generate`, `extend` and `rescore`."""

from itertools import groupby

import pytest
import torch
import transformers
from tiny_models import observe
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import Samples, extend, install, rescore, sample
from sbs_decode.errors import ChangedModelError, InputError

PROMPTS = [[2, 3, 4, 3], [2, 4]]
both_kinds = pytest.mark.parametrize("build", [tiny_llama, tiny_t5])


class Letters:
    """Tokens 3 and 4 spell the same letter, and a run of one letter is written once."""

    def decode(self, ids, skip_special_tokens):
        return "".join(letter for letter, _ in groupby(["c", "", "a", "b", "b"][token] for token in ids))


def has_a(index, text):
    return "a" in text


def setup(build):
    model = build()
    return model, padded_batch(model, PROMPTS) | {"tokenizer": Letters(), "max_new_tokens": 5}


def assert_same(one, other):
    assert (drawn(one), drawn(one.draws or one)) == (drawn(other), drawn(other.draws or other))
    torch.testing.assert_close(one.weights(), other.weights(), atol=1e-4, rtol=0)


@both_kinds
def test_texts_are_distinct_and_the_draws_are_a_plain_sample(build):
    model, inputs = setup(build)
    samples = sample(model, **inputs, k=6, seed=0, distinct_by="text")
    assert [len(set(texts)) for texts in samples.texts(Letters())] == [6, 6]
    assert_rescores(model, PROMPTS, samples)
    sizes = samples.draws.valid.sum(1)
    assert sizes.max() > 7
    plain = sample(model, **inputs, k=int(sizes.max()), seed=0).cut(sizes)
    assert_same(samples.draws, plain)
    for rows in (samples, samples.draws):
        log_probs = rescore(model, rows, **inputs, distinct_by="text")
        torch.testing.assert_close(log_probs[rows.valid], rows.log_probs[rows.valid], atol=1e-4, rtol=0)


def test_generate_takes_the_arguments_also_from_a_config():
    install()
    model, inputs = setup(tiny_llama)
    expected = sample(model, **inputs, k=3, seed=1, distinct_by="text", accept=has_a)
    options = {"strategy": "stochastic_beam", "num_beams": 3, "seed": 1, "distinct_by": "text"}
    assert torch.equal(model.generate(**inputs, **options, accept=has_a), expected.sequences)
    config = transformers.GenerationConfig(**options, return_dict_in_generate=True)
    assert_same(model.generate(**inputs, generation_config=config, accept=has_a), expected)


@both_kinds
def test_extending_gives_more_keys_and_asks_about_new_texts_only(build):
    model, inputs = setup(build)
    asked = []

    def accept(index, text):
        asked.append((index, text))
        return has_a(index, text)

    options = inputs | {"seed": 0, "repeats": 2, "distinct_by": "text", "accept": accept}
    at_once = sample(model, **options, k=5)
    first = sample(model, **options, k=2)
    asked.clear()
    assert_same(extend(model, first, **options, n=3), at_once)
    texts = zip(first.draws.texts(Letters()), first.draws.valid.sum(1), strict=True)
    old = {(search // 2, text) for search, (row, size) in enumerate(texts) for text in row[:size]}
    assert asked
    assert not old & set(asked)
    uneven = extend(model, first, **options, n=[3, 0, 1, 0])
    assert uneven.valid.sum(1).tolist() == [5, 2, 3, 2]
    assert not uneven.capped.any()
    assert_same(extend(model, uneven, **options, n=[0, 3, 2, 3]), at_once)


def test_results_can_be_joined_saved_and_extended(tmp_path):
    model, inputs = setup(tiny_llama)
    inputs |= {"distinct_by": "text", "accept": has_a}
    first = sample(model, **inputs, k=2, seed=0)
    Samples.cat([first.select(0), first.select(1)]).save(tmp_path / "samples")
    loaded = Samples.load(tmp_path / "samples")
    torch.testing.assert_close(loaded.acceptance.value, first.acceptance.value)
    assert_same(extend(model, loaded, **inputs, n=2), sample(model, **inputs, k=4, seed=0))


def test_a_capped_input_can_be_given_more_draws():
    model, inputs = setup(tiny_llama)
    first = sample(model, **inputs, k=6, seed=0, distinct_by="text", max_draws=6)
    assert first.capped.any()
    assert_same(
        extend(model, first, **inputs, n=0, max_draws=200),
        sample(model, **inputs, k=6, seed=0, distinct_by="text"),
    )


@both_kinds
@pytest.mark.parametrize("has_trace", [True, False])
def test_extend_takes_one_n_per_input(build, has_trace):
    model, inputs = setup(build)
    at_once, first = (sample(model, **inputs, k=k, seed=0) for k in (6, 1))
    uneven = extend(model, first if has_trace else first.head(1), **inputs, n=[0, 3])
    assert_same(uneven, at_once.cut([1, 4]))
    assert_same(uneven.head(2), at_once.cut([1, 2]))
    torch.testing.assert_close(uneven.head(2).threshold, at_once.cut([1, 2]).threshold, atol=1e-4, rtol=0)
    assert_same(extend(model, uneven, **inputs, n=torch.tensor([5, 2])), at_once)
    assert_same(extend(model, uneven, **inputs, n=[0, 0]), uneven)


def test_an_n_of_0_runs_no_rows_for_its_input():
    model, inputs = setup(tiny_llama)
    first, rows = sample(model, **inputs, k=4, seed=0), []
    observe(model.lm_head, lambda _, given, logits: rows.append(len(logits)))
    extend(model, first, **inputs, n=[0, 1])
    assert set(rows[1:]) == {1}


def test_mistakes_are_named():
    model, inputs = setup(tiny_llama)
    keyed = sample(model, **inputs, k=3, seed=0, distinct_by=len, accept=has_a)
    for message, call in [
        ("pass `tokenizer`", lambda: sample(model, **inputs | {"tokenizer": None}, k=2, accept=has_a)),
        (
            "order of the draws",
            lambda: sample(model, **inputs, k=2, accept=has_a, strategy="systematic_beam"),
        ),
        ("drawn with `distinct_by`", lambda: extend(model, keyed, **inputs, n=1, accept=has_a)),
        ("drawn with `accept`", lambda: extend(model, keyed, **inputs, n=1, distinct_by=len)),
        ("cannot change", lambda: extend(model, keyed, **inputs, n=1, distinct_by="text", accept=has_a)),
        ("result that holds them", lambda: extend(model, keyed.draws, **inputs, n=1)),
        ("3 values of n for 2 inputs", lambda: extend(model, keyed, **inputs, n=[1, 1, 1])),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    with pytest.raises(ChangedModelError):
        extend(model, keyed, **inputs, n=1, distinct_by=bool, accept=has_a)


@pytest.mark.parametrize("selection", [{"distinct_by": "text"}, {"accept": has_a}])
def test_references_are_refused_where_nothing_would_use_them(selection):
    model, inputs = setup(tiny_llama)
    with pytest.raises(InputError, match="`references`"):
        sample(model, **inputs, k=2, references=["a", "b"], **selection)
