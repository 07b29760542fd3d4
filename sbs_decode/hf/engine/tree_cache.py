"""A cache that holds the tree of each input's prefixes, with one entry per node. It is never reordered."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from sbs_decode.hf.engine.prefill import Prefill, Read, cache_parts
from sbs_decode.hf.engine.row_cache import with_layers
from sbs_decode.hf.engine.tree_layers import Queries, RoutedLayer, TreeLayer
from sbs_decode.search.table import Array


class TreeCache(ABC):
    """Takes over the cache of a prefill."""

    def __init__(self, prefill: Prefill) -> None:
        self.queries = Queries()
        self.layers: list[Any] = []
        self.source_layers: list[Any] = []
        [(self.name, prefilled)] = prefill.caches.items()
        own, *sources = cache_parts(prefilled)
        self.batch_size, self.device = prefill.batch_size, prefill.logits.device
        self.prompt_length = own.get_seq_length()

        reads = {id(read.layer): read for read in prefill.reads.values()}
        for layer in own.layers:
            self.layers.append(self._tree_layer(reads[id(layer)]))
        for layer in (layer for source in sources for layer in source.layers):
            self.source_layers.append(self._source_layer(reads[id(layer)]))
        self.for_model = with_layers(prefilled, self.layers, self.source_layers if sources else None)
        self._routed = [*self.layers, *self.source_layers]

        self.prompt_paths = torch.arange(1, self.prompt_length + 1, device=self.device).repeat(
            self.batch_size, 1
        )
        if (visible := reads[id(own.layers[0])].visible) is not None:
            self.prompt_paths *= visible.to(self.device)
        self.clear()

    def route(
        self, module: nn.Module, query: Tensor, key: Any, value: Any, mask: Any, options: dict[str, Any]
    ) -> Tensor:
        return next(layer for layer in self._routed if layer.values is value).attend(query, options)

    @abstractmethod
    def clear(self) -> None:
        """Forget all but the prompts."""

    def padded_rows(self, count: int) -> int:
        """The rows to run in place of so many."""
        return count

    @abstractmethod
    def needs_room(self, inputs: Array) -> bool:
        """Whether to call `make_room` before a pass over rows of these inputs."""

    @abstractmethod
    def make_room(self, inputs: Array, kept_inputs: Tensor, kept: Tensor) -> Tensor:
        """Drop all entries but the prompts' and those `kept`, which come back renumbered."""

    @abstractmethod
    def add(self, inputs: Tensor) -> Tensor:
        """The entries that the next pass fills, one for each row, given its input."""

    @abstractmethod
    def _tree_layer(self, read: Read) -> TreeLayer: ...

    @abstractmethod
    def _source_layer(self, read: Read) -> RoutedLayer: ...
