"""However a user has changed a model, its sample follows the model's own forward pass."""

import copy
import functools
import inspect
import textwrap
from contextlib import ExitStack
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
from accelerate.hooks import ModelHook, add_hook_to_module
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_models import random_prompts, tiny_model
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from toys import assert_rescores, drawn, padded_batch, tiny_llama
from transformers import AutoModelForSeq2SeqLM, DynamicLayer, masking_utils, modeling_utils
from transformers.models.llama import modeling_llama as llama

from sbs_decode import extend, optimize, rescore, sample
from sbs_decode.errors import ChangedModelError
from sbs_decode.hf.foreign import foreign_code

PROMPTS = [[2, 3, 4], [5]]
CHANGES = {}


def small_llama(**overrides):
    """Wide enough for the fast linear layers."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
    return tiny_llama(520, **sizes | {"num_key_value_heads": 4} | overrides)


def change(function):
    """It gets the model, one of its layers and a stack for what must be undone. It may return a wrapper."""
    CHANGES[function.__name__] = function
    return function


def patch(undo, owner, name, wrapper):
    stock = getattr(owner, name)
    patched = functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))
    undo.enter_context(mock.patch.object(owner, name, patched))


@change
def hook_that_knows_its_module(model, layer, undo):
    vectors = {layer.mlp: torch.randn(256)}
    layer.mlp.register_forward_hook(lambda module, _, output: output + vectors.get(module, 0))


@change
def hook_that_writes_into_its_input(model, layer, undo):
    layer.self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(1.5))


@change
def hook_on_all_modules(model, layer, undo):
    def double(module, _, output):
        return 2 * output if isinstance(module, llama.LlamaMLP) else output

    undo.enter_context(nn.modules.module.register_module_forward_hook(double))


@change
def patched_mlp(model, layer, undo):
    patch(undo, llama.LlamaMLP, "forward", lambda stock, *args: -stock(*args))


@change
def patched_instance(model, layer, undo):
    patch(undo, layer.mlp, "forward", lambda stock, states: stock(states).flip(-1))


@change
def patched_norm(model, layer, undo):
    patch(undo, llama.LlamaRMSNorm, "forward", lambda stock, *args: stock(*args) + 0.1)


@change
def patched_rotation(model, layer, undo):
    patch(undo, llama, "rotate_half", lambda stock, states: -stock(states))


@change
def patched_eager_attention(model, layer, undo):
    def sharper(stock, *args, scaling, **kwargs):
        return stock(*args, scaling=3 * scaling, **kwargs)

    model.set_attn_implementation("eager")
    patch(undo, llama, "eager_attention_forward", sharper)


@change
def replaced_sdpa(model, layer, undo):
    functions = modeling_utils.ALL_ATTENTION_FUNCTIONS
    stock = functions["sdpa"]
    undo.callback(functions.pop, "sdpa", None)
    functions["sdpa"] = lambda module, query, *args, **kwargs: stock(module, -query, *args, **kwargs)


@change
def patched_torch_attention(model, layer, undo):
    patch(undo, F, "scaled_dot_product_attention", lambda stock, q, *args, **kw: stock(2 * q, *args, **kw))


@change
def patched_torch_linear(model, layer, undo):
    patch(undo, F, "linear", lambda stock, *args: 0.9 * stock(*args))


@change
def function_mode(model, layer, undo):
    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            args = (args[0], (32 * args[1]).round() / 32, *args[2:]) if function is F.linear else args
            return function(*args, **kwargs or {})

    undo.enter_context(Rounding())


@change
def patched_mask(model, layer, undo):
    model.set_attn_implementation("eager")
    patch(undo, masking_utils, "causal_mask_function", lambda stock, *at: stock(*at) & (at[3] > at[2] - 3))


@change
def accelerate_hook(model, layer, undo):
    class Recency(ModelHook):
        def pre_forward(self, module, *args, attention_mask, **kwargs):
            slope = torch.arange(attention_mask.shape[-1]) / 2
            return args, kwargs | {"attention_mask": attention_mask + slope}

    model.set_attn_implementation("eager")
    add_hook_to_module(layer.self_attn, Recency())


def edit_source(undo, owner, name, old, new):
    """As in a fork of transformers, whose code is the library's own by every name."""
    source, scope = textwrap.dedent(inspect.getsource(vars(owner)[name])), {}
    assert old in source
    exec(source.replace(old, new), vars(llama), scope)
    undo.enter_context(mock.patch.object(owner, name, scope[name]))


@change
def edited_mlp(model, layer, undo):
    edit_source(undo, llama.LlamaMLP, "forward", "return down_proj", "return down_proj / 2")


@change
def edited_attention(model, layer, undo):
    model.set_attn_implementation("eager")
    edit_source(undo, llama, "eager_attention_forward", "* scaling", "* scaling * 2")


@change
def shared_projection(model, layer, undo):
    model.model.layers[1].mlp.gate_proj = model.model.layers[0].mlp.gate_proj


@change
def plain_function_as_activation(model, layer, undo):
    del layer.mlp.act_fn
    layer.mlp.act_fn = lambda states: states.relu()


@change
def subclass(model, layer, undo):
    class LlamaMLP(type(layer.mlp)):
        def forward(self, states):
            return super().forward(states) + states

    layer.mlp.__class__ = LlamaMLP


@change
def own_parametrisation(model, layer, undo):
    class Flipped(nn.Module):
        def forward(self, weight):
            return weight.flip(0)

    parametrize.register_parametrization(layer.post_attention_layernorm, "weight", Flipped())
    parametrize.register_parametrization(layer.mlp.gate_proj, "weight", Flipped())


@change
def weight_norm(model, layer, undo):
    parametrizations.weight_norm(layer.mlp.up_proj).parametrizations.weight.original0.data *= 2


@change
def pruning(model, layer, undo):
    prune.l1_unstructured(layer.self_attn.o_proj, "weight", 0.7)


@change
def swapped_rows(model, layer, undo):
    weight = model.lm_head.weight.data
    weight[:11], weight[509:] = weight[509:].clone(), weight[:11].clone()


@change
def edited_weights(model, layer, undo):
    layer.self_attn.v_proj.weight.data[:, :64] = 0
    layer.input_layernorm.weight.data[::2] = 2


@change
def other_activation(model, layer, undo):
    layer.mlp.act_fn = nn.Tanh()


ADAPTERS = {
    "none": None,
    "lora": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True),
    "parameters": lambda: peft.LoraConfig(
        target_modules=[], target_parameters=["mlp.down_proj.weight"], init_lora_weights=False
    ),
    "ia3": lambda: peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[], init_ia3_weights=False),
}


def assert_is_right(names, adapter="none", state="on", prepare=optimize, place=0):
    model = base = prepare(small_llama())
    inputs = padded_batch(model, PROMPTS)
    sample(model, **inputs, k=2, max_new_tokens=2)
    with ExitStack() as undo:
        for name in names:
            CHANGES[name](base, base.model.layers[place], undo)
        if ADAPTERS[adapter]:
            model = peft.get_peft_model(base, ADAPTERS[adapter]()).eval()
            if "merged" in state:
                model.merge_adapter()
            if "off" in state:
                undo.enter_context(model.disable_adapter())
        samples = sample(model, **inputs, k=6, seed=0, max_new_tokens=4)
        assert_rescores(model, PROMPTS, samples, tolerance=1e-3)
        with torch.no_grad():
            torch.testing.assert_close(
                rescore(model, samples, **inputs), samples.log_probs, atol=1e-3, rtol=0
            )


@pytest.mark.parametrize("name", CHANGES)
def test_each_change(name):
    assert_is_right([name])


@pytest.mark.parametrize("prepare", [optimize, lambda model: model])
@pytest.mark.parametrize("adapter", [*ADAPTERS][1:])
def test_each_adapter(adapter, prepare):
    assert_is_right([], adapter, prepare=prepare)


@settings(max_examples=30)
@given(
    names=st.lists(st.sampled_from([*CHANGES]), max_size=2, unique=True),
    adapter=st.sampled_from([*ADAPTERS]),
    state=st.sampled_from(["on", "off", "merged", "merged and off"]),
    prepare=st.sampled_from([optimize, lambda model: model]),
    place=st.integers(0, 1),
)
def test_random_changes(names, adapter, state, prepare, place):
    assert_is_right(names, adapter, state, prepare, place)


def test_a_hook_that_counts_steps_and_one_that_edits_masks_act_as_in_generate():
    model, steps = optimize(small_llama()), []

    def steer_at_third_step(_, inputs, output):
        steps.append(1)
        return output + 3 * (len(steps) == 3)

    def hide_first_token(_, args, kwargs):
        if kwargs["hidden_states"].shape[1] == 1:
            kwargs["attention_mask"] = torch.arange(2 + len(steps))[None, None, None] > 0
        return args, kwargs

    model.model.layers[0].mlp.register_forward_hook(steer_at_third_step)
    model.model.layers[1].self_attn.register_forward_pre_hook(hide_first_token, with_kwargs=True)
    arguments = {"inputs": torch.tensor(PROMPTS[:1]), "max_new_tokens": 5, "eos_token_id": None}
    samples = sample(model, **arguments, k=30, seed=0)
    for tokens, log_probs in [*zip(samples.tokens[0], samples.token_log_probs[0], strict=True)][::10]:
        steps.clear()
        stock = model.generate(
            **arguments,
            prefix_allowed_tokens_fn=lambda _, ids, tokens=tokens: [tokens[len(ids) - 3]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        expected = torch.cat(stock.logits).log_softmax(-1)[range(5), tokens]
        torch.testing.assert_close(log_probs.float(), expected, atol=1e-3, rtol=0)


def test_a_patched_cache_is_the_one_that_runs():
    model = optimize(small_llama())
    with ExitStack() as undo:
        patch(undo, DynamicLayer, "update", lambda stock, layer, k, v, *_, **__: stock(layer, k.round(), v))
        samples = sample(model, torch.tensor(PROMPTS[:1]), k=3, seed=0, max_new_tokens=4, eos_token_id=None)
        logits = model(samples.sequences, use_cache=True).logits[:, 2:-1]
    expected = logits.log_softmax(-1).gather(2, samples.tokens[0, ..., None])[..., 0]
    torch.testing.assert_close(samples.token_log_probs[0].float(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_extend_notices_a_hook_that_now_steers_later_steps(seed):
    model, strength, ids = tiny_llama(48), [0], torch.tensor(PROMPTS[:1])
    layer, vector = model.model.layers[0].mlp, torch.randn(16)
    layer.register_forward_hook(lambda _, __, output: output + strength[0] * vector * (output.shape[1] == 1))
    samples = sample(model, ids, k=3, seed=seed, max_new_tokens=5)
    strength[0] = 3
    with pytest.raises(ChangedModelError):
        extend(model, samples, ids, n=1)


def test_the_libraries_own_hooks_and_wrappers_are_not_foreign():
    model = small_llama()
    model(torch.tensor(PROMPTS[:1]), output_hidden_states=True)  # which leaves hooks behind
    parametrizations.weight_norm(model.lm_head)
    model.loss_function = model.helper = lambda *_: 0
    for each in (peft.get_peft_model(model, ADAPTERS["lora"]()), tiny_model("t5", AutoModelForSeq2SeqLM)):
        assert foreign_code(each) is None


def test_a_change_is_named():
    model = small_llama()
    CHANGES["hook_that_knows_its_module"](model, model.model.layers[0], None)
    assert foreign_code(model).startswith("hook_that_knows_its_module")


@pytest.mark.parametrize("seed", range(3))
def test_extend_refuses_other_adapters_also_where_rounding_hides_them(seed):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=1)
    model = peft.get_peft_model(small_llama(), config).bfloat16().eval()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=2, seed=seed, max_new_tokens=3)
    with model.disable_adapter(), pytest.raises(ChangedModelError):
        extend(model, samples, **inputs, n=1)
    assert [rows[:2] for rows in drawn(extend(copy.deepcopy(model), samples, **inputs, n=1))] == drawn(
        samples
    )


def test_extend_takes_an_adapter_that_was_saved_and_loaded(tmp_path):
    model = peft.get_peft_model(small_llama(), ADAPTERS["lora"]()).eval()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=2, seed=0, max_new_tokens=3)
    model.save_pretrained(tmp_path)
    assert extend(peft.PeftModel.from_pretrained(small_llama(), tmp_path), samples, **inputs, n=1).valid.all()


@pytest.mark.parametrize("sizes", [{"attention_chunk_size": 4}, {"attention_chunk_size": 64}])
def test_llama_4_padded_past_its_chunk_and_its_scaling_step(sizes):
    model, prompts = tiny_model("llama4_text", floor_scale=4, **sizes), random_prompts(2, 9)
    samples = sample(model, **padded_batch(model, prompts), k=3, seed=0, max_new_tokens=8)
    assert_rescores(model, prompts, samples, tolerance=1e-3)
