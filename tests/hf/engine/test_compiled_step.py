"""The step that `optimize` compiles for CUDA, here compiled for the CPU."""

import gc
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from architecture_checks import preferring
from tiny_commands import letter_tokenizer, tiny_tokenizer
from tiny_models import random_prompts, tiny_model
from torch.multiprocessing.reductions import StorageWeakRef
from toys import EOS, drawn, padded_batch, tiny_llama
from transformers import AutoModelForSeq2SeqLM

from sbs_decode import optimize, sample
from sbs_decode.hf import compat
from sbs_decode.hf.engine import fixed_rows, optimizing
from sbs_decode.hf.engine import plan as engine

pytestmark = pytest.mark.filterwarnings("error:the step could not be compiled")

SEQ2SEQ = {"auto_class": AutoModelForSeq2SeqLM}
SETTINGS = {"k": 4, "seed": 0, "max_new_tokens": 10, "temperature": 0.7}


@pytest.fixture
def as_on_cuda(monkeypatch):
    """Calls `sample` as on CUDA. It lists the `graphs` compiled so far, and the inputs of their `replays`."""

    def backend(graph, example_inputs):
        run.graphs.append(graph)
        return lambda *inputs: run.replays.append(inputs) or graph(*inputs)

    def run(model, prompts, **settings):
        with monkeypatch.context() as patch, preferring("pool"):
            patch.setattr(engine, "_is_accelerator", lambda device: True)
            patch.setattr(engine, "_has_graphs", lambda device: True)
            return sample(model, **padded_batch(model, prompts), **SETTINGS | settings)

    run.graphs, run.replays = [], []
    monkeypatch.setattr(fixed_rows, "COMPILE_OPTIONS", {"backend": backend})
    yield run
    fixed_rows._compiled_step.cache_clear()
    torch.compiler.reset()


def assert_same_as_plain(samples, model, prompts, **settings):
    expected = sample(model, **padded_batch(model, prompts), **SETTINGS | settings)
    assert drawn(samples) == drawn(expected)
    for name in ("log_probs", "gumbels", "threshold", "log_unsampled_mass", "token_entropies", "truncated"):
        torch.testing.assert_close(samples[name], expected[name], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "options", "settings"),
    [
        ("llama", {}, {"top_k": 20, "top_p": 0.9, "eos_token_id": [EOS, 7, 8]}),
        ("t5", SEQ2SEQ, {}),
        ("marian", SEQ2SEQ, {"bad_words_ids": [[5]], "forced_eos_token_id": EOS}),
        ("m2m_100", SEQ2SEQ, {"forced_bos_token_id": 5}),
    ],
)
def test_the_step_is_one_graph_that_serves_a_whole_bucket(model_type, options, settings, as_on_cuda):
    model = optimize(tiny_model(model_type, **options))
    if compat.transformers_version() < (5, 27) and not compat.can_be_one_graph(model):
        pytest.skip("this version of transformers cannot compile it")
    for seed, lengths in enumerate([(2, 5), (19, 7), (4, 4)]):
        prompts, calls = random_prompts(*lengths), len(as_on_cuda.replays)
        samples = as_on_cuda(model, prompts, seed=seed, **settings)
        assert_same_as_plain(samples, model, prompts, seed=seed, **settings)
        assert len(as_on_cuda.replays) - calls >= samples.lengths.max() - 2
    [graph] = as_on_cuda.graphs
    operations = " ".join(str(node.target) for node in graph.graph.nodes)
    assert "scaled_dot_product_attention" in operations
    assert "topk" in operations


def test_references_of_different_lengths_are_followed_in_one_graph(as_on_cuda):
    model, prompts = optimize(tiny_model("llama")), random_prompts(3, 4)
    for references in (["a b", "b"], ["b a a b", "a"]):
        settings = {"references": references, "tokenizer": tiny_tokenizer()}
        expected = sample(model, **padded_batch(model, prompts), **SETTINGS | settings)
        ours = as_on_cuda(model, prompts, **settings)
        torch.testing.assert_close(ours.reference_probs, expected.reference_probs)
    assert len(as_on_cuda.graphs) == 1


def test_each_replay_writes_into_the_same_memory(as_on_cuda):
    """A CUDA graph holds the addresses of the cache."""
    model, addresses = optimize(tiny_model("t5", **SEQ2SEQ)), []
    for lengths in [(3, 3), (2, 5), (9, 3)]:
        as_on_cuda(model, random_prompts(*lengths))
        buffers = [each for each in as_on_cuda.replays[-1] if each.ndim == 4 and each.numel() > 100]
        addresses.append([each.data_ptr() for each in buffers])
    assert len(addresses[0]) >= 8
    assert addresses[0] == addresses[1] == addresses[2]


def test_only_the_largest_cache_is_kept_and_it_can_be_freed(as_on_cuda):
    model, sizes = optimize(tiny_model("llama")), []
    for lengths in [(3,), (3, 4, 5), (3, 4)]:
        prompts = random_prompts(*lengths)
        assert_same_as_plain(as_on_cuda(model, prompts), model, prompts)
        sizes.append(sum(each.nbytes for each in optimizing._graph_buffers[model].kept.values()))
    assert sizes[1] == sizes[2] == 3 * sizes[0]

    memory = [
        StorageWeakRef(each.untyped_storage()) for each in optimizing._graph_buffers[model].kept.values()
    ]
    as_on_cuda.replays.clear()
    as_on_cuda.graphs.clear()
    as_on_cuda(optimize(model, enabled=False), prompts)
    gc.collect()
    assert all(each.expired() for each in memory)
    assert not as_on_cuda.replays


@pytest.mark.parametrize("good_steps", [None, 0, 3])
def test_a_failure_to_compile_or_replay_costs_one_warning(good_steps, as_on_cuda, monkeypatch):
    def backend(graph, example_inputs):
        def replay(*inputs):
            steps.append(graph(*inputs))  # it fails after it has written to the cache
            if len(steps) > good_steps:
                raise RuntimeError("no such kernel")
            return steps[-1]

        if good_steps is None:
            raise RuntimeError("no such kernel")
        return replay

    model, prompts, steps = optimize(tiny_model("llama")), random_prompts(3, 4), []
    monkeypatch.setattr(fixed_rows, "COMPILE_OPTIONS", {"backend": backend})
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        for _ in range(2):
            assert_same_as_plain(as_on_cuda(model, prompts), model, prompts)
    assert ["no such kernel" in str(each.message) for each in caught] == [True]
    assert not optimizing._graph_buffers[model].kept


def test_a_second_thread_runs_uncompiled(as_on_cuda):
    model, prompts = optimize(tiny_model("llama")), random_prompts(3, 4)
    as_on_cuda(model, prompts)
    as_on_cuda.replays.clear()
    with ThreadPoolExecutor(1) as pool:
        assert_same_as_plain(pool.submit(as_on_cuda, model, prompts).result(), model, prompts)
    assert not as_on_cuda.replays


def test_a_search_inside_a_search_leaves_its_cache_alone(as_on_cuda):
    model, prompts, inner = optimize(tiny_model("llama")), random_prompts(3, 4), []

    def accept(index, text):
        inner.append(inner or as_on_cuda(model, random_prompts(9, 2)))
        return text.count("1") % 3 == 0

    settings = {"accept": accept, "tokenizer": SimpleNamespace(decode=lambda ids, **_: str(ids))}
    ours = as_on_cuda(model, prompts, **settings)
    assert drawn(ours) == drawn(sample(model, **padded_batch(model, prompts), **SETTINGS | settings))


def test_repeats_and_stop_strings_are_compiled_too(as_on_cuda):
    model, prompts = optimize(tiny_llama()), [[2, 3], [3]]
    settings = {"repeats": 3, "stop_strings": ["ba"], "tokenizer": letter_tokenizer(), "eos_token_id": None}
    samples = as_on_cuda(model, prompts, **settings)
    assert_same_as_plain(samples, model, prompts, **settings)
    assert samples.lengths.min() < samples.lengths.max() <= len(as_on_cuda.replays) + 1


def test_changed_weights_need_no_new_graph(as_on_cuda):
    model, prompts = optimize(tiny_model("llama")), random_prompts(3, 4)
    as_on_cuda(model, prompts)
    model.lm_head.weight.data.mul_(2)
    assert_same_as_plain(as_on_cuda(model, prompts), model, prompts)
    assert len(as_on_cuda.graphs) == 1


def test_a_long_search_compacts_its_cache_between_replays(as_on_cuda):
    model, prompts = optimize(tiny_model("llama", max_position_embeddings=512)), random_prompts(3)
    settings = {"max_new_tokens": 300, "eos_token_id": None, "temperature": 0.05}
    assert_same_as_plain(as_on_cuda(model, prompts, **settings), model, prompts, **settings)
    assert len(as_on_cuda.graphs) <= 2


@pytest.mark.parametrize(
    "settings",
    [
        {"logits_processor": [lambda ids, scores: scores * 2]},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] == 3]},
    ],
)
def test_a_python_callback_takes_the_uncompiled_path(settings, as_on_cuda):
    model, prompts = optimize(tiny_model("llama")), random_prompts(3, 4)
    assert_same_as_plain(as_on_cuda(model, prompts, **settings), model, prompts, **settings)
    assert not as_on_cuda.graphs


def test_frequencies_that_each_call_must_copy_are_not_compiled(as_on_cuda):
    """Their new address would record the CUDA graph again."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 64, "factor": 2.0}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    model, prompts = optimize(tiny_model("llama", rope_parameters=rope)), random_prompts(3, 4)
    assert_same_as_plain(as_on_cuda(model, prompts), model, prompts)
    assert not as_on_cuda.graphs


def test_nothing_is_compiled_without_optimize(as_on_cuda):
    model, prompts = tiny_model("llama"), random_prompts(3, 4)
    assert_same_as_plain(as_on_cuda(model, prompts), model, prompts)
    assert not as_on_cuda.graphs
