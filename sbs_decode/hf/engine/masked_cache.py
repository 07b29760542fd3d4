"""The tree of prefixes as an accelerator keeps it: a row of entries per input, read whole under a mask."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import KeysAndValues, additive, attend_shared, pool_mask
from sbs_decode.hf.engine.buffers import Buffers
from sbs_decode.hf.engine.prefill import Prefill, Read
from sbs_decode.hf.engine.tree_cache import TreeCache
from sbs_decode.hf.engine.tree_layers import Queries, SourceLayer, TreeLayer, taken
from sbs_decode.hf.generate.groups import RowGroups
from sbs_decode.search.table import Array

# Each query meets the entries of all its input's rows, so the work is quadratic in them.
MAX_MASKED_ROWS = 256


class MaskedCache(TreeCache):
    """The prompt's entries come first, and `used` counts all so far."""

    def __init__(self, prefill: Prefill, rows_per_input: int, buffers: Buffers) -> None:
        self.buffers, self._grid_width = buffers, min(rows_per_input, MAX_MASKED_ROWS)
        self._spare = rows_per_input * min(buffers.steps_ahead, prefill.request.max_new_tokens)
        super().__init__(prefill)

    @property
    def capacity(self) -> int:
        return self.layers[0].entries[0].shape[1]

    def clear(self) -> None:
        self.used = self.prompt_length + 1

    def needs_room(self, inputs: Array) -> bool:
        return bool(self.used + np.bincount(inputs).max() > self.capacity)

    def make_room(self, inputs: Array, kept_inputs: Tensor, kept: Tensor) -> Tensor:
        return self.compact(kept_inputs, kept, int(np.bincount(inputs).max()))

    def add(self, inputs: Tensor) -> Tensor:
        """The queries are padded to those of a full beam, or if they are more, to a power of two."""
        width = int(inputs.bincount().max())
        padded = self._grid_width if width <= self._grid_width else self.buffers.size(width)
        groups = RowGroups(inputs, self.batch_size, padded)
        return groups.columns + self.reserve(groups, width)

    def compact(self, rows: Tensor, kept: Tensor, width: int) -> Tensor:
        """Make room for `width` entries in each row by dropping all but those `kept`, and renumber those."""
        is_kept = torch.zeros(self.batch_size, self.used, dtype=torch.bool, device=self.device)
        is_kept[:, : self.prompt_length + 1].fill_(True)
        is_kept[rows, kept] = is_kept.new_ones(())
        numbers = is_kept.cumsum(1) - 1
        self._move((~is_kept).int().argsort(stable=True)[:, : int(numbers.max()) + 1], width)
        return numbers[rows, kept]

    def reserve(self, groups: RowGroups, width: int) -> int:
        """The first of the entries that the next pass fills. Each row takes that plus its column."""
        self.used += width
        self.queries.groups = groups
        return self.used - width

    def _tree_layer(self, read: Read) -> "MaskedLayer":
        entries, used = [], self.prompt_length + 1
        for part, states in enumerate(taken(read.layer)):
            inputs, heads, _, depth = states.shape
            shape = inputs, self.buffers.size(used + self._spare), heads, depth
            entries.append(self.buffers.zeros(("tree", len(self.layers), part), states, *shape))
            entries[-1][:, 1:used] = states.transpose(1, 2)
        return MaskedLayer(self.queries, read, entries)

    def _source_layer(self, read: Read) -> SourceLayer:
        parts = taken(read.layer)
        inputs, _, length, _ = parts[0].shape
        spare = self.buffers.size(length) - length
        parts = [F.pad(each, (0, 0, 0, spare)) for each in parts]
        visible = parts[0].new_ones(length, dtype=torch.bool) if read.visible is None else read.visible
        parts.append(additive(F.pad(visible.expand(inputs, -1), (0, spare))[:, None, None], parts[0].dtype))
        name = "source", len(self.source_layers)
        entries = [
            self.buffers.zeros((*name, part), each, *each.shape).copy_(each)
            for part, each in enumerate(parts)
        ]
        layer = SourceLayer(self.queries, read, entries)
        layer.multiprocessors = min(
            1, compat.efficient_multiprocessors(*entries[:2])
        )  # parts would be copies
        return layer

    def _move(self, kept: Tensor, width: int) -> None:
        """Move the entries `kept` `[inputs, n]` to the front, or to larger buffers."""
        self.used = kept.shape[1]
        room = max(self.used - self.prompt_length, self.buffers.steps_ahead // 2 * width)
        capacity = self.buffers.size(self.used + room)
        places = (kept + torch.arange(len(kept), device=self.device)[:, None] * self.capacity).flatten()
        for index, layer in enumerate(self.layers):
            for part, old in enumerate(layer.entries):
                moved = old.flatten(0, 1).index_select(0, places.to(old.device)).unflatten(0, kept.shape)
                if capacity > old.shape[1]:
                    name = "tree", index, part
                    layer.entries[part] = self.buffers.zeros(name, old, len(old), capacity, *old.shape[2:])
                layer.entries[part][:, : self.used] = moved


class MaskedLayer(TreeLayer):
    """One layer's keys and values, each `[inputs, capacity, heads, depth]`."""

    def __init__(self, queries: Queries, read: Read, entries: list[Tensor]) -> None:
        super().__init__(queries, read, entries[1])
        self.entries = entries
        self.multiprocessors = compat.efficient_multiprocessors(*(each.transpose(1, 2) for each in entries))

    def store(self, keys: Tensor, values: Tensor) -> None:
        for entries, states in zip(self.entries, (keys, values), strict=True):
            # Inductor would copy the whole buffer for a write through a view.
            index = self.queries.groups.inputs.to(entries.device), self.queries.places.to(entries.device)
            entries.index_put_(index, states[:, :, 0].to(entries.dtype))

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        shared = KeysAndValues(*(each.transpose(1, 2) for each in self.entries))
        mask = self.queries.shared(self, options.get("position_bias"))
        return attend_shared(query, shared, mask, self.queries.groups, options, self.multiprocessors)

    def prepare(self, bias: Tensor | None) -> Tensor:
        """The mask that shows each query its path, with any position bias added."""
        queries, dtype, group = self.queries, self.entries[0].dtype, self.query_heads // self.key_heads
        paths, heads = queries.visible_paths(self.window), group if bias is None else self.query_heads
        mask = paths.new_full((len(paths), heads, self.entries[0].shape[1]), -math.inf, dtype=dtype)
        index = paths[:, None].expand(-1, heads, -1)
        if bias is None:
            mask.scatter_(2, index, 0.0)
        else:
            mask.scatter_(2, index, queries.bias_by_row(bias).to(dtype).expand_as(index))
        mask[..., 0].fill_(-math.inf)
        return pool_mask(mask.unflatten(1, (-1, group)), self.query_heads, self.key_heads, queries.groups)
