"""Rows grouped by a key, such as their text or final answer. A row whose key is None has no answer."""

import math
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.arguments import Sample, log_mass_left
from sbs_decode.estimators.intervals import Range
from sbs_decode.estimators.keyed import is_conditional, sum_by_key, weigh
from sbs_decode.estimators.weights import Method
from sbs_decode.search.checks import as_python

Groups = dict[Hashable, float]


def group_weights(keys: Any, weights: Tensor, counted: Tensor) -> list[Groups]:
    """For each input, the summed weight of each key, heaviest first and otherwise in the order drawn."""
    groups = []
    for rows in zip(keys_by_input(keys, counted), weights.tolist(), counted.tolist(), strict=True):
        totals: Groups = defaultdict(float)
        for key, weight, is_counted in zip(*rows, strict=True):
            if is_counted:
                totals[key] += weight
        groups.append(dict(sorted(totals.items(), key=lambda item: -item[1])))
    return groups


def answer_shares(sample: Sample, keys: Any, method: Method | None) -> list[Groups]:
    """For each input, each answer's share of the weight of the rows that have one, heaviest first."""
    keys = keys_by_input(keys, sample.valid)
    answered = sample.valid & sample.valid.new_tensor([[key is not None for key in row] for row in keys])
    shares = weigh(sample, method).log_weights.masked_fill(~answered, -math.inf).softmax(1)
    return group_weights(keys, shares, answered)


def probability_bounds(sample: Sample, keys: Any) -> Range:
    """Each `[B, k]`. What was not drawn may all have a row's key, and any part of it may be valid."""
    log_masses, log_left = sample.log_masses, log_mass_left(sample.draws or sample)[:, None]
    log_drawn = log_masses.logsumexp(1, keepdim=True)
    if keys is not None:
        indices = key_indices(keys, sample.valid, skip_none=False)
        log_masses = sum_by_key(log_masses, indices, indices.shape[1]).gather(1, indices.clamp(min=0))
    has_keys = keys is not None or (sample.draws and sample.settings.get("distinct_by", "tokens") != "tokens")
    log_same_key = log_left if has_keys else torch.full_like(log_left, -math.inf)
    low, high = log_masses, log_masses.logaddexp(log_same_key)
    if is_conditional(sample):
        low, high = low - log_drawn.logaddexp(log_left), high - log_drawn.logaddexp(log_same_key)
    return Range(*(end.exp().clamp(max=1).where(sample.valid, 0) for end in (low, high)))


def key_indices(keys: Any, valid: Tensor, skip_none: bool) -> Tensor:
    """`[B, k]`: each input's keys numbered from 0, with -1 for fillers and for what is skipped."""
    rows = []
    for row, flags in zip(keys_by_input(keys, valid), valid.tolist(), strict=True):
        indices: dict[Hashable, int] = {}
        rows.append(
            [
                indices.setdefault(key, len(indices)) if is_valid and not (skip_none and key is None) else -1
                for key, is_valid in zip(row, flags, strict=True)
            ]
        )
    return torch.tensor(rows, device=valid.device)


def keys_by_input(keys: Any, valid: Tensor) -> list[list[Hashable]]:
    """B lists of k keys, from that or from a flat sequence."""
    batch_size, k = valid.shape
    if isinstance(keys, str):
        raise InputTypeError("expected one key or text per row, not one string")
    keys = [*map(_plain, _plain(keys))]
    if not any(isinstance(key, list) for key in keys) and len(keys) == batch_size * k:
        return [keys[start : start + k] for start in range(0, len(keys), k)]
    if len(keys) != batch_size or not all(isinstance(row, list) and len(row) == k for row in keys):
        raise InputError(
            f"expected one key or text per row, as {batch_size} lists of {k} or {batch_size * k} in one list"
        )
    return [[*map(_plain, row)] for row in keys]


def _plain(value: Any) -> Any:
    """Tensors hash by identity, so equal ones would not be grouped. NaN is how an array says None."""
    value = as_python(value)
    return None if isinstance(value, float) and math.isnan(value) else value
