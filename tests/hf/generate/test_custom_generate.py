"""The `custom_generate` folder gives what `generate(strategy=...)` gives, with no `install()`."""

import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tiny_media_models import tiny_media_model
from toys import padded_batch, tiny_llama, tiny_t5
from transformers import AutoModelForCausalLM, GenerationConfig, GenerationMixin

from sbs_decode import Samples, install, sample
from sbs_decode.errors import UnsupportedError, UnsupportedSettingError

ROOT = Path(__file__).parents[3]
FOLDER = {"custom_generate": str(ROOT), "trust_remote_code": True}
PROMPTS = [[2, 3, 4], [3]]
SETTINGS = {"num_beams": 3, "seed": 0, "max_new_tokens": 4}


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    """transformers copies the file that it runs into the user's cache."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])


def with_lora():
    return peft.get_peft_model(tiny_llama(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5, with_lora])
@pytest.mark.parametrize(
    "settings",
    [
        SETTINGS,
        SETTINGS | {"temperature": 0.5, "top_k": 3, "num_return_sequences": 2, "repeats": 2},
        SETTINGS | {"strategy": "systematic_beam"},
        SETTINGS | {"prefix_allowed_tokens_fn": lambda index, ids: [1, 3, 4]},
        {"generation_config": GenerationConfig(**SETTINGS, do_sample=True, temperature=0.5)},
    ],
)
def test_it_equals_generate_with_a_strategy(build, settings):
    model = build()
    model.generation_config.update(do_sample=True, top_p=0.5)  # a checkpoint's, which must not count
    inputs = padded_batch(model, PROMPTS)
    ids = model.generate(**inputs, **FOLDER, **settings)
    assert not hasattr(GenerationMixin.generate, "_takes_strategy")
    install()
    assert torch.equal(ids, model.generate(**inputs, **{"strategy": "stochastic_beam"} | settings))
    if "strategy" not in settings:
        assert torch.equal(ids, model.generate(**inputs, **FOLDER, **settings))


def test_it_returns_samples_and_keeps_the_hubs_options_from_the_model():
    model, prompt = tiny_llama(), torch.tensor(PROMPTS[:1])
    hub = {"revision": "main", "local_files_only": True, "token": False}
    samples = model.generate(prompt, **FOLDER, **hub, **SETTINGS, return_dict_in_generate=True)
    assert isinstance(samples, Samples)
    assert torch.equal(samples.weights(), sample(model, prompt, **SETTINGS).weights())
    with pytest.raises(UnsupportedSettingError, match="streamer"):
        model.generate(prompt, **FOLDER, **SETTINGS, streamer=object())


def test_a_checkpoint_can_carry_the_folder(tmp_path):
    stock, prompt = tiny_llama(), torch.tensor(PROMPTS[:1])
    stock.save_pretrained(tmp_path / "model")
    shutil.copytree(ROOT / "custom_generate", tmp_path / "model" / "custom_generate")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    expected = sample(stock, prompt, **SETTINGS).sequences
    assert torch.equal(model.generate(prompt, **SETTINGS), expected)
    assert torch.equal(model.generate(prompt, GenerationConfig(**SETTINGS)), expected)
    assert torch.equal(sample(model, prompt, **SETTINGS).sequences, expected)
    greedy = stock.generate(prompt, max_new_tokens=4)
    assert torch.equal(model.generate(prompt, strategy=None, max_new_tokens=4), greedy)


def test_a_pipelines_defaults_do_not_count():
    folder = ROOT / "tests" / "format_1" / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = tiny_llama(len(tokenizer), eos_token_id=None)
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    settings = SETTINGS | {"num_beams": 8, "return_tensors": True}
    results = pipeline("the green cat", **FOLDER, **settings)
    install()
    assert len(results) == 8
    assert results == pipeline("the green cat", strategy="stochastic_beam", **settings)


def test_whisper_is_refused():
    model, inputs = tiny_media_model("whisper", transformers.AutoModelForSpeechSeq2Seq)
    with pytest.raises(UnsupportedError, match=r"call `sbs_decode\.sample`"):
        model.generate(**inputs, **FOLDER, **SETTINGS)
