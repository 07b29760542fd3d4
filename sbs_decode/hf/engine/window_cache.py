"""A cache that gradients pass through, and that holds each prompt or source once."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from sbs_decode.hf.engine.prefill import cache_parts
from sbs_decode.hf.engine.row_cache import with_layers


class WindowCache:
    """Starts from a prefilled cache, with one row per input, whose layers hold the whole prompt."""

    def __init__(self, prefilled: Any) -> None:
        self._parts = [[*map(_Layer, part.layers)] for part in cache_parts(prefilled)]
        self.cache = with_layers(prefilled, *self._parts)

    def follow(self, inputs: Tensor, parents: Tensor) -> None:
        """Give each row of the next pass its input, and the row of the last pass that it continues."""
        for layer in (layer for part in self._parts for layer in part):
            layer.inputs = inputs.to(layer.shared[0].device)
            layer.own = [each.index_select(0, parents.to(each.device)) for each in layer.own]


class _Layer(DynamicLayer):
    """It never drops a position, which leaves any sliding window to the mask."""

    inputs: Tensor

    def __init__(self, prefilled: Any) -> None:
        vars(self).update(vars(prefilled), is_sliding=prefilled.is_sliding)
        self.shared = [prefilled.keys, prefilled.values]
        self.own = [each[:, :, :0] for each in self.shared]

    @property
    def keys(self) -> Tensor:  # type: ignore[override]
        return self._whole(0)

    @property
    def values(self) -> Tensor:  # type: ignore[override]
        return self._whole(1)

    def get_seq_length(self) -> int:
        return self.shared[0].shape[2] + self.own[0].shape[2]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.own = [torch.cat(pair, 2) for pair in zip(self.own, (key_states, value_states), strict=True)]
        return self.keys, self.values

    def _whole(self, part: int) -> Tensor:
        """Without a gradient, the rows' copies last for one layer's attention."""
        copies, own = self.shared[part].index_select(0, self.inputs), self.own[part]
        return torch.cat([copies, own], 2) if own.shape[2] else copies
