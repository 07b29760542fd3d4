"""Which walk, cache and layers a call takes, as its log tells."""

import logging

import pytest
import torch
from tiny_commands import letter_tokenizer, tiny_tokenizer
from tiny_models import observe, tiny_model
from toys import drawn, padded_batch, tiny_llama

from sbs_decode import Grammar, extend, optimize, sample
from sbs_decode.hf.engine import linear

PROMPTS = [[2, 3, 4], [3]]
ANYTHING = {"grammar": Grammar.regex("[^#]*"), "conditional": True}


@pytest.fixture
def plan(caplog):
    def logged(model, **settings):
        with caplog.at_level(logging.INFO, "sbs_decode"):
            sample(model, **padded_batch(model, PROMPTS), k=2, max_new_tokens=3, **settings)
        return caplog.messages[-1]

    return logged


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"stop_strings": ["b"], "repetition_penalty": 1.2, "top_p": 0.9, "no_repeat_ngram_size": 2},
        {"distinct_by": "text", "accept": lambda *_: True},
        ANYTHING,
        ANYTHING | {"conditional": False},
    ],
)
def test_every_feature_takes_the_frontier(plan, settings):
    line = plan(tiny_llama(), tokenizer=letter_tokenizer(), **settings)
    assert line == "walk: frontier; cache: a tree in a pool; layers: the model's own"


@pytest.mark.parametrize(
    ("settings", "part"),
    [
        ({"repeats": 2}, "walk: beam, since repeats share"),
        ({"strategy": "systematic_beam"}, "walk: beam, since the strategy"),
        ({"use_cache": False}, "cache: a row per prefix, since"),
        ({"logits_processor": [lambda _, scores: scores]}, "without waiting or drafts, since your processor"),
    ],
)
def test_a_slower_path_gives_its_reason(plan, settings, part):
    assert part in plan(tiny_llama(), **settings)


def test_a_hook_is_named(plan):
    def steer(*_):
        pass

    model = tiny_llama()
    model.lm_head.register_forward_hook(steer)
    assert "steer, which is no library's code" in plan(model)


@pytest.mark.skipif(not linear.IS_X86, reason="needs an x86 CPU")
def test_the_layers_are_named(plan, monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 0)
    assert plan(tiny_llama()).endswith("layers: oneDNN")
    assert plan(optimize(tiny_model("gpt2"))).endswith("layers: with packed weights")
    assert plan(optimize(tiny_llama())).endswith("layers: fused, with packed weights")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"distinct_by": "text"}, ANYTHING])
def test_extend_runs_rows_in_proportion_to_what_it_adds(settings, dtype):
    model, rows = tiny_llama().to(dtype), []
    observe(model.lm_head, lambda _, __, logits: rows.append(len(logits)))
    inputs = (
        padded_batch(model, PROMPTS) | {"tokenizer": tiny_tokenizer(), "suppress_tokens": [0, 4]} | settings
    )
    samples = sample(model, **inputs, k=80, seed=0, min_new_tokens=11, max_new_tokens=12)
    first, rows[:] = sum(rows), []
    longer = extend(model, samples, **inputs, n=2)
    assert [each[:80] for each in drawn(longer)] == drawn(samples)
    assert 0 < sum(rows) < first / 8
