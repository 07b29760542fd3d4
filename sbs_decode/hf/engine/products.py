"""The fastest matrix product that an x86 CPU has for a weight. On few rows, torch's default is the slowest.

A processor without instructions for a 16-bit format computes in float32, since emulation takes several times
as long. No product rounds a weight by more than float32 does.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.hf import compat

IS_X86 = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_HAS_BFLOAT16 = IS_X86 and compat.has_bfloat16_instructions()
_TYPICAL_ROWS = 16
# Up to here, torch has a kernel of its own that widens 16-bit weights as it reads them.
_MOST_ROWS_WITHOUT_WIDENING = 4
_WIDENED_WEIGHTS = 2**20  # at a time, so that they stay in the processor's cache


class Packed(NamedTuple):
    """A copy of a weight in a library's own layout."""

    multiply: Callable[[Tensor], Tensor]
    dtype: torch.dtype
    """Of the inputs and outputs."""


def arithmetic(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which this processor should compute with tensors of the given one."""
    is_native = not IS_X86 or (dtype == torch.bfloat16 and _HAS_BFLOAT16)
    return dtype if is_native or dtype.itemsize > 2 else torch.float32


def packed(weight: Tensor, for_few_rows: bool = True) -> Packed:
    """Few rows are bound by reading the weight, so it is kept in 16 bits wherever that loses nothing.

    That takes longer to pack, and gains nothing on many rows.
    """
    dtype, may_halve = arithmetic(weight.dtype), for_few_rows or weight.itemsize == 2
    weight = weight.to(dtype)
    if may_halve and dtype == torch.float32 and (fbgemm := compat.fbgemm_linear()) and _fits_float16(weight):
        halves, multiply = fbgemm[0](weight), fbgemm[1]
        return Packed(lambda input: multiply(input, halves), dtype)
    pack, multiply = compat.onednn_linear()
    weight = pack(weight, _TYPICAL_ROWS)
    return Packed(lambda input: multiply(input, weight, None, "none", [], ""), dtype)


def _fits_float16(weight: Tensor) -> bool:
    """Whether each row is off by less than float32's rounding, as most are that were once bfloat16."""
    tolerance = torch.finfo(torch.float32).eps
    return all(
        ((part - part.half()).norm(dim=1) <= tolerance * part.norm(dim=1)).all() for part in _parts(weight)
    )


def product(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear`, on a weight as the model holds it."""
    multiply = compat.onednn_linear()[1]
    if arithmetic(weight.dtype) == weight.dtype:
        return multiply(input, weight, bias, "none", [], "")
    if input.numel() <= _MOST_ROWS_WITHOUT_WIDENING * weight.shape[1] and weight.is_contiguous():
        return torch.nn.functional.linear(input, weight, bias)
    wide = input.float()
    outputs = [multiply(wide, part.float(), None, "none", [], "") for part in _parts(weight.detach())]
    output = torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]
    return (output if bias is None else output.add_(bias)).to(input.dtype)


def _parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, _WIDENED_WEIGHTS // weight.shape[1]))
