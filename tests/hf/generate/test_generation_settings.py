"""Which settings apply, which are refused, and that the record of them can be replayed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import EOS, drawn, tiny_llama, tiny_t5
from transformers import GenerationConfig

from sbs_decode import sample

PROMPT = torch.tensor([[3, 4, 5]])
BASE = {"k": 6, "seed": [0], "max_new_tokens": 4}
SAMPLING = {
    "temperature": 0.5,
    "top_k": 3,
    "top_p": 0.6,
    "top_h": 0.5,
    "min_p": 0.3,
    "typical_p": 0.5,
    "epsilon_cutoff": 0.1,
    "eta_cutoff": 0.5,
    "repetition_penalty": 2.0,
    "encoder_repetition_penalty": 2.0,
    "no_repeat_ngram_size": 1,
    "encoder_no_repeat_ngram_size": 1,
    "exponential_decay_length_penalty": (1, 2.0),
}
STRUCTURAL = {
    "eos_token_id": [EOS, 6],
    "forced_eos_token_id": EOS,
    "suppress_tokens": [2, 7],
    "begin_suppress_tokens": [2, 7],
    "bad_words_ids": [[6]],
    "sequence_bias": [[[6], 2.0]],
    "min_length": 6,
    "min_new_tokens": 3,
}
# In transformers 5.17 the length penalty fails when EOS is masked or missing.
COMBINABLE = {name: value for name, value in (SAMPLING | STRUCTURAL).items() if "decay" not in name}
REFUSED = {
    "length_penalty": 2.0,
    "early_stopping": True,
    "num_beam_groups": 2,
    "diversity_penalty": 1.0,
    "penalty_alpha": 0.6,
    "dola_layers": "high",
    "constraints": ["a constraint"],
    "force_words_ids": [[3]],
    "prompt_lookup_num_tokens": 3,
    "assistant_early_exit": 1,
    "use_mtp": True,
    "output_logits": True,
    "output_attentions": True,
    "output_hidden_states": True,
    "max_time": 5.0,
    "token_healing": True,
    "guidance_scale": 2.0,
    "cache_implementation": "static",
}
REFUSED_ARGUMENTS = {"assistant_model": object(), "streamer": object(), "synced_gpus": True}


def with_defaults(**settings):
    model = tiny_llama(10)
    vars(model.generation_config).update(settings, do_sample=True)
    return model


def config(**settings):
    result = GenerationConfig()
    vars(result).update(settings)
    return result


def is_same(first, second):
    return drawn(first) == drawn(second) and torch.allclose(first.log_probs, second.log_probs)


@pytest.fixture(scope="module")
def plain():
    return sample(with_defaults(), PROMPT, **BASE)


@pytest.mark.parametrize("name", SAMPLING)
def test_sampling_settings_apply_only_when_passed(name, plain):
    setting = {name: SAMPLING[name]}
    assert is_same(sample(with_defaults(**setting), PROMPT, **BASE), plain)
    assert is_same(sample(with_defaults(**setting), PROMPT, **BASE, generation_config=config()), plain)

    passed = sample(with_defaults(), PROMPT, **BASE, **setting)
    assert not is_same(passed, plain)
    assert is_same(sample(with_defaults(), PROMPT, **BASE, generation_config=config(**setting)), passed)


@pytest.mark.parametrize("name", STRUCTURAL)
def test_structural_settings_apply_from_the_checkpoint(name, plain):
    setting = {name: STRUCTURAL[name]}
    from_checkpoint = sample(with_defaults(**setting), PROMPT, **BASE)
    assert not is_same(from_checkpoint, plain)
    assert is_same(from_checkpoint, sample(with_defaults(), PROMPT, **BASE, **setting))


def test_the_default_top_k_of_50_never_applies():
    assert sample(tiny_t5(60), PROMPT, k=60, max_new_tokens=1).valid.all()


@pytest.mark.parametrize("name", REFUSED)
def test_options_without_meaning_are_refused_unless_only_shipped(name, plain):
    setting = {name: REFUSED[name]}
    for arguments in (setting, {"generation_config": config(**setting)}):
        with pytest.raises(ValueError, match=f"`{name}` cannot be used"):
            sample(with_defaults(), PROMPT, **BASE, **arguments)
    assert is_same(sample(with_defaults(**setting), PROMPT, **BASE), plain)


@pytest.mark.parametrize(("name", "value"), [*REFUSED_ARGUMENTS.items(), ("custom_generate", print)])
def test_arguments_without_meaning_are_refused(name, value):
    with pytest.raises(ValueError, match=f"`{name}` cannot be used"):
        sample(with_defaults(), PROMPT, **BASE, **{name: value})


def test_an_unknown_argument_is_named():
    with pytest.raises(ValueError, match="temprature"):
        sample(with_defaults(), PROMPT, **BASE, temprature=0.5)


@pytest.mark.parametrize("option", [{"use_cache": False}, {"prefill_chunk_size": 2}, {"length_penalty": 0.0}])
def test_options_that_leave_the_distribution_alone_are_accepted(option, plain):
    assert is_same(sample(with_defaults(), PROMPT, **BASE, **option), plain)


def some_of(settings):
    return st.sets(st.sampled_from(sorted(settings)), max_size=3).map(
        lambda names: {n: settings[n] for n in names}
    )


@given(from_checkpoint=some_of(STRUCTURAL), passed=some_of(COMBINABLE), turn_off=st.booleans())
def test_the_recorded_settings_bring_back_the_sample(from_checkpoint, passed, turn_off):
    off = {name: 0 if name.startswith("min_") else None for name in from_checkpoint if turn_off}
    first = sample(with_defaults(**from_checkpoint), PROMPT, k=6, max_length=7, **off | passed)
    assert is_same(sample(with_defaults(**from_checkpoint), PROMPT, k=6, **first.settings), first)
    assert is_same(sample(with_defaults(), PROMPT, k=6, **first.settings), first)


def test_callbacks_are_recorded_by_name():
    samples = sample(with_defaults(), PROMPT, **BASE, prefix_allowed_tokens_fn=lambda *_: [3, 4])
    assert samples.settings["callbacks"] == ["prefix_allowed_tokens_fn"]


@pytest.mark.parametrize("shipped", [{"min_length": 6}, {"min_new_tokens": 3}])
@pytest.mark.parametrize("name", ["min_length", "min_new_tokens"])
def test_either_spelling_turns_off_a_checkpoints_minimum(shipped, name, plain):
    assert sample(with_defaults(**shipped), PROMPT, **BASE).settings["min_new_tokens"] == 3
    samples = sample(with_defaults(**shipped), PROMPT, **BASE, **{name: 0})
    assert (is_same(samples, plain), samples.settings["min_new_tokens"]) == (True, 0)


def test_either_spelling_replaces_a_checkpoints_limit(plain):
    assert is_same(sample(with_defaults(max_new_tokens=2), PROMPT, k=6, seed=[0], max_length=7), plain)


@pytest.mark.parametrize("name", ["max_length", "max_new_tokens"])
def test_none_turns_off_a_checkpoints_limit(name):
    samples = sample(with_defaults(**{name: 5}), PROMPT, k=1, seed=0, **{name: None})
    assert samples.settings["max_new_tokens"] == 512
