"""The cheaper modules of a clone compute what the model's own do."""

import copy

import peft
import pytest
import torch
from architecture_checks import mixing_depths
from tiny_models import random_prompts, tiny_model
from toys import assert_rescores, padded_batch
from transformers import AutoModelForSeq2SeqLM
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.qwen3.modeling_qwen3 import Qwen3RMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from sbs_decode import optimize, rescore, sample
from sbs_decode.hf import compat
from sbs_decode.hf.engine import fused_layer, linear, pool_cache, products
from sbs_decode.hf.engine.checksum import weight_checksums
from sbs_decode.hf.engine.clone import borrowed
from sbs_decode.hf.engine.fast_layers import use_fast_layers

needs_onednn = pytest.mark.skipif(not linear.IS_X86, reason="needs an x86 CPU")


def fast(module):
    clones = compat.shallow_copies([*module.modules()])
    use_fast_layers(clones, weight_checksums(module))
    return clones[module]


@pytest.mark.parametrize("kind", [LlamaRMSNorm, Qwen3RMSNorm, T5LayerNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("spread", [0, 1e-2, 1, 3e3])
def test_a_norm_is_at_least_as_accurate_as_the_stock_one(kind, dtype, spread):
    torch.manual_seed(0)
    norm, states = kind(48, eps=1e-4), (spread * torch.randn(30, 2, 48)).to(dtype)
    norm.weight.data = torch.randn(48).to(dtype)
    wide = states.double()
    exact = norm.weight.double() * wide / (wide.square().mean(-1, True) + 1e-4).sqrt()
    assert "forward" in vars(fast(norm))
    ours, stock = fast(norm)(states), norm(states)
    assert ours.dtype == stock.dtype
    assert (ours - exact).norm() <= (stock - exact).norm() + 1e-7 * exact.norm()


def test_other_norms_and_mixed_dtypes_keep_their_own_code():
    assert "forward" not in vars(fast(GemmaRMSNorm(8)))
    norm, states = T5LayerNorm(8).bfloat16(), torch.randn(3, 8)
    assert torch.equal(fast(norm)(states), norm(states))


@needs_onednn
@pytest.mark.parametrize("prepare", [optimize, lambda model: model])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", {}),
        ("gpt2", {}),
        ("mt5", {"auto_class": AutoModelForSeq2SeqLM}),
        ("marian", {"auto_class": AutoModelForSeq2SeqLM}),
    ],
)
@torch.no_grad()
def test_a_clone_gives_the_models_logits(model_type, options, prepare, monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)
    model, ids = prepare(tiny_model(model_type, **options)), torch.tensor([[3, 4, 5], [6, 7, 8]])
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids.flip(1)} if options else {})
    with borrowed(model, weight_checksums(model)) as clone:
        torch.testing.assert_close(clone(**inputs).logits, model(**inputs).logits, atol=1e-3, rtol=0)


@needs_onednn
@torch.no_grad()
def test_joined_layers_serve_any_inputs_in_any_order(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)
    attention = tiny_model("qwen2").model.layers[0].self_attn
    attention.k_proj.bias = None
    clone, (first, second) = fast(optimize(attention)), torch.randn(2, 3, 32)
    assert clone.q_proj.forward.product is clone.v_proj.forward.product
    for name, states in zip("qkvvqkq", [first, first, first, first, second, first, first], strict=True):
        output = getattr(clone, f"{name}_proj")(states)
        assert output.is_contiguous()
        torch.testing.assert_close(output, getattr(attention, f"{name}_proj")(states))
        output.zero_()

    attention.v_proj.weight.data[0, 0] += 1
    torch.testing.assert_close(fast(attention).v_proj(first), attention.v_proj(first))


@pytest.fixture
def fused_steps(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)
    steps, call = [], fused_layer.FusedLayer.__call__

    def noting(layer, *args, **kwargs):
        output = call(layer, *args, **kwargs)
        steps.extend({layer._is_right} - {None})
        return output

    monkeypatch.setattr(fused_layer.FusedLayer, "__call__", noting)
    with mixing_depths():
        yield steps


@needs_onednn
@pytest.mark.parametrize("lengths", [(2, 5), (70, 66)])
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}),
        ("mistral", {"sliding_window": 72}),
        ("qwen2", {}),
        ("qwen3", {}),
    ],
)
def test_a_fused_layer_scores_as_the_stock_one(model_type, options, lengths, fused_steps):
    model, prompts = optimize(tiny_model(model_type, **options)), random_prompts(*lengths)
    samples = sample(model, **padded_batch(model, prompts), k=4, seed=0, max_new_tokens=8)
    assert {*fused_steps} == {True}
    assert_rescores(model, prompts, samples, tolerance=1e-3)


SEQ2SEQ = {"auto_class": AutoModelForSeq2SeqLM}


@needs_onednn
@pytest.mark.parametrize("lengths", [(2, 5), (130, 9)])
@pytest.mark.parametrize(
    ("model_type", "options"), [("t5", {}), ("t5", {"feed_forward_proj": "gated-gelu"}), ("mt5", {})]
)
def test_a_fused_block_of_t5_scores_as_the_stock_one(model_type, options, lengths, fused_steps):
    model, prompts = optimize(tiny_model(model_type, **SEQ2SEQ, **options)), random_prompts(*lengths)
    settings = {"max_new_tokens": 40, "min_new_tokens": 40, "eos_token_id": None}
    samples = sample(model, **padded_batch(model, prompts), k=4, seed=0, **settings)
    assert {*fused_steps} == {True}
    assert_rescores(model, prompts, samples, tolerance=1e-3)


@needs_onednn
@pytest.mark.parametrize(("model_type", "options"), [("llama", {}), ("t5", SEQ2SEQ)])
def test_a_fused_step_that_differs_gives_way(model_type, options, fused_steps, monkeypatch):
    product = fused_layer._product
    monkeypatch.setattr(fused_layer, "_product", lambda *layers: lambda x: 2 * product(*layers)(x))
    model, prompts = optimize(tiny_model(model_type, **options)), random_prompts(2, 5)
    samples = sample(model, **padded_batch(model, prompts), k=4, seed=0, max_new_tokens=8)
    assert {*fused_steps} == {False}
    assert_rescores(model, prompts, samples, tolerance=1e-3)


@needs_onednn
@pytest.mark.parametrize("has_instructions", [False, compat.has_bfloat16_instructions()])
@pytest.mark.parametrize("prepare", [optimize, lambda model: model])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lengths", [(2, 5), (100, 70)])
@pytest.mark.parametrize(("model_type", "options"), [("qwen3", {}), ("gpt2", {}), ("t5", SEQ2SEQ)])
def test_half_precision_is_as_near_to_float32_as_the_models_own_pass(
    model_type, options, lengths, dtype, prepare, has_instructions, fused_steps, monkeypatch
):
    monkeypatch.setattr(products, "_HAS_BFLOAT16", has_instructions)
    monkeypatch.setattr(pool_cache, "_MIN_DENSE_SOURCE", 64)
    model, prompts = prepare(tiny_model(model_type, **options).to(dtype)), random_prompts(*lengths)
    inputs = padded_batch(model, prompts)
    samples = sample(model, **inputs, k=8, seed=0, max_new_tokens=6)
    assert False not in fused_steps
    own = rescore(model, samples, **inputs).detach()
    wide = rescore(copy.deepcopy(model).float(), samples, **inputs).detach()
    assert (samples.log_probs - wide).norm() <= 2 * (own - wide).norm()


@needs_onednn
def test_adapters_by_input_reach_layers_whose_other_projections_are_joined(fused_steps):
    base, prompts = tiny_model("llama"), random_prompts(3, 3)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = optimize(peft.get_peft_model(tiny_model("llama"), config).eval())
    samples = sample(
        model, torch.tensor(prompts), k=3, max_new_tokens=4, adapter_names=["default", "__base__"]
    )
    assert_rescores(base, prompts[1:], samples.select(1), tolerance=1e-3)
