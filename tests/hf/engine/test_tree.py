"""Tree attention, and the engine that chooses it."""

import gc
import weakref

import architecture_checks as checks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import observe, random_prompts, tiny_model
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5
from transformers import AutoModelForSeq2SeqLM, DynamicCache

from sbs_decode import sample
from sbs_decode.hf.engine import pool_cache
from sbs_decode.hf.engine.buffers import Buffers
from sbs_decode.search.noise import root_keys
from sbs_decode.search.prefixes import Trie
from sbs_decode.strategies.stochastic_beam import stochastic_beam

SEQ2SEQ = {"auto_class": AutoModelForSeq2SeqLM}
CACHES = pytest.mark.parametrize("cache", ["pool", "masked"])


@pytest.mark.parametrize(
    ("model_type", "options", "decoder"),
    [
        ("llama", {}, "TreeRunner"),
        ("gpt2", {}, "TreeRunner"),
        ("gpt_oss", {"sliding_window": 8}, "TreeRunner"),
        ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 1.0}, "TreeRunner"),
        ("t5", SEQ2SEQ, "TreeRunner"),
        ("marian", SEQ2SEQ, "TreeRunner"),
        ("m2m_100", SEQ2SEQ, "TreeRunner"),
        ("mistral", {}, "RowDecoder"),  # its window has dropped part of the prompt
        ("bloom", {}, "RowDecoder"),
        ("deepseek_v3", {}, "RowDecoder"),
        ("jamba", {}, "RowDecoder"),
        ("bart", {}, "UnpaddedDecoders"),
    ],
)
@CACHES
def test_each_decoder_scores_prefixes_of_any_lengths(model_type, options, decoder, cache):
    model, prompts = tiny_model(model_type, **options), random_prompts(2, 6, 4)
    inputs = padded_batch(model, prompts)
    with checks.preferring(cache):
        assert checks.decoder_of(model, inputs) == decoder
        samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=6)
        assert_rescores(model, prompts, samples, tolerance=checks.TOLERANCE)
        checks.assert_any_depths_agree(model, inputs, samples)


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
@CACHES
def test_a_pass_serves_all_depths_after_one_for_missing_ancestors(build, cache):
    model, rows = build(9), []
    observe(model.lm_head, lambda _, __, logits: rows.append(len(logits)))

    def expand(engine):
        trie = Trie(2)
        checks.scores_after(engine, trie, [(0, (3,))])
        checks.scores_after(engine, trie, [(0, (3, 4, 5)), (1, (6,)), (0, (7, 8))])
        checks.scores_after(engine, trie, [(0, (3, 4, 5, 6)), (0, (3, 2))])
        return rows[1:]

    with checks.preferring(cache):
        assert checks.on_engine(model, padded_batch(model, [[2, 3], [4]]), expand) == [1, 2, 3, 2]


@CACHES
@settings(max_examples=15)
@given(
    build=st.sampled_from([tiny_llama, tiny_t5]),
    k=st.integers(1, 9),
    repeats=st.integers(1, 2),
    temperature=st.sampled_from([0.2, 1.0]),
    seed=st.integers(0, 99),
)
def test_it_equals_rows_while_inputs_end_and_the_cache_is_compacted(
    cache, build, k, repeats, temperature, seed
):
    model = build(12, seed).double()
    arguments = padded_batch(model, [[2, 3, 4], [5], [6, 7], [8, 9, 10, 11]])
    arguments |= {"k": k, "repeats": repeats, "temperature": temperature, "seed": seed, "max_new_tokens": 25}
    with checks.preferring("rows"):
        expected = sample(model, **arguments)
    with checks.preferring(cache), pytest.MonkeyPatch.context() as patch:
        patch.setattr(Buffers, "steps_ahead", 2)
        patch.setattr(pool_cache, "_STEPS_AHEAD", 1)
        samples = sample(model, **arguments)
    assert drawn(samples) == drawn(expected)
    torch.testing.assert_close(samples.log_probs, expected.log_probs, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_window_that_the_callers_cache_does_not_know_keeps_the_models_own_masks():
    model, prompts = tiny_model("mistral"), random_prompts(3)
    samples = sample(
        model, **padded_batch(model, prompts), past_key_values=DynamicCache(), k=3, max_new_tokens=8
    )
    assert_rescores(model, prompts, samples)


@pytest.mark.parametrize(
    ("model_type", "options"), [("llama", {}), ("gemma2", {"sliding_window": 142}), ("t5", SEQ2SEQ)]
)
def test_long_prompts_and_sources_are_read_whole(model_type, options):
    model, prompts = (
        tiny_model(model_type, max_position_embeddings=256, **options),
        random_prompts(140, 9, 70),
    )
    inputs = padded_batch(model, prompts)
    assert checks.decoder_of(model, inputs) == "TreeRunner"
    samples = sample(model, **inputs, k=8, seed=0, max_new_tokens=6)
    assert_rescores(model, prompts, samples, tolerance=checks.TOLERANCE)


@pytest.mark.parametrize("decoder", ["pool", "masked", "rows"])
@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_an_engine_can_be_searched_again(decoder, build):
    model = build(9)
    inputs, keys = padded_batch(model, [[2, 3], [4] * 70]), root_keys([0, 1], 2)
    with checks.preferring(decoder):
        twice = checks.on_engine(
            model, inputs, lambda engine: [stochastic_beam(engine, keys, 4) for _ in "12"]
        )
    assert [*map(drawn, twice)] == [drawn(sample(model, **inputs, k=4, seed=[0, 1], max_new_tokens=6))] * 2


@pytest.mark.parametrize("decoder", ["pool", "masked", "rows"])
def test_the_cache_is_freed_when_the_call_returns(decoder):
    """A reference cycle would keep a GPU's memory until the collector happens to run."""
    model = tiny_t5(9)
    gc.disable()
    try:
        with checks.preferring(decoder):
            held = checks.on_engine(
                model,
                padded_batch(model, [[2, 3]]),
                lambda engine: [
                    weakref.ref(runner := engine.runner.runner),
                    weakref.ref(*getattr(runner, "_step", runner).prefill.caches.values()),
                ],
            )
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("decoder", ["pool", "masked", "rows"])
def test_bfloat16_is_as_close_to_float64_as_a_plain_pass(decoder):
    model, prompts = tiny_model("llama", head_dim=64).bfloat16(), random_prompts(100)
    for layer in model.model.layers:  # sharp attention, whose scores need their precision
        layer.self_attn.q_proj.weight.data *= 6
    with checks.preferring(decoder):
        samples = sample(model, torch.tensor(prompts), k=30, seed=0, max_new_tokens=8, eos_token_id=None)

    def plain(model):
        logits = model(samples.sequences).logits[:, 99:-1].double()
        return logits.log_softmax(-1).gather(2, samples.tokens[0, ..., None])[..., 0]

    stock, exact = plain(model), plain(model.double())
    assert samples.settings["dtype"] == "bfloat16"
    assert (samples.token_log_probs[0] - exact).norm() < 1.2 * (stock - exact).norm()
