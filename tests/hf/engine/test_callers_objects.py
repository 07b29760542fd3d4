"""The caller's model, config, cache and encoder outputs are left as they were found."""

import copy
import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from tiny_models import observe, random_prompts, tiny_model
from toys import assert_rescores, padded_batch, tiny_llama, tiny_t5

from sbs_decode import extend, optimize, sample

# The one name for a cache that every supported version of transformers takes.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

PROMPTS = random_prompts(3, 6)
SETTINGS = {"k": 3, "seed": 0, "max_new_tokens": 5}


def state_of(model):
    """The identity of everything that the modules hold, and the contents of their registries."""
    held = [
        {name: {key: id(each) for key, each in value.items()} if isinstance(value, dict) else id(value)}
        for module in model.modules()
        for name, value in vars(module).items()
    ]
    weights = [tensor.tolist() for tensor in (*model.parameters(), *model.buffers())]
    return held, weights, model.config.to_dict(), model.generation_config.to_dict()


def fail_at_third_token(index, ids):
    if len(ids) == 8:
        raise KeyboardInterrupt
    return [3, 4]


@pytest.mark.parametrize("model_type", ["llama", "recurrent_gemma"])
def test_the_model_is_unchanged_also_after_an_interrupt(model_type):
    model = tiny_model(model_type).train()
    inputs, before = padded_batch(model, PROMPTS), state_of(model)
    sample(model, **inputs, **SETTINGS)
    with pytest.raises(KeyboardInterrupt):
        sample(model, **inputs, **SETTINGS, prefix_allowed_tokens_fn=fail_at_third_token)
    assert state_of(model) == before


def test_hooks_that_transformers_installs_on_the_way_stay_off_the_model():
    model = tiny_model("llama")
    model.config.output_hidden_states = True
    before = state_of(model)
    sample(model, **padded_batch(model, PROMPTS), **SETTINGS)
    assert state_of(model) == before


def test_rwkv_rescales_its_weights_only_once():
    model, reference = (tiny_model("rwkv", rescale_every=1) for _ in range(2))
    for _ in range(2):
        assert_rescores(reference, PROMPTS, sample(model, **padded_batch(model, PROMPTS), **SETTINGS))


def test_dropout_is_off_in_training_mode():
    model = tiny_model("bart", dropout=0.5).train()
    samples = sample(model, **padded_batch(model, PROMPTS), **SETTINGS)
    assert_rescores(model.eval(), PROMPTS, samples)


@pytest.mark.parametrize("name", ["forward", "generate"])
def test_a_wrapped_model_samples_without_dropout_and_stays_in_training_mode(name):
    model = tiny_model("bart", dropout=0.5).train()
    wrapped = getattr(model, name)
    setattr(model, name, functools.wraps(wrapped)(lambda *args, **kwargs: wrapped(*args, **kwargs)))
    before = state_of(model)
    samples = sample(model, **padded_batch(model, PROMPTS), **SETTINGS)
    assert state_of(model) == before
    assert_rescores(model.eval(), PROMPTS, samples)


def test_mixed_precision_under_accelerate_is_recorded_and_can_be_extended():
    model = tiny_model("llama").train()
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu", torch.bfloat16)(model.forward))
    inputs = padded_batch(model, random_prompts(3, 70))
    samples = sample(model, **inputs, **SETTINGS)
    assert samples.settings["dtype"] == "bfloat16"
    assert extend(model, samples, **inputs, n=40).valid.all()


def test_the_config_and_the_lists_of_callbacks_are_unchanged():
    config, processors = (
        transformers.GenerationConfig(num_beams=3, max_new_tokens=2),
        [lambda _, scores: scores],
    )
    before = config.to_dict()
    sample(tiny_llama(), torch.tensor([[3]]), generation_config=config, logits_processor=processors)
    assert (config.to_dict(), len(processors)) == (before, 1)


@pytest.mark.parametrize("model_type", ["llama", "lfm2"])
@pytest.mark.parametrize("length", [6, 70])
def test_a_callers_cache_is_read_and_stays_usable(model_type, length):
    model, prompts = tiny_model(model_type), random_prompts(length)
    cache = transformers.DynamicCache(config=model.config)
    model(torch.tensor(prompts)[:, :-2], past_key_values=cache)  # with gradients on
    seen = []
    observe(model.get_input_embeddings(), lambda _, ids, __: seen.append(ids[0].shape[1]))
    for _ in range(2):
        samples = sample(model, **padded_batch(model, prompts), past_key_values=cache, **SETTINGS)
    assert max(seen) == 2
    assert cache.get_seq_length() == length - 2
    assert_rescores(model, prompts, samples)


def test_a_callers_static_cache_is_read():
    model, prompts = tiny_model("llama"), random_prompts(6)
    cache = transformers.StaticCache(config=model.config, max_cache_len=16)
    samples = sample(model, **padded_batch(model, prompts), past_key_values=cache, **SETTINGS)
    assert cache.get_seq_length() == 0
    assert_rescores(model, prompts, samples)


def test_encoder_outputs_are_read_and_stay_usable():
    model = tiny_t5(48)
    inputs = padded_batch(model, PROMPTS)
    with torch.no_grad():
        encoded = model.encoder(**inputs)
    before = copy.deepcopy(encoded)
    samples = sample(model, encoder_outputs=encoded, attention_mask=inputs["attention_mask"], **SETTINGS)
    assert torch.equal(encoded.last_hidden_state, before.last_hidden_state)
    assert_rescores(model, PROMPTS, samples)


@pytest.mark.parametrize("model_type", ["llama", "recurrent_gemma"])
def test_two_threads_share_a_model(model_type):
    model, in_step = (
        optimize(tiny_model(model_type, intermediate_size=2048)),
        threading.Barrier(2, timeout=60),
    )

    def wait_for_the_other(*_):
        in_step.wait()

    def draw(prompt):
        return sample(model, torch.tensor([prompt]), **SETTINGS, eos_token_id=None)

    hook = observe(model.model.layers[0], wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(draw, PROMPTS))
    hook.remove()
    for prompt, samples in zip(PROMPTS, together, strict=True):
        assert torch.equal(samples.token_log_probs, draw(prompt).token_log_probs)


@pytest.mark.parametrize("lengths", [(3, 6), (66, 70)])
def test_a_model_placed_with_device_map_rescores(tmp_path, lengths):
    reference, prompts = tiny_llama(48), random_prompts(*lengths)
    reference.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    places |= {"model.layers.1": "disk", "lm_head": "disk"}
    model = type(reference).from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offloaded"
    )

    samples = sample(optimize(model), **padded_batch(reference, prompts), **SETTINGS)
    assert_rescores(reference, prompts, samples)
    assert model.lm_head.weight.is_meta
