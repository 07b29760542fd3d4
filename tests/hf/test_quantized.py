"""A sample from a quantised model follows that model's own forward pass. Run `make test-quantized`."""

import functools

import pytest
import torch
from toys import (
    assert_follows,
    assert_rescores,
    drawn,
    model_distribution,
    ordered_pair_distribution,
    padded_batch,
    tiny_llama,
    tiny_t5,
)
from transformers import BitsAndBytesConfig, TorchAoConfig

from sbs_decode import optimize, rescore, sample

pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")

PROMPTS = [[2, 3, 4], [5], [3, 4, 5, 6] * 17]
# bitsandbytes multiplies in half precision.
ROUNDING = 0.015
# Wide enough for the fast linear layers, which must leave quantised ones alone.
MODELS = {
    "llama": lambda: tiny_llama(8, hidden_size=256, intermediate_size=256, initializer_range=0.08),
    "t5": lambda: tiny_t5(8, d_model=256, d_ff=256, d_kv=64, num_heads=4),
}
CONFIGS = {
    "bitsandbytes-nf4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    # With a threshold for outliers, the model's own logits depend on the rest of the batch.
    "bitsandbytes-int8": lambda: BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0),
    "torchao-int8": lambda: TorchAoConfig(ao.Int8WeightOnlyConfig()),
    "torchao-int4": lambda: TorchAoConfig(ao.IntxWeightOnlyConfig(weight_dtype=torch.int4)),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def saved(name):
        original, folder = MODELS[name](), tmp_path_factory.mktemp(name)
        original.save_pretrained(folder)
        return original, folder

    def load(name, method):
        original, folder = saved(name)
        options = {"quantization_config": CONFIGS[method](), "device_map": "cpu", "dtype": torch.float32}
        return original, type(original).from_pretrained(folder, **options)

    return load


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize("name", MODELS)
def test_the_probabilities_are_those_of_the_quantised_weights(load, name, method):
    original, model = load(name, method)
    inputs = padded_batch(model, PROMPTS)
    for is_optimized in (False, True):
        samples = sample(optimize(model, is_optimized), **inputs, k=4, seed=0, max_new_tokens=3)
        assert_rescores(model, PROMPTS, samples, tolerance=ROUNDING)
        with torch.no_grad():
            assert torch.allclose(rescore(model, samples, **inputs), samples.log_probs, 0, ROUNDING)
    with pytest.raises(AssertionError, match="against"):
        assert_rescores(original, PROMPTS, samples, tolerance=ROUNDING)


@pytest.mark.parametrize("method", CONFIGS)
def test_pairs_of_draws_follow_the_enumerated_distribution(load, method):
    _, model = load("llama", method)
    samples = sample(model, torch.tensor(PROMPTS[:1]), k=2, repeats=4000, seed=0, max_new_tokens=2)
    pairs = ordered_pair_distribution(model_distribution(model, PROMPTS[0], 2))
    assert_follows([tuple(rows) for rows in drawn(samples)], pairs)
