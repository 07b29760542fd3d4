"""Work on all fields of a sample alike, by what each has one entry per."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

BATCHED = ("token", "row", "input")
"""The kinds of field whose first dimension is B. With the prompts, settings and draws they are a sample."""


def field_names(samples: Samples | type[Samples], *kinds: str) -> list[str]:
    return [each.name for each in dataclasses.fields(samples) if each.metadata.get("per") in kinds]


def filler(samples: Samples, name: str) -> float:
    return samples.__dataclass_fields__[name].metadata["filler"]


def mapped(samples: Samples, function: Callable[[Tensor], Tensor], *kinds: str) -> dict[str, Any]:
    """`function` of each field that is set and has one entry per one of `kinds`."""
    return {name: function(samples[name]) for name in field_names(samples, *kinds) if name in samples}


def joined(parts: Sequence[Samples]) -> dict[str, Any]:
    """The fields that all parts have, concatenated along B and padded along the other dimensions."""
    names = (name for name in field_names(parts[0], *BATCHED) if all(name in part for part in parts))
    return {name: _cat_padded([part[name] for part in parts], filler(parts[0], name)) for name in names}


def _cat_padded(tensors: Sequence[Tensor], value: float) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        ends = [
            end for axis in range(tensor.ndim - 1, 0, -1) for end in (0, largest[axis] - tensor.shape[axis])
        ]
        return F.pad(tensor, ends, value=value) if any(ends) else tensor

    return torch.cat([*map(padded, tensors)])
