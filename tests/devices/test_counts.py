"""What a step costs on an accelerator, as counts: waits for the device, kernels and shapes of attention."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import stand_in
import torch
from tiny_commands import letter_tokenizer, tiny_tokenizer
from tiny_models import observe, random_prompts, tiny_model
from toys import EOS, padded_batch
from transformers import AutoModelForSeq2SeqLM

from sbs_decode import Grammar, sample
from sbs_decode.hf.engine.tree_layers import Queries

SEQ2SEQ = {"auto_class": AutoModelForSeq2SeqLM}
# With the settings that such checkpoints ship.
MODELS = {
    "llama": ({}, {"eos_token_id": [EOS, 2, 3]}),
    "qwen3": ({}, {}),
    "mistral": ({"sliding_window": 100}, {}),
    "t5": (SEQ2SEQ, {}),
    "marian": (SEQ2SEQ, {"bad_words_ids": [[0]], "forced_eos_token_id": EOS}),
    "m2m_100": (SEQ2SEQ, {"forced_bos_token_id": 5}),
}


@contextmanager
def counted(model_type, monkeypatch, dtype=torch.bfloat16):
    """A model that never ends a sequence, and the machine that it runs on."""
    options, from_checkpoint = MODELS[model_type]
    model = tiny_model(model_type, **options)
    model.generation_config.update(**from_checkpoint)
    with stand_in.running() as machine:
        model.to("acc:0", dtype)
        never = torch.zeros(model.config.vocab_size).index_fill(0, torch.arange(4), -50).to("acc:0", dtype)
        observe(model.get_output_embeddings(), lambda _, __, logits: logits + never)
        for module in (model, *([model.get_encoder()] if model.config.is_encoder_decoder else [])):
            observe(module, before=True, hook=lambda *_: setattr(machine, "is_in_model", True))
            observe(module, lambda *_: setattr(machine, "is_in_model", False))

        def mask(*args, original=Queries.shared):  # it is built during the pass, but it is ours
            machine.is_in_model = False
            result = original(*args)
            machine.is_in_model = True
            return result

        monkeypatch.setattr(Queries, "shared", mask)
        yield model, machine


def run(model, lengths, steps, k=8, **settings):
    inputs = padded_batch(model, random_prompts(*lengths))
    samples = sample(model, **inputs, k=k, seed=0, temperature=0.7, max_new_tokens=steps, **settings)
    assert samples.lengths.cpu().eq(steps).all()


def cost_per_step(model, machine, **settings):
    counts = []
    for steps in (4, 52):  # the difference leaves out what a call costs once
        machine.kernels.clear()
        machine.waits.clear()
        run(model, (5, 9, 3, 9), steps, **settings)
        counts.append(torch.tensor([len(machine.kernels), len(machine.waits)]))
    kernels, waits = ((counts[1] - counts[0]) / 48).tolist()
    print(
        f"{model.config.model_type}: {kernels:.1f} kernels and {waits:.2f} waits per step, "
        f"{counts[0][1]} waits per call"
    )
    return kernels, waits


def test_following_references_adds_a_few_kernels_and_no_wait(monkeypatch):
    with counted("t5", monkeypatch) as (model, machine):
        kernels, waits = cost_per_step(model, machine)
        following = cost_per_step(model, machine, references=["a b"] * 4, tokenizer=tiny_tokenizer())
    assert kernels < following[0] <= kernels + 10
    assert following[1] == waits


@pytest.mark.parametrize("model_type", MODELS)
def test_a_step_launches_few_kernels_and_seldom_waits(model_type, monkeypatch):
    with counted(model_type, monkeypatch) as (model, machine):
        kernels, waits = cost_per_step(model, machine)
    assert 50 < kernels <= 130
    assert 0 < waits <= 0.25


def test_a_first_search_that_finds_k_texts_seldom_waits_either(monkeypatch):
    tokenizer = SimpleNamespace(decode=lambda ids, **_: str(ids))
    with counted("t5", monkeypatch) as (model, machine):
        waits = []
        for steps in (4, 28):
            machine.waits.clear()
            run(model, (5, 9), steps, distinct_by="text", tokenizer=tokenizer)
            waits.append(len(machine.waits))
    assert waits[1] - waits[0] <= 24 / 4


ON_DEVICE = {
    "repeats": {"repeats": 2},
    "penalties": {"repetition_penalty": 1.3, "no_repeat_ngram_size": 3},
    "stop strings": {"stop_strings": ["abcdefabcdef"], "tokenizer": letter_tokenizer()},
}
ON_HOST = {
    "keys": {
        "distinct_by": lambda text: text[:8],
        "tokenizer": SimpleNamespace(decode=lambda ids, **_: str(ids[-1] % 5)),
    },
    "mask": {"prefix_allowed_tokens_fn": lambda _, ids: [4, 5] if len(ids) % 4 == 0 else [6]},
    "grammar": {"grammar": Grammar.regex("[c-e]{50}"), "conditional": False, "tokenizer": letter_tokenizer()},
}


@pytest.mark.parametrize("name", ON_DEVICE)
def test_settings_that_need_no_host_add_no_wait(name, monkeypatch):
    with counted("llama", monkeypatch) as (model, machine):
        cost_per_step(model, machine)
        assert cost_per_step(model, machine, **ON_DEVICE[name])[1] == cost_per_step(model, machine)[1]


@pytest.mark.parametrize("model_type", ["llama", "t5"])
def test_a_catalogue_adds_no_wait(model_type, monkeypatch):
    grammar = Grammar.tokens(torch.randint(4, 10, (500, 4), generator=torch.Generator().manual_seed(0)))
    with counted(model_type, monkeypatch) as (model, machine):
        costs = []
        for settings in ({"grammar": grammar}, {}, {"grammar": grammar}):  # the first copies the trie
            machine.kernels.clear()
            machine.waits.clear()
            run(model, (5, 9), 4, **settings)
            costs.append((len(machine.kernels), len(machine.waits)))
    print(f"{model_type}: kernels and waits {costs}")
    assert costs[2][1] == costs[1][1]
    assert costs[2][0] <= costs[1][0] + 4 * 40


@pytest.mark.parametrize(
    ("model_type", "name"),
    [("t5", "plain"), ("t5", "mask"), *(("llama", each) for each in ON_DEVICE | ON_HOST)],
)
def test_decoding_attends_in_a_few_shapes(model_type, name, monkeypatch):
    with counted(model_type, monkeypatch) as (model, machine):
        for longest in (5, 18):
            run(model, (longest, 3), 24, k=4, **(ON_DEVICE | ON_HOST).get(name, {}))
    prefills = 2 * (3 if model.config.is_encoder_decoder else 1)
    print(f"{model_type}, {name}: {len(machine.attention_shapes) - prefills} shapes")
    assert len(machine.attention_shapes) <= prefills + 3
