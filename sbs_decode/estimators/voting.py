"""Rows grouped by a key, such as their text or final answer."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError


def group_weights(keys: Any, weights: Tensor, valid: Tensor) -> list[dict[Hashable, float]]:
    """For each input, the summed weight of each key, heaviest first and otherwise in the order drawn."""
    groups = []
    for rows in zip(keys_by_input(keys, valid), weights.tolist(), valid.tolist(), strict=True):
        totals: dict[Hashable, float] = defaultdict(float)
        for key, weight, is_valid in zip(*rows, strict=True):
            if is_valid:
                totals[key] += weight
        groups.append(dict(sorted(totals.items(), key=lambda item: -item[1])))
    return groups


def answer_entropy(groups: list[dict[Hashable, float]]) -> Tensor:
    """`[B]`: the entropy of each input's weights, once they are scaled to sum to 1."""
    weights = (torch.tensor(list(totals.values()), dtype=torch.float64) for totals in groups)
    return torch.stack([torch.special.entr(each / each.sum()).sum() for each in weights])


def keys_by_input(keys: Any, valid: Tensor) -> list[list[Hashable]]:
    """B lists of k keys, from that or from a flat sequence."""
    batch_size, k = valid.shape
    if isinstance(keys, str):
        raise InputTypeError("expected one key or text per row, not one string")
    keys = _plain(keys) if hasattr(keys, "tolist") else [*map(_plain, keys)]
    if not any(isinstance(key, list) for key in keys) and len(keys) == batch_size * k:
        return [keys[start : start + k] for start in range(0, len(keys), k)]
    if len(keys) != batch_size or not all(isinstance(row, list) and len(row) == k for row in keys):
        raise InputError(
            f"expected one key or text per row, as {batch_size} lists of {k} or {batch_size * k} in one list"
        )
    return [[*map(_plain, row)] for row in keys]


def _plain(value: Any) -> Any:
    """Tensors hash by identity, so equal ones would not be grouped."""
    return value.tolist() if hasattr(value, "tolist") else value
