"""The cheaper modules of a clone compute what the model's own do."""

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

from sbs_decode import optimize, sample
from sbs_decode.hf import compat
from sbs_decode.hf.engine import fused_layer, linear
from sbs_decode.hf.engine.checksum import weight_checksums
from sbs_decode.hf.engine.clone import borrowed
from sbs_decode.hf.engine.fast_layers import use_fast_layers

needs_onednn = pytest.mark.skipif(not linear._HAS_ONEDNN, reason="needs an x86 CPU")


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
    steps, rotation = [], fused_layer._rotation
    monkeypatch.setattr(fused_layer, "_rotation", lambda *args: steps.append(1) or rotation(*args))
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
    assert fused_steps
    assert_rescores(model, prompts, samples, tolerance=1e-3)


@needs_onednn
def test_adapters_by_input_reach_layers_whose_other_projections_are_joined(fused_steps):
    base, prompts = tiny_model("llama"), random_prompts(3, 3)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    model = optimize(peft.get_peft_model(tiny_model("llama"), config).eval())
    samples = sample(
        model, torch.tensor(prompts), k=3, max_new_tokens=4, adapter_names=["default", "__base__"]
    )
    assert_rescores(base, prompts[1:], samples.select(1), tolerance=1e-3)
