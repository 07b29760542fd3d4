"""Caches that follow a beam: prompts stored once per input, and rows copied only where a prefix forks."""

from __future__ import annotations

import copy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.generation.utils import ALL_CACHE_NAMES

from sbs_decode.errors import UnsupportedError
from sbs_decode.hf.engine.rows import RowGroups, SharedRows

# A shorter prompt costs less to copy into each row than to attend to in a second product.
_MIN_SHARED_PROMPT = 64


class Move:
    """How the rows of one step derive from those of the step before."""

    def __init__(self, parents: Tensor, groups: RowGroups) -> None:
        self.parents = parents
        self.groups = groups

    @cached_property
    def forks(self) -> tuple[Tensor, Tensor]:
        """The sources and targets of the rows that do not stay where they are."""
        rows = torch.arange(len(self.parents), device=self.parents.device)
        targets = rows[self.parents != rows]
        return self.parents[targets], targets

    def apply(self, state: Any) -> Any:
        """Reorder a tensor whose first dimension is the row, or each one in nested lists and dicts."""
        if isinstance(state, dict):
            return {key: self.apply(value) for key, value in state.items()}
        if isinstance(state, list | tuple):
            return type(state)(map(self.apply, state))
        return state.index_select(0, self.parents.to(state.device)) if isinstance(state, Tensor) else state


class _Rows:
    """One layer's keys or values: an optional shared part, then each row's own in a buffer with room."""

    def __init__(self, prefilled: Tensor, share: bool, by_token: bool) -> None:
        self.by_token = by_token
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
            self._move_to_larger_buffer(move.apply(self.buffer[:, :, : self.own_length]), 1)
        elif len(move.forks[0]):
            sources, targets = (index.to(self.buffer.device) for index in move.forks)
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
        own = self.buffer[: self.rows, :, : self.own_length] if self.own_length else None
        return own if self.shared is None else SharedRows(self.shared, self.groups, own)  # type: ignore[return-value]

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


class BeamLayer(DynamicLayer):
    """Takes the place of a prefilled `DynamicLayer`, which it leaves untouched."""

    def __init__(self, prefilled: Any, share: bool, by_token: bool) -> None:
        vars(self).update(vars(prefilled), keys=None, values=None)
        self._keys = _Rows(prefilled.keys, share, by_token)
        self._values = _Rows(prefilled.values, share, by_token)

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

    def follow(self, move: Move) -> None:
        self._keys.follow(move)
        self._values.follow(move)


class SlidingBeamLayer(BeamLayer, DynamicSlidingWindowLayer):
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


_BEAM_LAYERS: dict[type, type] = {DynamicLayer: BeamLayer, DynamicSlidingWindowLayer: SlidingBeamLayer}


def is_cache(name: str, value: Any) -> bool:
    return value is not None and (name in ALL_CACHE_NAMES or isinstance(value, Cache))


def beam_cache(prefilled: Any, model: Any, min_shared: int = _MIN_SHARED_PROMPT) -> Any:
    """A cache for one search that starts from `prefilled` and leaves it untouched."""
    cache: Any
    if type(prefilled) is EncoderDecoderCache:
        cache = copy.copy(prefilled)
        cache.is_updated = dict(prefilled.is_updated)
        cache.self_attention_cache = beam_cache(prefilled.self_attention_cache, model)
        cache.cross_attention_cache = beam_cache(prefilled.cross_attention_cache, model, min_shared=0)
        return cache
    if type(prefilled) is not DynamicCache or prefilled.offloading:
        return copy_of(prefilled)
    cache = copy.copy(prefilled)
    # A row laid out token by token is copied in one piece, but eager attention may need it head by head.
    by_token = model.config.get_text_config(decoder=True)._attn_implementation == "sdpa"
    cache.layers = [_beam_layer(layer, min_shared, by_token) for layer in prefilled.layers]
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
                layer.reorder_cache(move.parents)  # type: ignore[arg-type]
    elif hasattr(cache, "rnn_state"):  # xLSTM
        cache.rnn_state = move.apply(cache.rnn_state)
    elif hasattr(cache, "linear_cache"):  # MiniMax, whose `reorder_cache` misses this part
        cache.batch_select_indices(move.parents)
    elif hasattr(cache, "reorder_cache"):
        cache.reorder_cache(move.parents)
    else:
        raise UnsupportedError(
            f"the {type(cache).__name__} cache of {type(model).__name__} cannot be reordered: "
            "pass `use_cache=False`"
        )
    return cache


def copy_of(cache: Any) -> Any:
    """A deep copy, also of a cache that was filled with gradients on, which `deepcopy` alone refuses."""
    with _DetachedCopies():
        return copy.deepcopy(cache)


class _DetachedCopies(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def _beam_layer(layer: Any, min_shared: int, by_token: bool) -> Any:
    if type(layer) not in _BEAM_LAYERS or not layer.get_seq_length() or layer.keys.ndim != 4:
        return copy_of(layer)
    return _BEAM_LAYERS[type(layer)](layer, share=layer.keys.shape[2] >= min_shared, by_token=by_token)
