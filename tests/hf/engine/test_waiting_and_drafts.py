"""Waiting prefixes and drafted tokens change the passes of a search, and nothing in its result."""

import json
import math
import re

import pytest
import torch
from architecture_checks import mixing_depths
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_commands import tiny_tokenizer
from tiny_models import observe, random_prompts, tiny_model
from toys import (
    assert_follows,
    drawn,
    model_distribution,
    ordered_pair_distribution,
    padded_batch,
    plain_logits,
    tiny_llama,
    tiny_t5,
)
from transformers import AutoModelForSeq2SeqLM

from sbs_decode import extend, sample
from sbs_decode.errors import UndefinedDistributionError
from sbs_decode.hf import compat
from sbs_decode.hf.engine import pool_cache
from sbs_decode.hf.engine.tree import TreeRunner
from sbs_decode.strategies.stochastic_beam import stochastic_beam

PROMPTS = [[2, 3, 4], [5], [6, 7]]
FIELDS = ("log_probs", "gumbels", "threshold", "log_unsampled_mass", "token_log_probs", "token_entropies")


@pytest.fixture
def passes(monkeypatch):
    """For each pass, how far its rows are behind the deepest."""
    offsets, run = [], TreeRunner._run

    def noted(runner, trie, prefixes, live):
        offsets.append(trie.lengths[prefixes].max() - trie.lengths[prefixes])
        return run(runner, trie, prefixes, live)

    monkeypatch.setattr(TreeRunner, "_run", noted)
    with mixing_depths():
        yield offsets


def assert_as_in_step(model, prompts, fields=FIELDS, tolerance=1e-3, **arguments):
    """The sample equals that of a search in which every prefix runs at every step, without a cache."""
    arguments = padded_batch(model, prompts) | arguments
    samples, plain = (
        sample(model, **arguments),
        sample(model, **arguments, strategy=stochastic_beam, use_cache=False),
    )
    assert drawn(samples) == drawn(plain)
    for name in (*fields, "truncated"):
        torch.testing.assert_close(samples[name], plain[name], atol=tolerance, rtol=0)
    return samples


@settings(max_examples=25)
@given(
    build=st.sampled_from([tiny_llama, tiny_t5]),
    inputs=st.integers(1, 3),
    k=st.sampled_from([1, 2, 5, 40]),
    temperature=st.sampled_from([0.1, 0.4, 1.0]),
    length=st.sampled_from([1, 2, 7, 40]),
    seed=st.integers(0, 99),
)
def test_it_equals_the_search_in_step(build, inputs, k, temperature, length, seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool_cache, "_STEPS_AHEAD", 1)  # so that the pool grows
        arguments = {"k": k, "temperature": temperature, "max_new_tokens": length, "seed": seed}
        assert_as_in_step(build(12, seed).double(), PROMPTS[:inputs], **arguments)


def test_ordered_pairs_follow_enumeration(passes):
    model, size = tiny_llama(3), 3000
    samples = sample(model, torch.full((size, 1), 2), k=3, seed=0, max_new_tokens=3)
    assert any(each.any() for each in passes)
    pairs = ordered_pair_distribution(model_distribution(model, [2], 3))
    assert_follows([tuple(rows[:2]) for rows in drawn(samples)], pairs)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),
        ("gpt_oss", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.0}),
        *(
            (name, {"auto_class": AutoModelForSeq2SeqLM})
            for name in ("bart", "m2m_100", "marian", "mbart", "pegasus", "umt5")
        ),
    ],
)
def test_each_kind_of_positions_can_mix_depths(model_type, options, passes):
    if model_type == "umt5" and compat.transformers_version() < (5, 27):
        pytest.skip("its own cached decoding is off there")
    model = tiny_model(model_type, **options)
    assert_as_in_step(
        model, random_prompts(2, 5), k=20, seed=0, temperature=0.3, max_new_tokens=10, tolerance=1e-2
    )
    assert any(each.any() for each in passes)


def test_a_model_that_turns_out_to_read_the_length_runs_one_depth_at_a_time(passes):
    model = tiny_llama(12)

    def ask(_, args, kwargs):
        for value in kwargs.values():
            if hasattr(value, "get_seq_length"):
                value.get_seq_length()

    observe(model.model, before=True, hook=ask, with_kwargs=True)
    assert_as_in_step(model, PROMPTS, k=20, seed=0, temperature=0.3, max_new_tokens=8)
    assert passes
    assert not any(each.any() for each in passes)


@pytest.mark.parametrize(
    "arguments",
    [
        {"min_new_tokens": 4, "top_k": 6},
        {"forced_eos_token_id": 1, "forced_bos_token_id": 5},
        {"begin_suppress_tokens": [3, 4], "bad_words_ids": [[6]], "eos_token_id": [1, 7]},
        {"repetition_penalty": 1.5, "top_p": 0.95, "min_p": 0.01},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[3, 4]], "encoder_repetition_penalty": 1.5},
        {"prefix_allowed_tokens_fn": lambda index, ids: [1, 2 + index, 4 + len(ids), 5 + ids[-1] % 3]},
    ],
)
def test_processors_act_at_each_rows_own_length(arguments, passes):
    assert_as_in_step(tiny_t5(12), PROMPTS, k=20, seed=0, temperature=0.5, max_new_tokens=7, **arguments)
    assert any(each.any() for each in passes)


def test_the_references_are_followed_along_each_row(passes):
    watched = {"references": ["a b", "b", "a a"], "tokenizer": tiny_tokenizer()}
    fields = ("reference_probs",)
    assert_as_in_step(
        tiny_llama(8), PROMPTS, fields, k=20, seed=0, temperature=0.3, max_new_tokens=9, **watched
    )
    assert any(each.any() for each in passes)


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_its_trace_can_be_continued(build):
    model = build(12)
    inputs, arguments = padded_batch(model, PROMPTS), {"seed": 0, "temperature": 0.2, "max_new_tokens": 15}
    longer = extend(model, sample(model, **inputs, k=20, **arguments), **inputs, n=9)
    expected = sample(model, **inputs, k=29, **arguments)
    assert drawn(longer) == drawn(expected)
    torch.testing.assert_close(longer.log_unsampled_mass, expected.log_unsampled_mass, atol=1e-3, rtol=0)


def test_a_sequence_that_repeats_itself_takes_few_passes(passes):
    model = tiny_llama(12)
    for layer in model.model.layers:  # with no attention, each token follows from the last
        layer.self_attn.o_proj.weight.data.zero_()
    arguments = {"k": 1, "seed": 0, "temperature": 0.02, "max_new_tokens": 100, "eos_token_id": None}
    assert assert_as_in_step(model, PROMPTS[:1], **arguments).lengths.tolist() == [[100]]
    assert len(passes) < 30


def test_an_undefined_step_names_its_own_prefix(passes):
    model = tiny_llama(12)
    arguments = padded_batch(model, PROMPTS[:1]) | {
        "k": 60,
        "seed": 0,
        "temperature": 0.2,
        "max_new_tokens": 9,
    }
    last = {}
    observe(model.model.embed_tokens, before=True, hook=lambda _, ids: last.update(tokens=ids[0][:, -1]))

    def spoil(_, __, logits):
        if len(passes) > 3:
            logits[last["tokens"] == 5] = math.nan

    observe(model.lm_head, spoil)
    with pytest.raises(UndefinedDistributionError, match=r"after tokens \[.*5\]") as error:
        sample(model, **arguments)
    prefix = tuple(json.loads(re.search(r"\[.*\]", str(error.value))[0]))
    steps = (plain_logits(tiny_llama(12), PROMPTS[0], prefix[:-1]) / 0.2).log_softmax(-1)
    assert steps[range(len(prefix)), list(prefix)].sum() > -15  # a filler for a wait would be far less likely


def test_it_runs_when_torch_is_asked_for_deterministic_algorithms(passes):
    torch.use_deterministic_algorithms(True)
    try:
        assert_as_in_step(tiny_t5(12), PROMPTS, k=5, seed=0, max_new_tokens=5)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_suppressed_token_may_have_any_logit():
    model = tiny_llama(12)
    observe(model.lm_head, lambda _, __, logits: logits.index_fill(-1, torch.tensor(5), math.nan))
    assert_as_in_step(model, PROMPTS, k=5, seed=0, max_new_tokens=5, suppress_tokens=[5])


def test_children_that_tie_at_the_end_of_the_beam_keep_their_mass():
    bias = [[[token], -1e30] for token in range(2, 12)]
    arguments = {"k": 5, "seed": 0, "max_new_tokens": 2, "sequence_bias": bias}
    samples = sample(tiny_llama(12), torch.tensor([[2]]), **arguments)
    assert samples.log_unsampled_mass.item() == pytest.approx(-1e30)
