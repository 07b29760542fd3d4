"""One integer seed gives different inputs independent noise, and a seed per input the released samples."""

import json
from pathlib import Path

import pytest
import torch
from scipy import stats
from tiny_media_models import captioner
from toys import SIGNIFICANCE, drawn, padded_batch, tiny_llama, tiny_t5

from sbs_decode import StochasticBeamLogitsProcessor, sample

RELEASED = json.loads((Path(__file__).parent / "data" / "released_samples.json").read_text(encoding="utf-8"))


def root_gumbels(model, **arguments):
    """A sample's largest Gumbel is its root's noise, whatever the model says."""
    return sample(model, **{"k": 1, "seed": 0, "max_new_tokens": 1} | arguments).gumbels[:, 0].tolist()


@pytest.mark.parametrize("build", [tiny_llama, tiny_t5])
def test_a_loop_over_inputs_with_one_seed_draws_independent_noise(build):
    model = build(20)
    noise = [root_gumbels(model, inputs=torch.tensor([[2 + i // 15, 2 + i % 15]]))[0] for i in range(150)]
    assert len(set(noise)) == 150
    assert stats.kstest(noise, "gumbel_r").pvalue > SIGNIFICANCE


def test_an_input_keeps_its_noise_in_any_batch_and_its_copies_get_their_own():
    model = tiny_llama(9)
    together = root_gumbels(model, **padded_batch(model, [[3, 4, 5], [6], [6]]))
    assert together[:2] == [
        *root_gumbels(model, input_ids=torch.tensor([[3, 4, 5]])),
        *root_gumbels(model, inputs=torch.tensor([[6]])),
    ]
    assert len(set(together)) == 3


def test_one_prompt_with_different_images_draws_different_noise():
    model, inputs = captioner("llava")
    calls = [
        {name: value[:1] for name, value in inputs.items()} | {"pixel_values": image[None]}
        for image in inputs["pixel_values"]
    ]
    assert root_gumbels(model, **calls[0]) != root_gumbels(model, **calls[1])


@pytest.mark.parametrize("model_type", ["llava", "blip-2", "pix2struct"])
def test_the_logits_processor_sees_the_images_too(model_type):
    model, inputs = captioner(model_type)
    settings = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 4, "min_new_tokens": 4}
    processors = [StochasticBeamLogitsProcessor(3, seed=0)]
    ids = model.generate(**inputs, **settings, length_penalty=0.0, logits_processor=processors)
    assert torch.equal(ids, sample(model, **inputs, **settings, seed=0).sequences)


@pytest.mark.parametrize("case", RELEASED, ids=lambda case: f"{case['model']} {case['settings']}")
def test_a_seed_per_input_draws_what_the_first_release_drew(case):
    model = {"llama": tiny_llama, "t5": tiny_t5}[case["model"]](30)
    samples = sample(
        model, **padded_batch(model, [[3, 4, 5], [6]]), seed=[7, 8], max_new_tokens=5, **case["settings"]
    )
    assert [[[*tokens] for tokens in rows[-3:]] for rows in drawn(samples)] == case["last_rows"]
    assert samples.log_probs.logsumexp(1).tolist() == pytest.approx(case["log_covered_mass"], abs=1e-4)
    if samples.threshold is not None:
        assert samples.threshold.tolist() == pytest.approx(case["threshold"], abs=1e-3)
