import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import extend, optimize, rescore, sample
from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import KeysAndValues, additive, attend_shared
from sbs_decode.hf.generate.groups import FullGrid
from sbs_decode.search.noise import child_keys, root_keys, uniform

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("error:the step could not be compiled"),
]

PROMPTS = [[2, 3], [4 + i % 9 for i in range(70)]]


def run(model, k=6, **settings):
    return sample(model, **padded_batch(model, PROMPTS), k=k, seed=0, max_new_tokens=12, **settings)


def test_noise_is_the_same_as_on_the_cpu():
    keys, children = root_keys(0, 1000), torch.arange(1000)
    assert torch.equal(
        uniform(child_keys(keys.cuda(), children.cuda())).cpu(), uniform(child_keys(keys, children))
    )


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_samples_are_the_same_as_on_the_cpu(build):
    on_gpu = run(build(50).cuda())
    assert on_gpu.sequences.is_cuda
    assert drawn(on_gpu) == drawn(run(build(50)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rescores(dtype):
    model = tiny_llama(50).to("cuda", dtype)
    assert_rescores(model, PROMPTS, run(model), tolerance=0.5)


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_the_graph_draws_the_same_sample_again_and_again(build):
    expected, model = drawn(run(build(50))), optimize(build(50).cuda())
    assert [drawn(run(model)) for _ in range(3)] == [expected] * 3


def test_a_second_thread_draws_the_same_sample_and_the_cache_can_be_freed():
    model = optimize(tiny_llama(50).cuda())
    expected = drawn(run(model, top_p=0.9))
    with ThreadPoolExecutor(1) as pool:
        assert drawn(pool.submit(run, model, top_p=0.9).result()) == expected
    gc.collect()
    before = torch.cuda.memory_allocated()
    optimize(model, enabled=False)
    assert torch.cuda.memory_allocated() < before


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("length", [64, 16384])
def test_the_efficient_kernel_equals_stock_attention_whole_or_in_parts(length, dtype):
    torch.manual_seed(0)
    shared = KeysAndValues(*torch.randn(2, 2, length, 2, 64, device="cuda", dtype=dtype).transpose(2, 3))
    query, visible = torch.randn(6, 4, 1, 64).to("cuda", dtype), torch.rand(2, 1, 6, length) < 4 / length
    visible[..., 0] = True
    arguments = query, shared, additive(visible, dtype), FullGrid(2, 3, query.device), {}
    multiprocessors = compat.efficient_multiprocessors(*shared)
    assert multiprocessors > 0
    ours = attend_shared(*arguments, multiprocessors)
    torch.testing.assert_close(ours, attend_shared(*arguments), atol=5e-3, rtol=0)


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_sample_from_the_cpu_is_extended_and_rescored(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    first, model = run(tiny_llama(50), k=3), tiny_llama(50).cuda()
    longer = extend(model, first, **padded_batch(model, PROMPTS), n=3)
    assert [rows[:3] for rows in drawn(longer)] == drawn(first)
    log_probs = rescore(model, longer, **padded_batch(model, PROMPTS))
    torch.testing.assert_close(log_probs, longer.log_probs, atol=0.1, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"repeats": 2, "repetition_penalty": 1.2}])
def test_the_host_waits_at_most_once_in_four_steps(settings):
    model = tiny_llama(50, eos_token_id=None).cuda()

    def count(steps):
        with torch.profiler.profile() as profile:
            sample(model, **padded_batch(model, PROMPTS), k=6, seed=0, max_new_tokens=steps, **settings)
        return sum("Synchronize" in event.name for event in profile.events())

    count(4)
    assert 0 < count(52) - count(4) <= 48 / 4
