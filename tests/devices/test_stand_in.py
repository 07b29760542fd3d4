"""The stand-in refuses what a real device would."""

import pytest
import stand_in
import torch


def test_tensors_on_different_devices_do_not_mix():
    with stand_in.running():
        first = torch.ones(2, device="acc:0")
        assert (first + torch.tensor(1.0))[torch.tensor([0])].tolist() == [2]
        for other in (torch.ones(2), torch.ones(2, device="acc:1")):
            with pytest.raises(RuntimeError, match="different devices"):
                first + other


def test_mps_lacks_float64_and_some_kernels():
    with stand_in.running(is_mps=True):
        values = torch.ones(2, device="acc:0")
        with pytest.raises(TypeError, match="float64"):
            values.double()
        with pytest.raises(NotImplementedError, match="take"):
            values.take(torch.zeros(1, dtype=torch.long, device="acc:0"))


def test_reading_a_value_or_a_shape_counts_as_a_wait():
    with stand_in.running() as machine:
        values = torch.ones(2, device="acc:0").exp()[:1]
        assert (machine.kernels, machine.waits) == (["ones", "exp"], [])
        bool(values), values.nonzero(), values[values > 0], values.cpu()
        assert len(machine.waits) == 4
