"""A cache that holds the tree of each input's prefixes, with one entry per node. It is never reordered."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sbs_decode.hf.engine.attention import additive
from sbs_decode.hf.engine.buffers import Buffers
from sbs_decode.hf.engine.groups import RowGroups
from sbs_decode.hf.engine.prefill import Prefill, Read, cache_parts
from sbs_decode.hf.engine.row_cache import with_layers
from sbs_decode.hf.engine.tree_layers import Queries, SourceLayer, TreeLayer


class TreeCache:
    """Takes over the cache of a prefill. The prompt's entries come first, and `used` counts all so far."""

    def __init__(self, prefill: Prefill, buffers: Buffers, rows_per_input: int) -> None:
        self.buffers, self.queries = buffers, Queries()
        self.layers: list[TreeLayer] = []
        self.source_layers: list[SourceLayer] = []
        [(self.name, prefilled)] = prefill.caches.items()
        own, *sources = cache_parts(prefilled)
        self.batch_size, self.device = prefill.batch_size, prefill.logits.device
        self.prompt_length = own.get_seq_length()
        self.clear()

        reads = {id(read.layer): read for read in prefill.reads.values()}
        capacity = buffers.size(
            self.used + rows_per_input * min(buffers.steps_ahead, prefill.request.max_new_tokens)
        )
        for layer in own.layers:
            self.layers.append(self._tree_layer(reads[id(layer)], capacity))
        for layer in (layer for source in sources for layer in source.layers):
            self.source_layers.append(self._source_layer(reads[id(layer)]))
        self.cache = with_layers(prefilled, self.layers, self.source_layers if sources else None)

        self.prompt_paths = torch.arange(1, self.used, device=self.device).repeat(self.batch_size, 1)
        if (visible := reads[id(own.layers[0])].visible) is not None:
            self.prompt_paths *= visible.to(self.device)
        self._row_of_input = torch.arange(self.batch_size, device=self.device)

    def __del__(self) -> None:
        by_kind: dict[str, list[Any]] = {"tree": self.layers, "source": self.source_layers}
        for kind, layers in by_kind.items():
            for index, layer in enumerate(layers):
                for part, buffer in enumerate(layer.entries):
                    self.buffers.give_back((kind, index, part), buffer)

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
                entries[targets.to(entries.device)] = entries[sources.to(entries.device)]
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
        is_sparse = self.used > self.prompt_length + 2 * groups.width * depth + self.buffers.steps_ahead
        if not is_full and not is_sparse:
            return paths
        is_kept = torch.zeros(groups.batch_size, self.used, dtype=torch.bool, device=self.device)
        is_kept[:, : self.prompt_length + 1].fill_(True)
        is_kept[groups.inputs[:, None], paths] = is_kept.new_ones(())
        numbers = is_kept.cumsum(1) - 1
        self._move((~is_kept).int().argsort(stable=True)[:, : int(numbers.max()) + 1], groups)
        return numbers[groups.inputs[:, None], paths]

    def reserve(self, groups: RowGroups) -> int:
        """The first of the entries that the next pass fills. Each row takes that plus its column."""
        self.used += groups.width
        self.queries.groups = groups
        self.queries.width = self.capacity if self.buffers.is_static else self.used
        return self.used - groups.width

    def route(
        self, module: nn.Module, query: Tensor, key: Any, value: Any, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        layers: list[Any] = [*self.layers, *self.source_layers]
        return next(layer for layer in layers if layer.values is value).attend(query, options)

    def _tree_layer(self, read: Read, capacity: int) -> TreeLayer:
        entries = []
        for part, states in enumerate(_taken(read.layer)):
            inputs, heads, _, depth = states.shape
            entries.append(
                self.buffers.zeros(("tree", len(self.layers), part), states, inputs, capacity, heads, depth)
            )
            entries[-1][:, 1 : self.used] = states.transpose(1, 2)
        return TreeLayer(self.queries, entries, read.query_heads, getattr(read.layer, "sliding_window", None))

    def _source_layer(self, read: Read) -> SourceLayer:
        parts = _taken(read.layer)
        inputs, _, length, _ = parts[0].shape
        spare = self.buffers.size(length) - length
        parts = [F.pad(each, (0, 0, 0, spare)) for each in parts]
        if read.visible is not None or self.buffers.is_static:
            visible = parts[0].new_ones(length, dtype=torch.bool) if read.visible is None else read.visible
            parts.append(
                additive(F.pad(visible.expand(inputs, -1), (0, spare))[:, None, None], parts[0].dtype)
            )
        name = "source", len(self.source_layers)
        entries = [
            self.buffers.zeros((*name, part), each, *each.shape).copy_(each)
            for part, each in enumerate(parts)
        ]
        return SourceLayer(self.queries, entries)

    def _move(self, kept: Tensor, groups: RowGroups) -> None:
        """Move the entries `kept` `[b, n]` of the first b inputs to the front, or to larger buffers."""
        (count, self.used), prompt = kept.shape, slice(self.prompt_length + 1)
        room = max(self.used - self.prompt_length, self.buffers.steps_ahead // 2 * groups.width)
        capacity = self.buffers.size(self.used + room)
        places = (kept + torch.arange(count, device=self.device)[:, None] * self.capacity).flatten()
        for index, layer in enumerate(self.layers):
            for part, old in enumerate(layer.entries):
                moved = old.flatten(0, 1).index_select(0, places.to(old.device)).unflatten(0, kept.shape)
                if capacity > old.shape[1]:
                    name = "tree", index, part
                    layer.entries[part] = self.buffers.zeros(name, old, len(old), capacity, *old.shape[2:])
                    layer.entries[part][count:, prompt] = old[count:, prompt]
                    self.buffers.give_back(name, old)
                layer.entries[part][:count, : self.used] = moved


def _taken(layer: Any) -> list[Tensor]:
    """A prefilled layer's keys and values, which it gives up so that the prompt is not held twice."""
    taken, layer.keys, layer.values = [layer.keys, layer.values], None, None
    return taken
