import peft
import pytest
import torch
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

import sbs_decode
from sbs_decode.errors import UnsupportedError

PROMPTS = [[3, 4], [5, 6, 7, 8], [9, 3, 4]]
NAMES = ["default", "__base__", "other"]
TASKS = {tiny_llama: "CAUSAL_LM", tiny_t5: "SEQ_2_SEQ_LM"}


def with_two_adapters(build, **options):
    def lora():
        return peft.LoraConfig(task_type=TASKS[build], init_lora_weights=False, **options)

    model = peft.get_peft_model(build(12), lora())
    model.add_adapter("other", lora())
    return model.eval()


def through_generate(model, k, **arguments):
    sbs_decode.install()
    return model.generate(**arguments, strategy="stochastic_beam", num_beams=k, return_dict_in_generate=True)


@pytest.mark.parametrize("build", TASKS)
def test_lora_rescores(build):
    model = with_two_adapters(build)
    samples = sbs_decode.sample(model, **padded_batch(model, PROMPTS), k=3, seed=0, max_new_tokens=5)
    assert_rescores(model, PROMPTS, samples)


@pytest.mark.parametrize("build", TASKS)
@pytest.mark.parametrize("draw", [sbs_decode.sample, through_generate])
def test_each_input_uses_its_own_adapter(build, draw):
    model, names = with_two_adapters(build), list(NAMES)
    samples = draw(model, **padded_batch(model, PROMPTS), k=3, seed=0, max_new_tokens=5, adapter_names=names)
    assert names == NAMES
    assert not any(module._forward_pre_hooks for module in model.modules())

    for prompt, name, sequences, log_probs in zip(
        PROMPTS, NAMES, drawn(samples), samples.log_probs, strict=True
    ):
        for tokens, log_prob in zip(sequences, log_probs.tolist(), strict=True):
            assert log_prob == pytest.approx(
                teacher_forced(model, prompt, tokens, adapter_names=[name]), abs=1e-4
            )


def test_activated_lora_starts_at_each_inputs_own_invocation():
    model = with_two_adapters(tiny_llama, alora_invocation_tokens=[3, 4])
    samples = sbs_decode.sample(
        model, **padded_batch(model, PROMPTS), k=3, seed=[0, 1, 2], max_new_tokens=4, suppress_tokens=[3]
    )
    for row, prompt in enumerate(PROMPTS):
        alone = sbs_decode.sample(
            model, input_ids=torch.tensor([prompt]), k=3, seed=[row], max_new_tokens=4, suppress_tokens=[3]
        )
        assert torch.allclose(samples.log_probs[row], alone.log_probs[0], atol=1e-4)


def test_an_adapter_that_mixes_rows_is_refused():
    config = peft.LilyConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_weights=False)
    model = peft.get_peft_model(tiny_llama(12), config).eval()
    inputs = padded_batch(model, PROMPTS) | {"k": 3, "max_new_tokens": 3}
    with pytest.raises(UnsupportedError, match="Lily"):
        sbs_decode.sample(model, **inputs)
    with model.disable_adapter():
        assert_rescores(model, PROMPTS, sbs_decode.sample(model, **inputs))


def test_a_model_without_its_first_layer_is_refused_until_its_layers_are_renumbered():
    model = tiny_llama(12, num_hidden_layers=3)
    del model.model.layers[0]
    inputs = padded_batch(model, PROMPTS) | {"k": 3, "max_new_tokens": 3}
    with pytest.raises(UnsupportedError, match="layer_idx=1"):
        sbs_decode.sample(model, **inputs)
    assert_rescores(model, PROMPTS, sbs_decode.sample(model, **inputs, use_cache=False))
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    assert_rescores(model, PROMPTS, sbs_decode.sample(model, **inputs))


def test_an_error_leaves_no_hook_on_a_wrapped_model():
    model = with_two_adapters(tiny_llama)
    head = model.get_output_embeddings()
    head.forward = head.forward
    with pytest.raises(ValueError, match="got 2 `adapter_names` for 3 inputs"):
        sbs_decode.sample(
            model, **padded_batch(model, PROMPTS), k=2, max_new_tokens=2, adapter_names=NAMES[:2]
        )
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("build", TASKS)
@pytest.mark.parametrize("method", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
@pytest.mark.parametrize("draw", [sbs_decode.sample, through_generate])
def test_virtual_tokens_rescore(build, method, draw):
    base = tiny_t5(12, d_kv=8) if build is tiny_t5 else build(12)  # PEFT assumes heads * d_kv == d_model
    model = peft.get_peft_model(base, method(task_type=TASKS[build], num_virtual_tokens=3)).eval()
    samples = draw(model, **padded_batch(model, PROMPTS), k=3, seed=0, max_new_tokens=4)
    for prompt, sequences, log_probs in zip(PROMPTS, drawn(samples), samples.log_probs.tolist(), strict=True):
        assert log_probs == pytest.approx(
            [teacher_forced(model, prompt, each) for each in sequences], abs=1e-4
        )


@torch.no_grad()
def teacher_forced(model, prompt, tokens, **options):
    if model.config.is_encoder_decoder:
        inputs = padded_batch(model, [prompt]) | {"decoder_input_ids": torch.tensor([[0, *tokens[:-1]]])}
    else:
        inputs = padded_batch(model, [[*prompt, *tokens[:-1]]])
    steps = model(**inputs, **options).logits[0, -len(tokens) :].log_softmax(-1)
    return float(steps[range(len(tokens)), list(tokens)].sum())
