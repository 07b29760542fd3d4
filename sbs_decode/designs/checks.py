"""Checks that turn a caller's parameters into float64 tensors, or say what is wrong with them."""

import operator
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.search.devices import float64_device

from .numerics import TINY

_SUM_TOLERANCE = 2e-6  # per drawn unit: float32 rounding, which a float64 tensor may have inherited


def as_floats(values: Any, name: str) -> Tensor:
    """A floating tensor [..., n] without NaN. What has no floating dtype of its own gets float64."""
    tensor = torch.as_tensor(values, dtype=None if hasattr(values, "dtype") else torch.float64)
    if tensor.ndim == 0 or tensor.numel() == 0:
        raise InputError(f"{name} must have shape [..., n] and not be empty, got {list(tensor.shape)}")
    if tensor.isnan().any():
        raise InputError(f"{name} must not contain NaN")
    return tensor if tensor.is_floating_point() else widen(tensor)


def widen(tensor: Tensor) -> Tensor:
    """The tensor in float64, on the CPU if its own device has no such type."""
    return tensor.to(float64_device(tensor.device)).double()


def checked_probabilities(p: Tensor) -> tuple[Tensor, int]:
    """Float64 probabilities [..., n] with the rounding error of their sum removed, and that sum k."""
    rounding = max(torch.finfo(p.dtype).eps, _SUM_TOLERANCE)
    p = widen(p)
    outside = p.detach()[(p < 0) | (p > 1)]
    if len(outside):
        raise InputError(
            f"probabilities must lie in [0, 1], got {outside[0].item()}; "
            "inclusion_probabilities(weights, k) caps them"
        )
    sums = p.detach().sum(-1).flatten()
    sizes = sums.round()
    fractional = sums[(sums - sizes).abs() > (rounding * sizes.clamp(min=1)).clamp(max=0.25)]
    if len(fractional):
        raise InputError(f"probabilities must sum to an integer, the sample size, got {fractional[0].item()}")
    if sizes.min() != sizes.max():
        raise InputError(f"every row must sum to the same k, got sums {sizes.unique().long().tolist()}")

    k = int(sizes[0])
    for _ in range(3):  # in proportion to p(1-p), so that 0 and 1 stay as they are
        room = p * (1 - p)
        gap = k - p.sum(-1, keepdim=True)
        p = (p + gap * room / room.sum(-1, keepdim=True).clamp(min=TINY)).clamp(0, 1)
    return p, k


def checked_size(logits: Tensor, k: int) -> int:
    """k as an int, if every row of logits [..., n] allows a sample of that size."""
    try:
        k = operator.index(k)
    except TypeError:
        raise InputTypeError(f"k must be an integer, got {k!r}") from None
    if not 0 <= k <= logits.shape[-1]:
        raise InputError(f"k must lie between 0 and n={logits.shape[-1]}, got {k}")
    if (possible := int((logits > -torch.inf).sum(-1).min())) < k:
        raise InputError(f"cannot draw k={k} units from a row in which {possible} have a positive weight")
    if (certain := int(logits.isposinf().sum(-1).max())) > k:
        raise InputError(f"cannot draw only k={k} units from a row in which {certain} have infinite weight")
    return k
