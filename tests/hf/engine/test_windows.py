from unittest import mock

import peft
import pytest
import torch
from architecture_checks import assert_rescore_and_gradient, plain_text_total
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import observe, tiny_model
from toys import drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import rescore, sample
from sbs_decode.hf.engine import windows

PROMPTS = [[2, 3, 4], [4, 2]]


def pass_cost(tokens):
    return mock.patch.multiple(windows, _PASS_ON_CPU=tokens, _PER_CACHED_POSITION=0)


def passes_of(model, samples, **inputs):
    """The rows and tokens of each pass."""
    shapes = []
    with observe(model.get_output_embeddings(), lambda *call: shapes.append(call[2].shape[:2])):
        log_probs = rescore(model, samples, **inputs)
    torch.testing.assert_close(log_probs, samples.log_probs.nan_to_num(neginf=0), rtol=0, atol=1e-4)
    return shapes


@given(st.lists(st.lists(st.integers(0, 1), max_size=4), min_size=6, max_size=6))
def test_a_leader_is_the_first_unfinished_row_with_the_same_input_and_prefix(rows):
    tokens = torch.tensor([row + [0] * (4 - len(row)) for row in rows])
    shared = windows.SharedPrefixes(tokens, torch.tensor([*map(len, rows)]), input_count=2)
    assert len(shared.leaders) == max(map(len, rows))
    for step, leaders in enumerate(shared.leaders):
        prefixes = {index: (index // 3, row[:step]) for index, row in enumerate(rows) if len(row) > step}
        assert leaders == {
            index: min(other for other in prefixes if prefixes[other] == prefixes[index])
            for index in prefixes
        }


@pytest.mark.parametrize("cost", [0, 3, 1000])
@pytest.mark.parametrize(
    "build",
    [tiny_llama, tiny_t5, lambda: tiny_model("mistral", sliding_window=5), lambda: tiny_model("gpt2")],
)
def test_windows_give_the_scores_and_gradient_of_plain_passes(build, cost):
    model = build()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=8, seed=0, max_new_tokens=9)
    with pass_cost(cost):
        assert_rescore_and_gradient(model, inputs, samples, lambda: plain_text_total(model, PROMPTS, samples))
        with torch.no_grad():
            assert len(passes_of(model, samples, **inputs)) > 1


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_where_passes_cost_nothing_each_distinct_prefix_runs_once(build):
    model = build()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=8, seed=0, max_new_tokens=9)
    prefixes = {
        (i, ids[:end]) for i, rows in enumerate(drawn(samples)) for ids in rows for end in range(len(ids))
    }
    with pass_cost(0):
        assert sum(shape.numel() for shape in passes_of(model, samples, **inputs)) == len(prefixes)


def test_a_gradient_of_few_tokens_takes_one_pass():
    model = tiny_llama()
    inputs = padded_batch(model, PROMPTS)
    assert len(passes_of(model, sample(model, **inputs, k=3, seed=0, max_new_tokens=4), **inputs)) == 1


@pass_cost(0)
def test_a_sharded_model_makes_one_pass_whatever_its_sample(monkeypatch):
    model = tiny_llama()
    inputs = padded_batch(model, PROMPTS)
    samples = sample(model, **inputs, k=3, seed=0, max_new_tokens=4)
    monkeypatch.setattr("sbs_decode.hf.generate.arguments.is_deepspeed_zero3_enabled", lambda: True)
    assert len(passes_of(model, samples, **inputs)) == 1


@pass_cost(0)
def test_activated_lora_stays_on_for_all_new_tokens():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, alora_invocation_tokens=[3, 4])
    model = peft.get_peft_model(tiny_llama(12), config).eval()
    inputs = padded_batch(model, [[5, 3, 4], [6, 7, 8]])
    passes_of(model, sample(model, **inputs, k=3, seed=0, max_new_tokens=6), **inputs)
