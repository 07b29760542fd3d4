"""Samples move between devices and through files, and stay fit to extend."""

from itertools import chain

import pytest
import torch
from test_search_on_device import SETTINGS, assert_same, on_both

from sbs_decode import Samples, extend, sample
from sbs_decode.errors import InputError


class Parity:
    def decode(self, ids, skip_special_tokens):
        return "".join(str(token % 2) for token in ids)


def devices(samples):
    tensors = {name: value for name, value in samples.items() if torch.is_tensor(value)}
    own = {name: tensor.device for name, tensor in tensors.items()}
    return own, samples.draws and devices(samples.draws)


def assert_same_result(ours, expected):
    assert_same(ours.draws or ours, expected.draws or expected)
    assert ours.texts(Parity()) == expected.texts(Parity())


@pytest.mark.parametrize("distinct_by", [None, "text"])
def test_samples_as_containers(distinct_by, device, tmp_path):
    (cpu_model, cpu_inputs), (model, inputs) = on_both("llama", device)
    settings = SETTINGS | {"distinct_by": distinct_by, "tokenizer": Parity()}
    on_cpu, samples = sample(cpu_model, **cpu_inputs, **settings), sample(model, **inputs, **settings)
    assert devices(on_cpu.to(device)) == devices(samples)
    assert devices(samples.to("cpu")) == devices(on_cpu)
    assert f"device='{device}'" in repr(samples)
    assert [row["text"] for row in samples.records(Parity())] == [*chain(*on_cpu.texts(Parity()))]

    first = samples.select(torch.tensor([True, False], device=device))
    joined = Samples.cat([first, on_cpu.select(1).to(device)])
    assert devices(joined) == devices(samples)
    with pytest.raises(InputError, match="move one with `to`"):
        Samples.cat([samples, on_cpu])

    joined.save(tmp_path / "samples")
    loaded = Samples.load(tmp_path / "samples")
    assert devices(loaded) == devices(on_cpu)
    assert_same_result(loaded, on_cpu)
    longer = extend(model, loaded, **inputs, tokenizer=Parity(), n=2)
    assert_same_result(longer, sample(cpu_model, **cpu_inputs, **settings | {"k": 6}))
