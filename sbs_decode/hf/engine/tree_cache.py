"""A cache that holds the tree of each input's prefixes, with one entry per node. It is never reordered.

A prefix is a *path*: for each of its positions, the prompt's included, the entry that holds that token.
A step feeds new tokens as queries of their input, under a mask that shows each query its own path.
Entry 0 is never shown, and paths point to it at padding and past their end.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicLayer

from sbs_decode.hf.engine.attention import KeysAndValues, additive, attend_shared, placeholder, pool_mask
from sbs_decode.hf.engine.groups import RowGroups
from sbs_decode.hf.engine.prefill import Prefill, Read, cache_parts
from sbs_decode.hf.engine.row_cache import with_layers

# New buffers have room for at least this many steps.
_MIN_STEPS = 32


def bucket(size: int) -> int:
    """The next power of two. Accelerators plan or compile attention once for each shape."""
    return max(32, 1 << (size - 1).bit_length())


def _zeros(like: Tensor, capacity: int) -> Tensor:
    """Entries that a mask hides are still multiplied, so they must be finite."""
    shape = (len(like), capacity, *like.shape[2:])
    if not like.is_cpu:
        return like.new_zeros(shape)
    # Unlike torch's, numpy's zeros cost nothing until they are written.
    return torch.from_numpy(np.zeros(math.prod(shape) * like.itemsize, np.uint8)).view(like.dtype).view(shape)


class TreeLayer(DynamicLayer):
    """One layer's entries, as `[inputs, capacity, heads, depth]`. The model sees only placeholders."""

    def __init__(self, tree: TreeCache, read: Read, entries: list[Tensor]) -> None:
        super().__init__()
        self.tree, self.entries, self.is_initialized = tree, entries, True
        self.window: int | None = getattr(read.layer, "sliding_window", None)
        self.is_sliding = self.window is not None
        self.query_heads = read.query_heads

    def get_seq_length(self) -> Any:
        self.tree.was_asked_for_length = True
        return self.tree.length

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return 1, 0  # the model builds no mask

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        for entries, states in zip(self.entries, (key_states, value_states), strict=True):
            entries.flatten(0, 1).index_copy_(
                0, self.tree.places.to(entries.device), states[:, :, 0].to(entries.dtype)
            )
        return self.tree.placeholder, self.tree.placeholder

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        tree = self.tree
        shared = KeysAndValues(
            *(each[: tree.groups.batch_size, : tree.width].transpose(1, 2) for each in self.entries)
        )
        return attend_shared(
            query, shared, tree.mask(self, options.get("position_bias")), tree.groups, options
        )


class SourceLayer(DynamicLayer):
    """One layer's keys and values of the source, stored once per input."""

    def __init__(self, tree: TreeCache, read: Read, length: int) -> None:
        super().__init__()
        self.tree, self.is_initialized = tree, True
        keys, values = read.layer.keys, read.layer.values
        spare = length - keys.shape[2]
        self.entries = [F.pad(each, (0, 0, 0, spare)).contiguous() for each in (keys, values)]
        self.keys = self.values = placeholder(keys, 1, 1, length, 1)
        if read.visible is not None or tree.is_static:
            visible = keys.new_ones(keys.shape[2], dtype=torch.bool) if read.visible is None else read.visible
            visible = F.pad(visible.expand(len(keys), -1), (0, spare))[:, None, None]
            self.entries.append(additive(visible, None, keys.dtype))  # type: ignore[arg-type]

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        # T5 passes a position bias here too, but one of zeros.
        keys, values, *mask = (each[: self.tree.groups.batch_size] for each in self.entries)
        return attend_shared(
            query, KeysAndValues(keys, values), mask[0] if mask else None, self.tree.groups, options
        )


class TreeCache:
    """The layers of a prefilled model. With `is_static`, attention takes bucketed shapes and all inputs."""

    # Set by `add`, for the pass that follows.
    groups: RowGroups
    places: Tensor
    width: int
    length: int | Tensor
    placeholder: Tensor

    def __init__(self, prefill: Prefill, is_static: bool) -> None:
        [(self.name, prefilled)] = prefill.caches.items()
        own_part, *source_part = cache_parts(prefilled)
        reads = {id(read.layer): read for read in prefill.reads.values()}
        self.is_static, self.batch_size, self.device = is_static, prefill.batch_size, prefill.logits.device
        self.prompt_length = own_part.get_seq_length()
        self.was_asked_for_length = False

        layers: dict[int, Any] = {}
        for layer in own_part.layers:
            entries = [
                F.pad(each.transpose(1, 2), (0, 0, 0, 0, 1, 0)).contiguous()
                for each in (layer.keys, layer.values)
            ]
            layers[id(layer)] = TreeLayer(self, reads[id(layer)], entries)
            layer.keys = layer.values = None  # frees the prompt's second copy
        self.layers: list[TreeLayer] = [*layers.values()]
        for layer in (layer for part in source_part for layer in part.layers):
            length = layer.keys.shape[2]
            layers[id(layer)] = SourceLayer(self, reads[id(layer)], bucket(length) if is_static else length)
            layer.keys = layer.values = None
        parts = ([layers[id(layer)] for layer in part.layers] for part in (own_part, *source_part))
        self.cache = with_layers(prefilled, *parts)
        self.source_layers: list[SourceLayer] = [*layers.values()][len(self.layers) :]
        self._layer_of = {module: layers[id(read.layer)] for module, read in prefill.reads.items()}

        self.prompt_paths = torch.arange(1, self.prompt_length + 1, device=self.device).repeat(
            self.batch_size, 1
        )
        if (visible := reads[id(own_part.layers[0])].visible) is not None:
            self.prompt_paths *= visible.to(self.device)
        self._row_of_input = torch.arange(self.batch_size, device=self.device)
        self._nan = placeholder(self.layers[0].entries[0], 1, 1, 1, 1)
        self.clear()

    @property
    def capacity(self) -> int:
        return self.layers[0].entries[0].shape[1]

    def clear(self) -> None:
        """Forget all but the prompts."""
        self.used = self.prompt_length + 1

    def group(self, inputs: Tensor) -> RowGroups:
        """Group rows by input, after moving those inputs to the front, so that the others cost nothing."""
        rows = self._row_of_input[inputs]
        is_present = rows.bincount(minlength=self.batch_size) > 0
        count = int(is_present.sum())
        if not is_present[:count].all():
            gaps, movers = (~is_present[:count]).nonzero()[:, 0], is_present[count:].nonzero()[:, 0] + count
            targets, sources = torch.cat([gaps, movers]), torch.cat([movers, gaps])
            stored = [each[:, : self.used] for layer in self.layers for each in layer.entries]
            for entries in (*stored, *(each for layer in self.source_layers for each in layer.entries)):
                entries.index_copy_(
                    0, targets.to(entries.device), entries.index_select(0, sources.to(entries.device))
                )
            moved = torch.arange(self.batch_size, device=self.device).index_copy_(0, sources, targets)
            self._row_of_input, rows = moved[self._row_of_input], moved[rows]
        return RowGroups(rows, count)

    def make_room(self, groups: RowGroups) -> None:
        """Make room for one more entry per row, and keep all that are there."""
        if self.used + groups.width > self.capacity:
            self._move(torch.arange(self.used, device=self.device).expand(self.batch_size, -1), groups)

    def compact(self, groups: RowGroups, paths: Tensor, depth: int) -> Tensor:
        """Make room likewise, by dropping the entries that are on none of `paths`, and renumber those."""
        is_full = self.used + groups.width > self.capacity
        is_sparse = self.used > self.prompt_length + 2 * groups.width * depth + _MIN_STEPS
        if not is_full and not is_sparse:
            return paths
        is_kept = torch.zeros(groups.batch_size, self.used, dtype=torch.bool, device=self.device)
        is_kept[:, : self.prompt_length + 1] = True
        is_kept[groups.inputs[:, None], paths] = is_kept.new_ones(())
        numbers = is_kept.cumsum(1) - 1
        self._move((~is_kept).int().argsort(stable=True)[:, : int(numbers.max()) + 1], groups)
        return numbers[groups.inputs[:, None], paths]

    def _move(self, kept: Tensor, groups: RowGroups) -> None:
        """Copy the entries `kept` `[b, n]` of the first b inputs, and the prompts of all, to new buffers."""
        count, self.used = kept.shape
        capacity = self.used + max(self.used - self.prompt_length, _MIN_STEPS * groups.width)
        capacity = max(bucket(capacity), self.capacity) if self.is_static else capacity
        places = (kept + torch.arange(count, device=self.device)[:, None] * self.capacity).flatten()
        for layer in self.layers:
            for part, old in enumerate(layer.entries):
                new = layer.entries[part] = _zeros(old, capacity)
                new[:count, : self.used] = (
                    old.flatten(0, 1).index_select(0, places.to(old.device)).unflatten(0, kept.shape)
                )
                new[count:, : self.prompt_length + 1] = old[count:, : self.prompt_length + 1]

    def allocate(self, groups: RowGroups) -> Tensor:
        """`[N]`: an entry for each row of the next pass."""
        entries = groups.columns + self.used
        self.groups, self.places = groups, entries.add(groups.inputs, alpha=self.capacity)
        self.used = self.used + groups.width
        self.width = self.capacity if self.is_static else self.used
        return entries

    def aim(self, paths: Tensor, length: int | Tensor, shortfalls: Tensor | None = None) -> None:
        """Set the next pass's paths `[N, L]`, whose new tokens stand at `length` less `shortfalls`."""
        self._paths, self.length, self._shortfalls = paths, length, shortfalls
        self.placeholder = self._nan.expand(-1, -1, paths.shape[1], -1)
        self._masks: dict[Any, tuple[Tensor | None, Tensor]] = {}

    def route(
        self, module: nn.Module, query: Tensor, key: Any, value: Any, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        return self._layer_of[module].attend(query, options)

    def mask(self, layer: TreeLayer, bias: Tensor | None) -> Tensor:
        """Layers of one kind share it, unless each has its own position bias `[1, heads, 1, L]`."""
        kind = layer.window, layer.query_heads, layer.entries[0].shape[2]
        if kind not in self._masks or self._masks[kind][0] is not bias:
            self._masks[kind] = bias, pool_mask(self._row_masks(layer, bias), *kind[1:], self.groups)
        return self._masks[kind][1]

    def _row_masks(self, layer: TreeLayer, bias: Tensor | None) -> Tensor:
        """`[N, 1 or heads, 1, entries]`"""
        paths, positions = self._paths, None
        if layer.window is not None or self._shortfalls is not None:
            # Where each token would stand if all paths were aligned at their ends.
            positions = torch.arange(paths.shape[1], device=paths.device)
            positions = positions if self._shortfalls is None else positions + self._shortfalls[:, None]
        if positions is not None and layer.window is not None:
            paths = paths * (positions > self.length - layer.window)
        heads = 1 if bias is None else bias.shape[1]
        mask = paths.new_full((len(paths), heads, self.width), -math.inf, dtype=layer.entries[0].dtype)
        index = paths[:, None].expand(-1, heads, -1)
        if bias is None:
            mask.scatter_(2, index, 0.0)
        else:
            bias = bias[0, :, 0].to(mask.device, mask.dtype)
            if positions is not None and self._shortfalls is not None:
                bias = bias[:, positions.clamp(max=paths.shape[1] - 1)].transpose(0, 1)
            mask.scatter_(2, index, bias.expand_as(index))
        mask[..., 0].fill_(-math.inf)
        return mask[:, :, None]
