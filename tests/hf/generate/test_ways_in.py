"""However a request arrives, it is the one that its author meant, or an error."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import transformers
from tiny_models import random_prompts, tiny_model
from torch.distributed.fsdp import fully_shard
from toys import EOS, drawn, padded_batch, tiny_llama, tiny_t5
from transformers import GenerationConfig

from sbs_decode import expected_score, extend, install, rescore, sample
from sbs_decode.errors import InputError, UnsupportedError

PROMPT = torch.tensor([[3, 4]])
STRATEGY = {"strategy": "stochastic_beam"}


@pytest.mark.parametrize(
    ("written", "rows"), [({}, 16), ({"num_return_sequences": 1}, 4), ({"top_k": 50}, 16)]
)
def test_the_trainer_predicts_the_same_way_every_time(written, rows, tmp_path, monkeypatch):
    install()
    model, seen = tiny_t5(60), []
    monkeypatch.setattr(
        "sbs_decode.hf.generate.plugin.sample",
        lambda *args, **kwargs: seen.append(sample(*args, **kwargs)) or seen[-1],
    )
    tokens = {"pad_token_id": 0, "eos_token_id": EOS, "decoder_start_token_id": 0}
    config = GenerationConfig(
        **STRATEGY, num_beams=4, do_sample=True, temperature=0.3, max_new_tokens=5, **tokens | written
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        tmp_path,
        predict_with_generate=True,
        generation_config=config,
        per_device_eval_batch_size=2,
        use_cpu=True,
    )
    trainer = transformers.Seq2SeqTrainer(model, arguments)
    data = [{"input_ids": [3 + index, 4]} for index in range(4)]
    assert [len(trainer.predict(data).predictions) for _ in range(2)] == [rows, rows]
    assert [(each.settings["temperature"], each.settings.get("top_k")) for each in seen] == [
        (0.3, written.get("top_k"))
    ] * 4


def test_arguments_override_a_models_own_strategy_config():
    model = tiny_llama(9)
    vars(model.generation_config).update(STRATEGY, num_beams=4, temperature=0.3, top_k=5, length_penalty=2.0)
    samples = sample(model, PROMPT, temperature=0.5, max_new_tokens=3)
    assert (samples.valid.shape[1], samples.settings["temperature"], samples.settings["top_k"]) == (4, 0.5, 5)
    plain = sample(model, PROMPT, k=2, top_k=0, max_new_tokens=3)
    assert extend(model, plain, PROMPT, n=1).settings == plain.settings


def test_a_config_counts_rows_as_keywords_do():
    install()
    config = GenerationConfig(**STRATEGY, num_beams=4, num_return_sequences=1, max_new_tokens=3)
    assert len(tiny_llama().generate(PROMPT, generation_config=config)) == 1


@pytest.mark.parametrize("size", [{"num_beams": 4}, {"k": 4}, {"do_sample": True, "num_return_sequences": 4}])
def test_sample_as_custom_generate_is_refused(size):
    with pytest.raises(InputError, match="cannot be its `custom_generate`"):
        tiny_llama().generate(PROMPT, custom_generate=sample, max_new_tokens=3, **size)


def test_a_wrapper_may_look_at_the_result_and_its_own_errors_show():
    model, sizes = tiny_llama(), []
    expected, generate = sample(model, PROMPT, k=3, seed=0, max_new_tokens=3), model.generate

    def counting(*args, **kwargs):
        result = generate(*args, **kwargs)
        sizes.append(10 // len(result) + 1 // (2 - len(sizes)))
        return result

    model.generate = counting
    for _ in range(2):
        assert drawn(sample(model, PROMPT, k=3, seed=0, max_new_tokens=3)) == drawn(expected)
    with pytest.raises(ZeroDivisionError):
        sample(model, PROMPT, k=3, max_new_tokens=3)


def test_a_list_of_forced_languages_is_refused_and_the_advice_works():
    model = tiny_model("m2m_100", transformers.AutoModelForSeq2SeqLM)
    arguments = padded_batch(model, random_prompts(3, 4)) | {"k": 3, "max_new_tokens": 3}
    with pytest.raises(InputError, match="pass `decoder_input_ids`"):
        sample(model, **arguments, forced_bos_token_id=[38, 39])
    samples = sample(model, **arguments, decoder_input_ids=torch.tensor([[2, 38], [2, 39]]))
    assert samples.sequences[:, 1].tolist() == [38] * 3 + [39] * 3


def test_with_no_length_limit_translations_run_to_their_end(t5_small):
    model, tokenizer = t5_small
    text = "The committee will meet again next week to discuss the budget for the bridge and the harbour."
    inputs = tokenizer(f"translate English to French: {text}", return_tensors="pt")
    samples = sample(model, **inputs, k=2, seed=0, temperature=0.3)
    assert samples.lengths.min() > 20
    assert expected_score(samples, samples.texts(tokenizer), ["Le comité"]).truncated_mass == 0


@pytest.mark.parametrize(
    ("from_checkpoint", "passed", "prompt_length", "limit"),
    [
        ({}, {}, 3, 20),
        ({}, {}, 30, 11),
        ({"forced_eos_token_id": EOS}, {}, 30, 11),
        ({"max_length": 20}, {}, 3, 20),  # transformers' default, which old checkpoints and the trainer store
        ({"max_length": 9}, {}, 3, 6),
        ({"max_new_tokens": 4}, {}, 3, 4),
        ({}, {"max_length": 20}, 3, 17),
    ],
)
def test_the_default_limit_fits_the_models_positions(from_checkpoint, passed, prompt_length, limit):
    model, ids = tiny_model("gpt2", n_positions=40), torch.tensor(random_prompts(prompt_length))
    model.generation_config.update(**from_checkpoint, eos_token_id=None)
    with pytest.warns(UserWarning, match="default limit") if limit in (11, 20) else nullcontext():
        samples = sample(model, ids, k=2, seed=0, **passed)
    assert samples.lengths.tolist() == [[limit] * 2]
    torch.testing.assert_close(rescore(model, samples, ids), samples.log_probs, atol=1e-4, rtol=0)


def test_a_sharded_model_is_refused_by_name():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model = fully_shard(tiny_llama(), mesh=dist.init_device_mesh("cpu", (1,)))
        with pytest.raises(UnsupportedError, match="FSDP"):
            sample(model, PROMPT, k=2, seed=0)
    finally:
        dist.destroy_process_group()


def test_zero_3_is_refused_and_tensor_parallelism_needs_a_seed(monkeypatch):
    model = tiny_llama()
    model._tp_size = 2
    with pytest.raises(UnsupportedError, match="same `seed`"):
        sample(model, PROMPT, k=2, max_new_tokens=2)
    assert sample(model, PROMPT, k=2, seed=0, max_new_tokens=2).valid.all()
    monkeypatch.setattr("sbs_decode.hf.generate.arguments.is_deepspeed_zero3_enabled", lambda: True)
    with pytest.raises(UnsupportedError, match="ZeRO-3"):
        sample(model, PROMPT, k=2, seed=0)
