"""The tree of prefixes as a CPU keeps it: all inputs share one pool, and an entry never moves."""

import math
from typing import Any

import torch
from torch import Tensor

from sbs_decode.hf.engine.attention import (
    MIN_SHARED_PROMPT,
    KeysAndValues,
    additive,
    attend_own,
    attend_shared_and_own,
    by_key_head,
    widen,
)
from sbs_decode.hf.engine.gathering import Gathered, Pattern, Table
from sbs_decode.hf.engine.prefill import Prefill, Read
from sbs_decode.hf.engine.products import arithmetic
from sbs_decode.hf.engine.tree_cache import TreeCache
from sbs_decode.hf.engine.tree_layers import Queries, RoutedLayer, SourceLayer, TreeLayer, taken
from sbs_decode.hf.generate.groups import RowGroups
from sbs_decode.search.table import Array

# From this length on, dense products over an input's rows are faster than gathering for each.
_MIN_DENSE_SOURCE = 128
# The pool begins with room for this many steps, within a limit. It takes no memory until it is written.
_STEPS_AHEAD, _MOST_SPARE_ENTRIES = 64, 2**14
# oneDNN compiles and keeps kernels for each new number of rows, which would take hundreds of megabytes.
_ROW_MULTIPLE, _FEW_ROWS = 4, 16


class PoolCache(TreeCache):
    """Entry 0 and the entries of short prompts come first. A long prompt is kept apart, as one matrix."""

    def __init__(self, prefill: Prefill, rows_per_input: int) -> None:
        steps = min(_STEPS_AHEAD, prefill.request.max_new_tokens)
        self._spare = min(prefill.batch_size * rows_per_input * steps, _MOST_SPARE_ENTRIES)
        super().__init__(prefill)
        if self.layers[0].prompt is None:
            starts = torch.arange(self.batch_size, device=self.device)[:, None] * self.prompt_length
            self.prompt_paths += starts * (self.prompt_paths > 0)
        self._needs_groups = self.layers[0].prompt is not None or any(
            type(layer) is SourceLayer for layer in self.source_layers
        )

    def clear(self) -> None:
        self._used, self._free = self._first_entry, self.prompt_paths.new_empty(0)

    def padded_rows(self, count: int) -> int:
        return count if count <= _FEW_ROWS else count + -count % _ROW_MULTIPLE

    def needs_room(self, inputs: Array) -> bool:
        return len(inputs) > len(self._free)

    def make_room(self, inputs: Array, kept_inputs: Tensor, kept: Tensor) -> Tensor:
        """It takes new entries too, if freeing the others leaves little room."""
        used, first = self._used, self._first_entry
        is_free = torch.ones(used, dtype=torch.bool, device=self.device).index_fill_(0, kept, False)
        free = is_free[first:].nonzero()[:, 0] + first
        needed, capacity = used + len(inputs) - len(free), len(self.layers[0].table.keys)
        if needed > capacity:
            capacity = 2 * needed
            for layer in self.layers:
                layer.grow(capacity)
        self._used = min(max(used, needed + (used - first) // 16), capacity)
        self._free = torch.cat([free, torch.arange(used, self._used, device=self.device)])
        return kept

    def add(self, inputs: Tensor) -> Tensor:
        entries, self._free = self._free[: len(inputs)], self._free[len(inputs) :]
        self.queries.inputs = inputs
        if self._needs_groups:
            self.queries.groups = RowGroups(inputs, self.batch_size)
        return entries

    @property
    def _first_entry(self) -> int:
        return 1 + self.batch_size * self.prompt_length * (self.prompt_length < MIN_SHARED_PROMPT)

    def _tree_layer(self, read: Read) -> "PoolLayer":
        keys, values = taken(read.layer)
        values = values.to(arithmetic(values.dtype))
        is_long = self.prompt_length >= MIN_SHARED_PROMPT
        prompt = _Prompt(widen(keys), values) if is_long else None
        table = _table(keys[:, :, :0], values[:, :, :0]) if is_long else _table(keys, values)
        layer = PoolLayer(self.queries, read, table, prompt)
        layer.grow(self._first_entry + self._spare)
        return layer

    def _source_layer(self, read: Read) -> RoutedLayer:
        keys, values = taken(read.layer)
        if keys.shape[2] < _MIN_DENSE_SOURCE:
            return GatheredSourceLayer(self.queries, read, keys, values)
        masks = [] if read.visible is None else [additive(read.visible[:, None, None], keys.dtype)]
        return SourceLayer(self.queries, read, [keys, values, *masks])


class _Prompt(KeysAndValues):
    """Its values may have 16 bits, like those in the pool."""

    def weigh(self, weights: Tensor) -> Tensor:
        return (weights.to(self.values.dtype) @ self.values).to(weights.dtype)


class PoolLayer(TreeLayer):
    """One layer's entries, and any long `prompt`, which all rows of an input read in one product."""

    def __init__(self, queries: Queries, read: Read, table: Table, prompt: KeysAndValues | None) -> None:
        super().__init__(queries, read, table.values)
        self.table, self.prompt = table, prompt

    def grow(self, capacity: int) -> None:
        self.table = Table(_enlarged(self.table.keys, capacity), _enlarged(self.table.values, capacity))

    def store(self, keys: Tensor, values: Tensor) -> None:
        for entries, states in ((self.table.keys, keys), (self.table.values, values)):
            entries.index_copy_(0, self.queries.places, states.squeeze(2).to(entries.dtype))

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        pattern, mask = self.queries.shared(self, options.get("position_bias"))
        own = Gathered(self.table, pattern)
        if self.prompt is None:
            return attend_own(query, own, self.key_heads, mask, options)
        return attend_shared_and_own(query, self.prompt, own, mask, self.queries.groups, options)

    def prepare(self, bias: Tensor | None) -> tuple[Pattern, Tensor]:
        paths, keys = self.queries.visible_paths(self.window), self.table.keys
        offsets = keys.new_zeros(()) if bias is None else self.queries.bias_by_row(bias).to(keys.dtype)
        own = paths if self.prompt is None else paths[:, self.prompt.keys.shape[2] :]
        mask = offsets.where(paths[:, None] > 0, -math.inf)[:, :, None]
        return Pattern(own, keys, self.query_heads), by_key_head(mask, self.key_heads)


class GatheredSourceLayer(RoutedLayer):
    """One layer's keys and values of a short source."""

    def __init__(self, queries: Queries, read: Read, keys: Tensor, values: Tensor) -> None:
        super().__init__(queries, read, values)
        inputs, _, length, _ = keys.shape
        self.table = _table(keys, values.to(arithmetic(values.dtype)))
        self.entries = torch.arange(1, 1 + inputs * length, device=keys.device).view(inputs, length)
        self.mask = None if read.visible is None else additive(read.visible, self.table.keys.dtype)

    def attend(self, query: Tensor, options: dict[str, Any]) -> Tensor:
        # T5 passes a position bias here too, but one of zeros.
        pattern, mask = self.queries.shared(self, None)
        return attend_own(query, Gathered(self.table, pattern), self.key_heads, mask, options)

    def prepare(self, bias: Tensor | None) -> tuple[Pattern, Tensor | None]:
        inputs = self.queries.inputs
        mask = None if self.mask is None else self.mask.expand_as(self.entries)[inputs, None, None]
        return Pattern(self.entries[inputs], self.table.keys, self.query_heads), mask


def _enlarged(entries: Tensor, capacity: int) -> Tensor:
    larger = entries.new_empty(capacity, *entries.shape[1:])
    larger[: len(entries)] = entries
    return larger


def _table(keys: Tensor, values: Tensor) -> Table:
    """Entry 0, and then the tokens of `[inputs, heads, length, depth]`, input by input."""
    parts = (each.transpose(1, 2).flatten(0, 1) for each in (widen(keys), values))
    return Table(*(torch.cat([each.new_zeros(1, *each.shape[1:]), each]) for each in parts))
