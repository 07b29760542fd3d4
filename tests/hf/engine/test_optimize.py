import copy

import peft
import pytest
import torch
from tiny_models import observe
from toys import assert_rescores, drawn, padded_batch, tiny_llama

from sbs_decode import optimize, sample
from sbs_decode.hf.engine import linear

PROMPTS = [[2, 3], [4, 5, 6, 7]]


@pytest.fixture
def model():
    return tiny_llama(600, hidden_size=256, intermediate_size=256, initializer_range=0.05, mlp_bias=True)


def run(model):
    return sample(model, **padded_batch(model, PROMPTS), k=5, seed=0, max_new_tokens=6)


def test_all_linear_paths_draw_the_same_sample(model):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        plain = drawn(run(model))
    assert drawn(run(model)) == plain
    assert drawn(run(optimize(model))) == plain


@pytest.mark.skipif(not linear.IS_X86, reason="needs an x86 CPU")
@pytest.mark.parametrize("dtype", linear.DTYPES)
def test_searches_multiply_by_packed_weights_and_pack_only_what_changed(model, dtype):
    model, used = model.to(dtype), []
    for layer in (model.lm_head, model.model.layers[0].mlp.down_proj):
        observe(layer, lambda module, *_: used.append(getattr(module.forward, "product", None)))

    def weights():
        run(model)
        return [product and product.weight for product in used[-2:]]

    assert weights() == [None, None]
    optimize(model)
    inner, head = weights()
    assert None not in (inner, head)
    model.lm_head.weight.data[3, 4] += 1
    assert [new is old for new, old in zip(weights(), (inner, head), strict=True)] == [True, False]


def train(model):
    model(torch.tensor([[2, 3, 4]])).logits.square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()


def reverse_rows_unseen(model):
    weight = model.lm_head.weight.data
    weight[:] = weight.flip(0)


def swap_columns_unseen(model):
    weight = model.lm_head.weight.data
    weight[:] = weight.roll(128, 1)


def swap_distant_rows_unseen(model):
    weight = model.lm_head.weight.data
    weight[[3, 512]] = weight[[512, 3]]


def load_other_weights(model):
    model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=True)


@pytest.mark.parametrize(
    "change",
    [
        train,
        reverse_rows_unseen,
        swap_columns_unseen,
        swap_distant_rows_unseen,
        load_other_weights,
        torch.nn.Module.double,
    ],
)
def test_changed_weights_are_never_stale(model, change):
    run(optimize(model))
    change(model)
    assert_rescores(model, PROMPTS, run(model))


@pytest.mark.parametrize("length", [3, 64])
def test_heads_that_are_not_grouped(length):
    model = optimize(tiny_llama(300, hidden_size=256, intermediate_size=256, num_key_value_heads=4))
    prompts = [[*range(2, 2 + length)]]
    assert_rescores(
        model, prompts, sample(model, torch.tensor(prompts), k=2, max_new_tokens=4), tolerance=1e-2
    )


def test_an_optimized_model_can_be_copied_and_saved(model, tmp_path):
    expected = drawn(run(optimize(model)))
    model.save_pretrained(tmp_path)
    assert drawn(run(copy.deepcopy(model))) == drawn(run(type(model).from_pretrained(tmp_path))) == expected


def test_an_adapter_that_is_unmerged_during_the_forward_pass_is_not_stale(model):
    base = copy.deepcopy(model)
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    adapted = optimize(peft.get_peft_model(model, config))
    adapted.merge_adapter()
    with adapted.disable_adapter():
        assert_rescores(base, PROMPTS, run(adapted))


@pytest.mark.skipif(not linear.IS_X86, reason="needs an x86 CPU")
def test_the_packed_weights_can_be_freed(model):
    expected = drawn(run(optimize(model)))
    assert model.lm_head in linear._packed
    assert drawn(run(optimize(model, enabled=False))) == expected
    assert not any(module in linear._packed for module in model.modules())
