"""A cache with one row per prefix. Rows are copied only where a prefix forks, and long prompts not at all."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from sbs_decode.errors import UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import (
    MIN_SHARED_PROMPT,
    KeysAndValues,
    additive,
    attend_shared,
    attend_shared_and_own,
    by_key_head,
    placeholder,
    pool_mask,
)
from sbs_decode.hf.engine.prefill import Prefill, cache_parts
from sbs_decode.hf.generate.caches import copy_of
from sbs_decode.hf.generate.groups import RowGroups
from sbs_decode.hf.quirks import quirks


class Reordering:
    """How the rows of one step derive from those of the step before."""

    def __init__(self, beam_indices: Tensor, inputs: Tensor, batch_size: int) -> None:
        self.beam_indices, self.inputs, self.batch_size = beam_indices, inputs, batch_size

    @cached_property
    def groups(self) -> RowGroups:
        return RowGroups(self.inputs, self.batch_size)

    @cached_property
    def forks(self) -> tuple[Tensor, Tensor]:
        """The sources and targets of the rows that do not stay where they are."""
        rows = torch.arange(len(self.beam_indices), device=self.beam_indices.device)
        targets = rows[self.beam_indices != rows]
        return self.beam_indices[targets], targets

    def apply(self, state: Tensor, dim: int = 0) -> Tensor:
        return state.index_select(dim, self.beam_indices.to(state.device))


class _Rows:
    """One layer's keys or values: an optional shared part, then each row's own in a buffer with room."""

    def __init__(self, prefilled: Tensor, share: bool, is_routed: bool, by_token: bool) -> None:
        self.is_routed, self.by_token = is_routed, by_token
        self.shared = prefilled.contiguous() if share else None
        self.buffer = prefilled[:, :, :0] if share else prefilled
        self.rows, _, self.own_length, _ = self.buffer.shape

    @property
    def length(self) -> int:
        return self.own_length + (0 if self.shared is None else self.shared.shape[2])

    def reorder(self, reordering: Reordering) -> None:
        self.reordering, self.rows = reordering, len(reordering.inputs)
        if self.shared is not None and not self.own_length:
            return
        # A full buffer is replaced, never written to, which also protects the prefilled tensor.
        if self.rows > self.buffer.shape[0] or self.own_length == self.buffer.shape[2]:
            self._move_to_larger_buffer(reordering.apply(self.buffer[:, :, : self.own_length]), 1)
        elif len(reordering.forks[0]):
            sources, targets = (index.to(self.buffer.device) for index in reordering.forks)
            own = self.buffer[:, :, : self.own_length].transpose(1, 2)
            own.index_copy_(0, targets, own.index_select(0, sources))

    def append(self, states: Tensor) -> None:
        count = states.shape[2]
        if not self.own_length:
            self._move_to_larger_buffer(states[:, :, :0], count)
        elif self.own_length + count > self.buffer.shape[2]:
            self._move_to_larger_buffer(self.buffer[: self.rows, :, : self.own_length], count)
        self.buffer[: self.rows, :, self.own_length : self.own_length + count] = states
        self.own_length += count

    def keep_last(self, count: int) -> None:
        excess = self.length - count
        if excess > 0 and self.shared is not None:
            self.shared = self.shared[:, :, excess:] if excess < self.shared.shape[2] else None
            excess = self.length - count
        if excess > 0:
            self.buffer, self.own_length = self.buffer[:, :, excess:], self.own_length - excess

    def read(self) -> Tensor:
        """The rows. With a shared part, a routed layer gives a placeholder that tells where the parts are."""
        own = self.buffer[: self.rows, :, : self.own_length]
        if self.shared is None:
            return own
        if not self.is_routed:  # the copies last for one layer's attention
            copies = self.shared.index_select(0, self.reordering.inputs.to(own.device))
            return torch.cat([copies, own], 2) if self.own_length else copies
        whole = placeholder(own, self.rows, own.shape[1], self.length, own.shape[3])
        vars(whole)["parts"] = self.shared, own, self.reordering
        return whole

    def _move_to_larger_buffer(self, own: Tensor, count: int) -> None:
        rows, heads, length, depth = own.shape
        # On a CPU, pages cost nothing until they are written.
        row_factor, spare_tokens = (4, max(64, length)) if own.is_cpu else (1, max(16, length // 2))
        room = length + count + spare_tokens
        buffer = own.new_empty(rows * row_factor, heads, room, depth)
        self.buffer = (
            buffer.view(len(buffer), room, heads, depth).transpose(1, 2) if self.by_token else buffer
        )
        self.buffer[:rows, :, :length] = own


def attend_to_parts(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]
) -> Tensor | None:
    """The route for layers with a shared part. It leaves the others to the stock function."""
    if "parts" not in vars(key):
        return None
    (shared_keys, own_keys, reordering), (shared_values, own_values, _) = (
        vars(each)["parts"] for each in (key, value)
    )
    shared, groups = KeysAndValues(shared_keys, shared_values), reordering.groups
    mask = None if mask is None else additive(mask, query.dtype)
    if (bias := options.get("position_bias")) is not None:
        mask = bias if mask is None else mask + bias
    if own_keys.shape[2]:
        mask = None if mask is None else by_key_head(mask, key.shape[1])
        return attend_shared_and_own(
            query, shared, KeysAndValues(own_keys, own_values), mask, groups, options
        )
    pooled = None if mask is None else pool_mask(mask, query.shape[1], key.shape[1], groups)
    return attend_shared(query, shared, pooled, groups, options)


class RowLayer(DynamicLayer):
    """Takes the place of a prefilled `DynamicLayer`, which it leaves untouched."""

    def __init__(self, prefilled: Any, share: bool, is_routed: bool, by_token: bool) -> None:
        vars(self).update(vars(prefilled), keys=None, values=None)
        self._keys = _Rows(prefilled.keys, share, is_routed, by_token)
        self._values = _Rows(prefilled.values, share, is_routed, by_token)

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._keys.read()

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._values.read()

    def get_seq_length(self) -> int:
        return self._keys.length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self._keys.append(key_states)
        self._values.append(value_states)
        return self.keys, self.values

    def reorder(self, reordering: Reordering) -> None:
        self._keys.reorder(reordering)
        self._values.reorder(reordering)


class SlidingRowLayer(RowLayer, DynamicSlidingWindowLayer):
    """The same for a layer that attends to its last `sliding_window` tokens."""

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.cumulative_length += key_states.shape[2]
        visible = super().update(key_states, value_states)
        self._keys.keep_last(self.sliding_window - 1)
        self._values.keep_last(self.sliding_window - 1)
        return visible


_ROW_LAYERS: dict[type, type] = {DynamicLayer: RowLayer, DynamicSlidingWindowLayer: SlidingRowLayer}


def row_cache(prefilled: Any, prefill: Prefill) -> Any:
    """A cache for one search that starts from `prefilled` and leaves it untouched."""
    if prefill.request.foreign_code or not (parts := cache_parts(prefilled)):
        return copy_of(prefilled)
    # A row laid out token by token is copied in one piece, but eager attention may need it head by head.
    by_token = compat.attention_implementation(prefill.model.config.get_text_config(decoder=True)) == "sdpa"
    routed = {id(read.layer) for read in prefill.reads.values()}

    def converted(layer: Any, min_shared: int) -> Any:
        if type(layer) not in _ROW_LAYERS or not layer.get_seq_length() or layer.keys.ndim != 4:
            return copy_of(layer)
        return _ROW_LAYERS[type(layer)](
            layer, layer.keys.shape[2] >= min_shared, id(layer) in routed, by_token
        )

    layers = [
        [converted(layer, least) for layer in part.layers]
        for part, least in zip(parts, (MIN_SHARED_PROMPT, 0), strict=False)
    ]
    return with_layers(prefilled, *layers)


def with_layers(prefilled: Any, layers: list[Any], cross_layers: list[Any] | None = None) -> Any:
    """A copy of a stock cache that holds other layers."""
    cache = copy.copy(prefilled)
    if cross_layers is None:
        cache.layers = layers
    else:
        cache.is_updated = dict(prefilled.is_updated)
        cache.self_attention_cache = with_layers(prefilled.self_attention_cache, layers)
        cache.cross_attention_cache = with_layers(prefilled.cross_attention_cache, cross_layers)
    return cache


def reorder(cache: Any, reordering: Reordering, model: Any) -> Any:
    """Bring the cache's rows into the order of the next step."""
    if own_way := compat.own_cache_reordering(model):
        return own_way(cache, reordering.beam_indices)
    if parts := cache_parts(cache):
        for layer in (layer for part in parts for layer in part.layers):
            if isinstance(layer, RowLayer):
                layer.reorder(reordering)
            else:
                layer.reorder_cache(reordering.beam_indices)
    elif special := quirks(model).reorder_cache:
        special(cache, reordering.beam_indices)
    elif hasattr(cache, "reorder_cache"):
        cache.reorder_cache(reordering.beam_indices)
    else:
        raise UnsupportedError(
            f"the {type(cache).__name__} cache of {type(model).__name__} cannot be reordered: "
            "pass `use_cache=False`"
        )
    return cache
