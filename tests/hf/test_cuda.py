import pytest
import torch
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import extend, optimize, rescore, sample
from sbs_decode.search.noise import child_keys, root_keys, uniform

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPTS = [[2, 3], [4 + i % 9 for i in range(70)]]


def run(model, k=6):
    return sample(model, **padded_batch(model, PROMPTS), k=k, seed=0, max_new_tokens=12)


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


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_a_sample_from_the_cpu_is_extended_and_rescored(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    first, model = run(tiny_llama(50), k=3), tiny_llama(50).cuda()
    longer = extend(model, first, **padded_batch(model, PROMPTS), n=3)
    assert [rows[:3] for rows in drawn(longer)] == drawn(first)
    log_probs = rescore(model, longer, **padded_batch(model, PROMPTS))
    torch.testing.assert_close(log_probs, longer.log_probs, atol=0.1, rtol=0)


def test_the_host_waits_at_most_once_in_four_steps():
    model = tiny_llama(50, eos_token_id=None).cuda()

    def count(steps):
        with torch.profiler.profile() as profile:
            sample(model, **padded_batch(model, PROMPTS), k=6, seed=0, max_new_tokens=steps)
        return sum("Synchronize" in event.name for event in profile.events())

    count(4)
    assert 0 < count(52) - count(4) <= 48 / 4
