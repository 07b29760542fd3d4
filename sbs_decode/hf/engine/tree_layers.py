"""The cache layers of tree attention. The model sees placeholders in place of their entries.

A prefix is a *path*: for each of its positions, the prompt's included, the entry that holds that token.
A pass feeds each prefix's new token as a query that sees its own path.
Entry 0 is never shown, and paths point to it at padding and past their end.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from sbs_decode.hf.engine.attention import KeysAndValues, attend_shared, placeholder
from sbs_decode.hf.engine.prefill import Read
from sbs_decode.hf.generate.groups import RowGroups


class Queries:
    """The N rows of the running pass, as all layers see them."""

    inputs: Tensor
    groups: RowGroups
    places: Tensor
    """`[N]`: the entry that each row fills."""
    paths: Tensor
    """`[N, L]`"""
    length: int | Tensor
    """The position of the new token in the longest path."""
    depth_offsets: Tensor | None
    """`[N]`: by how much each path is shorter than that, if any is."""
    prepared: dict[Any, tuple[Tensor | None, Any]]
    was_asked_for_length = False

    def shared(self, layer: Any, bias: Tensor | None) -> Any:
        """What a layer prepares for this pass. Those of one kind share it, unless each has its own bias."""
        if layer.kind not in self.prepared or self.prepared[layer.kind][0] is not bias:
            self.prepared[layer.kind] = bias, layer.prepare(bias)
        return self.prepared[layer.kind][1]

    def visible_paths(self, window: int | None) -> Tensor:
        if window is None or window >= self.paths.shape[1]:
            return self.paths
        return self.paths * (self._positions() > self.length - window)

    def bias_by_row(self, bias: Tensor) -> Tensor:
        """`[N or 1, heads, L]`, given the position bias `[1, heads, 1, L]` of the longest path."""
        bias = bias[0, :, 0].to(self.paths.device)
        if self.depth_offsets is None:
            return bias[None]
        return bias[:, self._positions().clamp(max=self.paths.shape[1] - 1)].transpose(0, 1)

    def _positions(self) -> Tensor:
        """Where each token would stand if all paths ended together."""
        positions = torch.arange(self.paths.shape[1], device=self.paths.device)
        return positions if self.depth_offsets is None else positions + self.depth_offsets[:, None]


class RoutedLayer(DynamicLayer):
    """A layer that computes its attention itself. The route knows it by the identity of its `values`."""

    keys: Tensor
    values: Tensor

    def __init__(self, queries: Queries, read: Read, like: Tensor) -> None:
        super().__init__()
        self.queries, self.query_heads, self.key_heads = queries, read.query_heads, read.key_heads
        self.window = getattr(read.layer, "sliding_window", None)
        self.kind = isinstance(self, TreeLayer), self.window, self.query_heads, self.key_heads
        self.is_initialized, self.is_sliding = True, self.window is not None
        self.keys, self.values = placeholder(like, 1, 1, 1, 1), placeholder(like, 1, 1, 1, 1)

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        raise NotImplementedError


class TreeLayer(RoutedLayer):
    """One layer of self-attention."""

    def get_seq_length(self) -> Any:
        self.queries.was_asked_for_length = True
        return self.queries.length

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0  # the model builds no mask

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.store(key_states, value_states)
        # T5 computes its position bias for as many positions as it finds keys.
        return self.keys.expand(-1, -1, self.queries.paths.shape[1], -1), self.values

    def store(self, keys: Tensor, values: Tensor) -> None:
        raise NotImplementedError


class SourceLayer(RoutedLayer):
    """One layer's keys and values of the source, `[inputs, heads, length, depth]`, and any mask on them."""

    multiprocessors = 0

    def __init__(self, queries: Queries, read: Read, entries: list[Tensor]) -> None:
        super().__init__(queries, read, entries[1])
        self.entries = entries

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        # T5 passes a position bias here too, but one of zeros.
        keys, values, *masks = self.entries
        shared, mask = KeysAndValues(keys, values), masks[0] if masks else None
        return attend_shared(query, shared, mask, self.queries.groups, options, self.multiprocessors)


def taken(layer: Any) -> list[Tensor]:
    """A prefilled layer's keys and values, which it gives up so that the prompt is not held twice."""
    states, layer.keys, layer.values = [layer.keys, layer.values], None, None
    return states
