"""Caches that follow a beam: prompts stored once per input, and rows copied only where a prefix forks."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, DynamicLayer, EncoderDecoderCache

from sbs_decode.hf.rows import RowGroups, SharedRows

# A shorter prompt costs less to copy into each row than to attend to in a second product.
_MIN_SHARED_PROMPT = 64
_MIN_SPARE_TOKENS = 16


class Move:
    """How the rows of one step derive from those of the step before."""

    def __init__(self, parents: Tensor, groups: RowGroups) -> None:
        self.parents = parents
        self.groups = groups

    @cached_property
    def forks(self) -> tuple[Tensor, Tensor]:
        """The sources and targets of the rows that do not stay where they are."""
        targets = (self.parents != torch.arange(len(self.parents), device=self.parents.device)).nonzero()[
            :, 0
        ]
        return self.parents[targets], targets


class _Rows:
    """One layer's keys or values: an optional shared part, then each row's own in a buffer with room."""

    def __init__(self, prefilled: Tensor, share: bool) -> None:
        self.shared = prefilled.contiguous() if share else None
        self.buffer = prefilled[:, :, :0] if share else prefilled
        self.rows, _, self.own_length, _ = self.buffer.shape

    @property
    def length(self) -> int:
        return self.own_length + (0 if self.shared is None else self.shared.shape[2])

    def follow(self, move: Move) -> None:
        self.groups, self.rows = move.groups, len(move.parents)
        if self.shared is not None and not self.own_length:
            return
        # A full buffer is replaced, never written to, which also protects the prefilled tensor.
        if self.rows > self.buffer.shape[0] or self.own_length == self.buffer.shape[2]:
            self._move_to_larger_buffer(
                self.buffer[:, :, : self.own_length][move.parents.to(self.buffer.device)], 1
            )
        elif len(move.forks[0]):
            sources, targets = (index.to(self.buffer.device) for index in move.forks)
            own = self.buffer[:, :, : self.own_length]
            own.index_copy_(0, targets, own.index_select(0, sources))

    def append(self, states: Tensor) -> None:
        count = states.shape[2]
        if not self.own_length:
            self._move_to_larger_buffer(states[:, :, :0], count)
        elif self.own_length + count > self.buffer.shape[2]:
            self._move_to_larger_buffer(self.buffer[: self.rows, :, : self.own_length], count)
        self.buffer[: self.rows, :, self.own_length : self.own_length + count] = states
        self.own_length += count

    def read(self) -> Tensor:
        own = self.buffer[: self.rows, :, : self.own_length] if self.own_length else None
        return own if self.shared is None else SharedRows(self.shared, self.groups, own)  # type: ignore[return-value]

    def _move_to_larger_buffer(self, own: Tensor, count: int) -> None:
        rows, heads, length, depth = own.shape
        self.buffer = own.new_empty(rows, heads, length + count + max(_MIN_SPARE_TOKENS, length // 2), depth)
        self.buffer[:, :, :length] = own


class BeamLayer(DynamicLayer):
    """Takes the place of a prefilled `DynamicLayer`, which it leaves untouched."""

    def __init__(self, prefilled: DynamicLayer, share: bool) -> None:
        self.is_initialized = True
        self.dtype, self.device = prefilled.keys.dtype, prefilled.keys.device
        self._keys, self._values = _Rows(prefilled.keys, share), _Rows(prefilled.values, share)

    @property
    def keys(self) -> Tensor:
        return self._keys.read()

    @property
    def values(self) -> Tensor:
        return self._values.read()

    def get_seq_length(self) -> int:
        return self._keys.length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._keys.append(key_states)
        self._values.append(value_states)
        return self.keys, self.values

    def follow(self, move: Move) -> None:
        self._keys.follow(move)
        self._values.follow(move)


def beam_cache(prefilled: Any, min_shared: int = _MIN_SHARED_PROMPT) -> Any:
    """A cache for one search that starts from `prefilled` and leaves it untouched."""
    if type(prefilled) is EncoderDecoderCache:
        cache = copy.copy(prefilled)
        cache.is_updated = dict(prefilled.is_updated)
        cache.self_attention_cache = beam_cache(prefilled.self_attention_cache)
        cache.cross_attention_cache = beam_cache(prefilled.cross_attention_cache, min_shared=0)
        return cache
    if type(prefilled) is not DynamicCache or prefilled.offloading:
        return copy.deepcopy(prefilled)
    cache = copy.copy(prefilled)
    cache.layers = [
        BeamLayer(layer, share=layer.get_seq_length() >= min_shared)
        if _is_plain(layer)
        else copy.deepcopy(layer)
        for layer in prefilled.layers
    ]
    return cache


def follow(cache: Any, move: Move, model: Any) -> Any:
    """Bring the cache's rows into the order of the next step."""
    if hasattr(model, "_reorder_cache"):
        return model._reorder_cache(cache, move.parents)
    if type(cache) is EncoderDecoderCache:
        follow(cache.self_attention_cache, move, model)
        follow(cache.cross_attention_cache, move, model)
    elif type(cache) is DynamicCache:
        for layer in cache.layers:
            if isinstance(layer, BeamLayer):
                layer.follow(move)
            else:
                layer.reorder_cache(move.parents)
    elif hasattr(cache, "reorder_cache"):
        cache.reorder_cache(move.parents)
    else:
        raise NotImplementedError(
            f"the {type(cache).__name__} cache of {type(model).__name__} cannot be reordered: "
            "pass `use_cache=False`"
        )
    return cache


def _is_plain(layer: Any) -> bool:
    return type(layer) is DynamicLayer and layer.get_seq_length() > 0 and layer.keys.ndim == 4
