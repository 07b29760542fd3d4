"""`install`, and `generate` with a `strategy`, called directly and by pipelines."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models
from toys import tiny_llama
from transformers import GenerationConfig, GenerationMixin

from sbs_decode import Samples, install, sample

PROMPT = torch.tensor([[3, 4]])
STRATEGY = {"strategy": "stochastic_beam"}
SETTINGS = {"seed": 0, "max_new_tokens": 4}

FRESH_PROCESS = """
import sys
import sbs_decode
assert not {"torch", "transformers"} & set(sys.modules)

import torch
from transformers import GenerationMixin
stock, random_state = GenerationMixin.generate, torch.get_rng_state()
sbs_decode.sample, sbs_decode.install
assert GenerationMixin.generate is stock and torch.equal(torch.get_rng_state(), random_state)

from toys import tiny_llama
def stock_results():
    model, modes = tiny_llama(), [{}, {"do_sample": True}, {"num_beams": 3}]
    return [model.generate(torch.tensor([[3, 4]]), max_new_tokens=6, **mode).tolist() for mode in modes]
before = stock_results()
sbs_decode.install()
assert GenerationMixin.generate is not stock and stock_results() == before

assert "transformers.models.whisper.generation_whisper" not in sys.modules
from transformers import WhisperForConditionalGeneration
assert WhisperForConditionalGeneration.generate._takes_strategy
"""


@pytest.fixture
def model():
    install()
    return tiny_llama(8)


def expected(k, **settings):
    return sample(tiny_llama(8), PROMPT, k=k, **SETTINGS | settings).sequences


@pytest.mark.slow
def test_importing_changes_nothing_and_installing_keeps_stock_results():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], check=True, env=environment)


def test_no_earlier_test_has_left_it_installed():
    with pytest.raises(ValueError, match="strategy"):
        tiny_llama(8).generate(PROMPT, **STRATEGY, num_beams=2)


def test_installing_twice_wraps_once(model):
    once = GenerationMixin.generate
    install()
    assert GenerationMixin.generate is once


@pytest.mark.parametrize(
    "size", [{"num_beams": 3}, {"num_return_sequences": 3}, {"num_beams": 8, "num_return_sequences": 3}]
)
def test_k_has_two_spellings(model, size):
    assert torch.equal(model.generate(PROMPT, **STRATEGY, **SETTINGS, **size), expected(3))


def test_a_missing_k_or_an_unknown_strategy_is_named(model):
    with pytest.raises(ValueError, match="how many sequences"):
        model.generate(PROMPT, **STRATEGY)
    with pytest.raises(ValueError, match="unknown strategy 'stochastic'"):
        model.generate(PROMPT, strategy="stochastic", num_beams=2)


def test_fillers_in_a_plain_tensor_warn(model):
    with pytest.warns(UserWarning, match="filler"):
        assert len(model.generate(PROMPT, **STRATEGY, num_beams=9, max_new_tokens=1)) == 9


def test_a_saved_config_can_hold_the_strategy(model, tmp_path):
    settings = {"num_beams": 3, "do_sample": True, "temperature": 0.5, "return_dict_in_generate": True}
    GenerationConfig(**STRATEGY, **SETTINGS, **settings).save_pretrained(tmp_path)
    config = GenerationConfig.from_pretrained(tmp_path)
    for samples in (model.generate(PROMPT, generation_config=config), model.generate(PROMPT, config)):
        assert isinstance(samples, Samples)
        assert torch.equal(samples.sequences, expected(3, temperature=0.5))


def test_an_override_defined_later_follows_its_own_config_unless_told_not_to(model):
    class Override(transformers.LlamaForCausalLM):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    stock = model.generate(PROMPT, num_beams=3, max_new_tokens=4)
    model.__class__ = Override
    vars(model.generation_config).update(STRATEGY, num_beams=3)
    assert torch.equal(model.generate(PROMPT, **SETTINGS), expected(3))
    assert torch.equal(model.generate(PROMPT, GenerationConfig(**SETTINGS)), expected(3))
    assert torch.equal(model.generate(PROMPT, strategy=None, max_new_tokens=4), stock)


@pytest.mark.parametrize(
    ("when_built", "at_call"), [({}, {}), ({}, {"temperature": 0.3}), ({"temperature": 0.3}, {})], ids=str
)
def test_the_pipeline_gives_k_texts_per_prompt_under_the_users_settings_alone(when_built, at_call):
    install()
    letters = Tokenizer(models.BPE({chr(ord("A") + index): index for index in range(58)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token="A", padding_side="left"
    )
    model, prompts = tiny_llama(58, eos_token_id=None), ["ab", "cdefg", "hij"]
    model.generation_config.update(do_sample=True, top_p=0.5, suppress_tokens=[0])
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=tokenizer, device="cpu", **when_built
    )

    results = pipeline(prompts, batch_size=2, **STRATEGY, num_beams=4, **SETTINGS, **at_call)
    texts = [[each["generated_text"] for each in result] for result in results]
    assert [len(set(row)) for row in texts] == [4, 4, 4]

    for batch, rows in [(prompts[:2], texts[:2]), (prompts[2:], texts[2:])]:
        inputs = tokenizer(batch, padding=True, return_tensors="pt")
        samples = sample(model, **inputs, k=4, **SETTINGS, **when_built, **at_call)
        assert tokenizer.batch_decode(samples.sequences, skip_special_tokens=True) == [
            t for row in rows for t in row
        ]
