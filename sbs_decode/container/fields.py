"""Work on all fields of a sample alike, by what each has one entry per."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.trace import EMPTY_SLOT, Trace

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
    values = {name: samples[name] for name in field_names(samples, *kinds) if name in samples}
    return {
        name: Trace(*map(function, value)) if isinstance(value, Trace) else function(value)
        for name, value in values.items()
    }


def joined(parts: Sequence[Samples], dim: int, *kinds: str) -> dict[str, Any]:
    """The fields of these kinds that all parts have, concatenated along `dim` and padded along the rest."""

    def join(name: str) -> Tensor | Trace:
        values = [part[name] for part in parts]
        if isinstance(values[0], Trace):
            columns = zip(zip(*values, strict=True), EMPTY_SLOT, strict=True)
            return Trace(*(_cat_padded(column, dim, empty) for column, empty in columns))
        return _cat_padded(values, dim, filler(parts[0], name))

    return {name: join(name) for name in field_names(parts[0], *kinds) if all(name in part for part in parts)}


def _cat_padded(tensors: Sequence[Tensor], dim: int, value: float) -> Tensor:
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]

    def padded(tensor: Tensor) -> Tensor:
        gaps = [0 if axis == dim else size - tensor.shape[axis] for axis, size in enumerate(largest)]
        ends = [end for gap in reversed(gaps) for end in (0, gap)]
        return F.pad(tensor, ends, value=value) if any(gaps) else tensor

    return torch.cat([*map(padded, tensors)], dim)
