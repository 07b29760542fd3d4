"""The experiments' decoders give on an accelerator what they give on the CPU."""

from functools import partial

from test_search_on_device import on_both

from sbs_decode import sample
from sbs_decode.experiments.decoders import Decoder, decode_together


def test_decoders_side_by_side(device):
    methods = ("beam", "diverse_beam", "stochastic_beam", "top_p", "epsilon")
    strategy = partial(decode_together, [Decoder(3, method, 0.8, 0.5, 0.3) for method in methods])
    on_cpu, on_device = (
        sample(model, **inputs, k=3, repeats=len(methods), strategy=strategy, seed=0, max_new_tokens=4)
        for model, inputs in on_both("llama", device)
    )
    assert on_device.tokens.tolist() == on_cpu.tokens.tolist()
