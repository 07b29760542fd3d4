"""The cache layers of tree attention. The model sees placeholders in place of their entries.

A prefix is a *path*: for each of its positions, the prompt's included, the entry that holds that token.
A pass feeds new tokens as queries of their input, under a mask that shows each query its own path.
Entry 0 is never shown, and paths point to it at padding and past their end.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from sbs_decode.hf.engine.attention import KeysAndValues, attend_shared, placeholder, pool_mask
from sbs_decode.hf.engine.groups import RowGroups


class Queries:
    """The N rows of the running pass, as all layers see them."""

    groups: RowGroups
    places: Tensor
    """`[N]`: where each row's new entry goes, counted through all inputs."""
    width: int
    """How many entries of each input attention reads."""
    paths: Tensor
    """`[N, L]`"""
    length: int | Tensor
    """The position of the new token in the longest path."""
    shortfalls: Tensor | None
    """`[N]`: by how much each path is shorter than that, if any is."""
    masks: dict[Any, tuple[Tensor | None, Tensor]]
    was_asked_for_length = False

    def mask(self, layer: "TreeLayer", bias: Tensor | None) -> Tensor:
        """Layers of one kind share it, unless each has its own position bias `[1, heads, 1, L]`."""
        kind = layer.window, layer.query_heads, layer.entries[0].shape[2]
        if kind not in self.masks or self.masks[kind][0] is not bias:
            self.masks[kind] = bias, pool_mask(self._row_masks(layer, bias), *kind[1:], self.groups)
        return self.masks[kind][1]

    def _row_masks(self, layer: "TreeLayer", bias: Tensor | None) -> Tensor:
        """`[N, 1 or key heads, query heads per key head, entries]`"""
        paths, (_, _, key_heads, _), dtype = self.paths, layer.entries[0].shape, layer.entries[0].dtype
        if layer.window is not None and layer.window < paths.shape[1]:
            paths = paths * (self._positions() > self.length - layer.window)
        group = layer.query_heads // key_heads
        heads = group if bias is None else layer.query_heads
        mask = paths.new_full((len(paths), heads, self.width), -math.inf, dtype=dtype)
        index = paths[:, None].expand(-1, heads, -1)
        if bias is None:
            mask.scatter_(2, index, 0.0)
        else:
            bias = bias[0, :, 0].to(mask.device, dtype)
            if self.shortfalls is not None:
                bias = bias[:, self._positions().clamp(max=paths.shape[1] - 1)].transpose(0, 1)
            mask.scatter_(2, index, bias.expand_as(index))
        mask[..., 0].fill_(-math.inf)
        return mask.unflatten(1, (-1, group))

    def _positions(self) -> Tensor:
        """Where each token would stand if all paths ended together."""
        positions = torch.arange(self.paths.shape[1], device=self.paths.device)
        return positions if self.shortfalls is None else positions + self.shortfalls[:, None]


class TreeLayer(DynamicLayer):
    """One layer's keys and values, each `[inputs, capacity, heads, depth]`."""

    keys: Tensor
    values: Tensor

    def __init__(self, queries: Queries, entries: list[Tensor], query_heads: int, window: int | None) -> None:
        super().__init__()
        self.queries, self.entries, self.query_heads, self.window = queries, entries, query_heads, window
        self.is_initialized, self.is_sliding = True, window is not None
        self.keys, self.values = (placeholder(each, 1, 1, 1, 1) for each in entries)

    def get_seq_length(self) -> Any:
        self.queries.was_asked_for_length = True
        return self.queries.length

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0  # the model builds no mask

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for entries, states in zip(self.entries, (key_states, value_states), strict=True):
            places = self.queries.places.to(entries.device)
            entries.flatten(0, 1).index_copy_(0, places, states[:, :, 0].to(entries.dtype))
        # T5 computes its position bias for as many positions as it finds keys.
        return self.keys.expand(-1, -1, self.queries.paths.shape[1], -1), self.values

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        groups, width = self.queries.groups, self.queries.width
        shared = KeysAndValues(*(each[: groups.batch_size, :width].transpose(1, 2) for each in self.entries))
        return attend_shared(
            query, shared, self.queries.mask(self, options.get("position_bias")), groups, options
        )


class SourceLayer(DynamicLayer):
    """One layer's keys and values of the source, `[inputs, heads, length, depth]`, and any mask on them."""

    def __init__(self, queries: Queries, entries: list[Tensor]) -> None:
        super().__init__()
        self.queries, self.entries, self.is_initialized = queries, entries, True
        self.keys, self.values = (placeholder(each, 1, 1, 1, 1) for each in entries[:2])

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        # T5 passes a position bias here too, but one of zeros.
        groups = self.queries.groups
        keys, values, *mask = (each[: groups.batch_size] for each in self.entries)
        return attend_shared(query, KeysAndValues(keys, values), mask[0] if mask else None, groups, options)
