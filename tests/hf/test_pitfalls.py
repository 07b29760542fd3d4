"""Inputs on which other decoders have failed."""

import math

import pytest
import torch
from tiny_models import observe, random_prompts, tiny_model
from torch.profiler import ProfilerActivity, profile
from toys import EOS, assert_follows, assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import sample

PROMPT = torch.tensor([[3, 4]])
PROMPTS = [[3, 4], [5, 6, 7, 8, 9, 10, 11]]


def constant_model(logits):
    model = tiny_llama(len(logits))
    observe(model.lm_head, lambda _, __, output: torch.tensor(logits).expand_as(output).clone())
    return model


def test_a_thousand_tokens_at_temperature_0_01():
    model = tiny_llama(20, num_hidden_layers=1, eos_token_id=None)
    samples = sample(model, PROMPT, k=4, seed=0, temperature=0.01, max_new_tokens=1000)
    assert samples.lengths.eq(1000).all()
    assert len(set(drawn(samples)[0])) == 4
    for values in (samples.log_probs, samples.gumbels, samples.threshold, samples.weights()):
        assert values.isfinite().all()


def test_a_sharply_peaked_model_gives_distinct_rows():
    samples = sample(constant_model([0.0, 0.0, 200.0, 0.0, 0.0]), PROMPT, k=5, seed=0, max_new_tokens=4)
    assert len(set(drawn(samples)[0])) == 5


def test_temperature_applies_from_the_first_token():
    model = constant_model([math.log(p) for p in (0.6, 0.3, 0.1)])
    samples = sample(model, torch.tensor([[2]]), k=1, seed=0, repeats=4000, temperature=0.3, max_new_tokens=1)
    assert_follows(samples.tokens.flatten().tolist(), {0: 0.9076, 1: 0.0901, 2: 0.0023})


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_two_leaves_per_input_with_k_4(build):
    model, leaves = build(12), [{(3, EOS), (4, 5, EOS)}, {(6, EOS), (7, EOS)}]
    start = 1 if model.config.is_encoder_decoder else 7

    def allowed(index, ids):
        prefix = tuple(ids[start:].tolist())
        return [leaf[len(prefix)] for leaf in leaves[index] if leaf[: len(prefix)] == prefix]

    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=4, max_new_tokens=5, prefix_allowed_tokens_fn=allowed)
    assert [set(row) for row in drawn(samples)] == leaves
    assert samples.valid.tolist() == [[True, True, False, False]] * 2
    assert samples.weights().sum(1).tolist() == pytest.approx([1, 1])


def test_a_checkpoint_that_ships_top_p_still_reaches_all_100_tokens():
    model = constant_model([0.0] * 100)
    model.generation_config.update(do_sample=True, top_p=0.5)
    assert sorted(sample(model, PROMPT, k=100, max_new_tokens=1).tokens.flatten().tolist()) == [*range(100)]


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_an_input_that_ends_early_leaves_the_other_right(build):
    def stop_first_input(ids, scores):
        return (torch.arange(len(ids)) < len(ids) // 2) & (ids.shape[1] >= start + 2)

    model = build(12)
    start = 1 if model.config.is_encoder_decoder else 7
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=4, seed=0, max_new_tokens=8, stopping_criteria=[stop_first_input])
    assert samples.lengths.amax(1).tolist() == [2, 8]
    assert_rescores(model, PROMPTS, samples)


def test_a_forced_first_token_costs_nothing():
    model = tiny_t5(12)
    model.generation_config.forced_bos_token_id = 7
    samples = sample(model, PROMPT, k=4, seed=0, max_new_tokens=4)
    assert samples.tokens[..., 0].eq(7).all()
    assert samples.token_log_probs[..., 0].eq(0).all()
    assert torch.allclose(samples.log_probs, samples.token_log_probs[..., 1:].sum(-1))


@pytest.mark.parametrize(("pad_token_id", "filler"), [(0, 0), (EOS, EOS), (None, EOS)])
def test_finished_rows_are_padded(pad_token_id, filler):
    model = tiny_llama(pad_token_id=pad_token_id)
    samples = sample(model, PROMPT, k=30, seed=0, max_new_tokens=4)
    assert len(samples.lengths.unique()) > 1
    for row, length in zip(samples.sequences[:, 2:].tolist(), samples.lengths[0].tolist(), strict=True):
        assert length == (row.index(EOS) + 1 if EOS in row else 4)
        assert row[length:] == [filler] * (4 - length)
    assert_rescores(model, PROMPT.tolist(), samples)


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"repetition_penalty": 2.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 2.0},
        {"encoder_no_repeat_ngram_size": 1},
        {"bad_words_ids": [[0, 3, 4, 5]]},
        {"min_new_tokens": 2},
    ],
    ids=lambda settings: next(iter(settings), "plain"),
)
def test_padded_prompts_give_the_samples_of_each_alone(build, settings):
    model, settings = build(14), settings | {"k": 14, "max_new_tokens": 3}
    together = sample(model, **padded_batch(model, PROMPTS), seed=[5, 6], **settings)
    for row, prompt in enumerate(PROMPTS):
        alone = sample(model, torch.tensor([prompt]), seed=[5 + row], **settings)
        assert drawn(together)[row] == drawn(alone)[0]
        assert torch.allclose(together.log_probs[row], alone.log_probs[0], atol=1e-5)


@pytest.mark.parametrize("mask", [{"attention_mask": torch.tensor([[1, 1, 1], [1, 1, 0]])}, {}])
def test_right_padding_is_named(mask):
    with pytest.raises(ValueError, match=r"input 1 ends in padding.*pad on the left"):
        sample(tiny_llama(), torch.tensor([[3, 4, 2], [3, 4, 0]]), **mask, k=2, max_new_tokens=2)


def test_padded_decoder_prompts_are_named():
    ids = torch.tensor([[0, 3, 4], [0, 0, 4]])
    decoder = {"decoder_input_ids": ids, "decoder_attention_mask": torch.tensor([[1, 1, 1], [0, 1, 1]])}
    with pytest.raises(ValueError, match="padding in `decoder_input_ids`"):
        sample(tiny_t5(), PROMPT.repeat(2, 1), **decoder, k=2, max_new_tokens=2)


@pytest.mark.parametrize(("dtype", "tolerance_per_token"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("lengths", [(2, 7), (66, 70)])
def test_half_precision_models_keep_float64_sums(dtype, tolerance_per_token, lengths):
    model, prompts = tiny_model("llama").to(dtype), random_prompts(*lengths)
    samples = sample(model, **padded_batch(model, prompts), k=4, seed=0, max_new_tokens=8)
    assert {samples.log_probs.dtype, samples.gumbels.dtype, samples.threshold.dtype} == {torch.float64}
    assert_rescores(model, prompts, samples, tolerance=8 * tolerance_per_token)


@pytest.mark.parametrize("model_type", ["llama", "bart"])
def test_inputs_embeds_rescore(model_type):
    model = tiny_model(model_type)
    ids, mask = padded_batch(model, PROMPTS).values()
    embeds = model.get_input_embeddings()(ids)
    samples = sample(model, inputs_embeds=embeds, attention_mask=mask, k=3, seed=0, max_new_tokens=5)
    assert_rescores(model, PROMPTS, samples)


def test_a_model_outside_the_attention_interface_holds_a_long_prompt_once():
    model, stored = tiny_model("bloom"), []

    def note(module, args, kwargs):
        cache = next(each for each in kwargs.values() if hasattr(each, "layers"))
        stored.append(getattr(cache.layers[0], "_keys", None))

    observe(model, before=True, hook=note, with_kwargs=True)
    sample(model, torch.tensor(random_prompts(500)), k=8, seed=0, max_new_tokens=3)
    assert (stored[-1].shared.shape[::2], stored[-1].own_length) == ((1, 500), 2)


@pytest.mark.parametrize("window", [None, 1024])
def test_a_long_prompt_is_run_and_held_once(window):
    model, rows = tiny_model("mistral", sliding_window=window, head_dim=64, num_key_value_heads=4), []
    observe(model.model.embed_tokens, lambda _, inputs, __: rows.append(inputs[0].shape))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        sample(model, torch.tensor(random_prompts(2000)), k=64, seed=0, max_new_tokens=3)

    assert rows[0] == (1, 2000)
    assert all(shape[1] == 1 for shape in rows[1:])
    keys_of_64_windows = 64 * 1023 * (4 * 64) * 4
    assert max(event.self_cpu_memory_usage for event in profiled.events()) < keys_of_64_windows / 2


def test_a_prefix_with_every_token_masked_is_named():
    def allowed(index, ids):
        return [] if index == 1 and ids[-1] == 2 else [2, 3]

    model = tiny_llama(12)
    with pytest.raises(ValueError, match=r"input 1 .* step 1.*every token is masked"):
        sample(model, **padded_batch(model, PROMPTS), k=2, max_new_tokens=3, prefix_allowed_tokens_fn=allowed)


def test_nan_logits_are_named_even_if_the_checkpoint_would_hide_them():
    model = constant_model([0.0, 0.0, math.nan, 0.0, 0.0])
    model.generation_config.remove_invalid_values = True
    with pytest.raises(ValueError, match=r"input 0 .* step 0.*NaN"):
        sample(model, PROMPT, k=2, max_new_tokens=3)


@pytest.mark.parametrize("prompt_length", [6, 9])
def test_running_past_the_last_position_is_named(prompt_length):
    model = tiny_model("gpt2", n_positions=8)
    with pytest.raises(ValueError, match=r"has 8 positions.*`max_new_tokens`"):
        sample(model, torch.tensor(random_prompts(prompt_length)), k=3, seed=0, max_new_tokens=4)


def test_the_last_position_can_be_used_and_rotary_models_go_past_it():
    prompts = random_prompts(6)
    learned, rotary = tiny_model("gpt2", n_positions=8), tiny_model("llama", max_position_embeddings=8)
    for model, new_tokens in [(learned, 3), (rotary, 6)]:
        assert_rescores(model, prompts, sample(model, torch.tensor(prompts), k=3, max_new_tokens=new_tokens))
