"""Every product of a CPU is as exact as float32's, whatever the weight is kept in."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sbs_decode.hf.engine import products

pytestmark = pytest.mark.skipif(not products.IS_X86, reason="needs an x86 CPU")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    rows=st.integers(1, 40),
    shape=st.tuples(st.integers(1, 70), st.integers(1, 70)),
    scales=st.tuples(*[st.sampled_from([1e-9, 1e-5, 1e-2, 1, 1e6])] * 2),
    stored=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_no_output_of_a_packed_weight_loses_precision(rows, shape, scales, stored):
    torch.manual_seed(0)
    weight, input = scales[0] * torch.randn(shape), torch.randn(rows, 1, shape[1])
    weight[-1] = scales[1] * torch.randn(shape[1])
    weight = weight.to(stored).float()
    errors = products.packed(weight.clone()).multiply(input) - input.double() @ weight.double().T
    assert (errors.abs() <= 1e-6 * input.norm(dim=2, keepdim=True) * weight.norm(dim=1)).all()


def test_weights_that_were_bfloat16_fit_in_16_bits():
    weight = torch.randn(50, 64, generator=torch.Generator().manual_seed(0))
    assert products._fits_float16(weight.bfloat16().float())
    assert not products._fits_float16(weight)
    assert not products._fits_float16(weight.bfloat16().float().index_fill(0, torch.tensor(3), torch.nan))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weight_is_widened_part_by_part(dtype, rows, is_transposed, monkeypatch):
    monkeypatch.setattr(products, "_HAS_BFLOAT16", False)
    monkeypatch.setattr(products, "_WIDENED_WEIGHTS", 7 * 32)
    torch.manual_seed(0)
    weight = torch.randn(32, 30).to(dtype).T if is_transposed else torch.randn(30, 32).to(dtype)
    input, bias = torch.randn(rows, 1, 32).to(dtype), torch.randn(30).to(dtype)
    exact = input.double() @ weight.double().T + bias
    torch.testing.assert_close(products.product(input, weight, bias), exact.to(dtype))
