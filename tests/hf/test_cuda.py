import pytest
import torch
from toys import assert_rescores, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import sample
from sbs_decode.core.noise import child_keys, root_keys, uniform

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


def test_host_synchronisations_do_not_grow_with_k():
    model = tiny_llama(50, eos_token_id=None).cuda()

    def count(k):
        with torch.profiler.profile() as profile:
            run(model, k)
        return sum("Synchronize" in event.name for event in profile.events())

    assert 0 < count(256) <= 1.5 * count(4)
