"""Tensors stored once per input and read by all of that input's rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only


class RowGroups:
    """N rows, each of one of B inputs, and their arrangement as a `[B, width]` grid."""

    def __init__(self, inputs: Tensor, batch_size: int, min_width: int = 1) -> None:
        self.inputs = inputs
        self.batch_size = batch_size
        self.min_width = min_width

    @cached_property
    def counts(self) -> Tensor:
        return self.inputs.bincount(minlength=self.batch_size)

    @cached_property
    def columns(self) -> Tensor:
        """`[N]`: each row's place among those of its input."""
        ranks = self.inputs.argsort(stable=True).argsort()
        return ranks - (self.counts.cumsum(0) - self.counts)[self.inputs]

    @cached_property
    def grid(self) -> Tensor:
        """`[B, width]`: the row in each cell. Spare cells repeat their input's first row, or row 0."""
        grid = self.inputs.new_full((self.batch_size, max(self.min_width, int(self.counts.max()))), -1)
        grid[self.inputs, self.columns] = torch.arange(len(self.inputs), device=grid.device)
        return torch.where(grid < 0, grid[:, :1].clamp(min=0), grid)

    def to_grid(self, rows: Tensor) -> Tensor:
        """`[N, ...]` to `[B, width, ...]`."""
        return rows[None] if self._is_grid else rows[self.grid.to(rows.device)]

    def from_grid(self, grid: Tensor) -> Tensor:
        """`[B, width, ...]` to `[N, ...]`."""
        return grid[0] if self._is_grid else grid[self.inputs.to(grid.device), self.columns.to(grid.device)]

    @cached_property
    def _is_grid(self) -> bool:
        return self.batch_size == 1 and len(self.inputs) >= self.min_width


class SharedRows(Tensor):
    """Stands for `shared[groups.inputs]`, followed along dimension -2 by `own`, without building it.

    torch's attention reads the parts where they lie. Any other operation gets the real tensor, so a
    model that treats its keys and values in some other way is slower, but never wrong.
    """

    shared: Tensor
    groups: RowGroups
    own: Tensor | None

    def __new__(cls, shared: Tensor, groups: RowGroups, own: Tensor | None = None) -> SharedRows:
        shape = [len(groups.inputs), *shared.shape[1:]]
        if own is not None:
            shape[-2] += own.shape[-2]
        rows = Tensor._make_wrapper_subclass(cls, shape, dtype=shared.dtype, device=shared.device)
        rows.shared, rows.groups, rows.own = shared, groups, own
        return rows

    def build(self) -> Tensor:
        rows = self.shared.index_select(0, self.groups.inputs.to(self.shared.device))
        return rows if self.own is None else torch.cat([rows, self.own], -2)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and (output := _attend(*args, **kwargs)) is not None:
            return output
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.build, (args, kwargs or {}))
        return func(*args, **kwargs)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Attention in which the rows of an input are so many queries on its keys. None if it cannot be."""
    if not (isinstance(key, SharedRows) and isinstance(value, SharedRows)) or is_causal or dropout_p:
        return None
    groups, heads = key.groups, key.shared.shape[1]
    if query.ndim != 4 or key.shared.ndim != 4:
        return None
    rows, query_heads, query_length, depth = query.shape

    def by_key_head(tensor: Tensor) -> Tensor:  # [N, query heads, length, x] to [N, heads, queries, x]
        return tensor.expand(rows, query_heads, query_length, -1).reshape(rows, heads, -1, tensor.shape[-1])

    def pool(tensor: Tensor) -> Tensor:  # [N, heads, queries, x] to [B, heads, width * queries, x]
        return groups.to_grid(tensor).transpose(1, 2).flatten(2, 3)

    def unpool(tensor: Tensor) -> Tensor:
        return groups.from_grid(tensor.unflatten(2, (-1, query.shape[2])).transpose(1, 2))

    query = by_key_head(query)
    mask = None if attn_mask is None else by_key_head(attn_mask)
    if key.own is None or value.own is None:
        pooled_mask = None if mask is None else pool(mask)
        output = unpool(
            F.scaled_dot_product_attention(pool(query), key.shared, value.shared, pooled_mask, scale=scale)
        )
    else:
        query = query * (depth**-0.5 if scale is None else scale)
        scores = torch.cat([unpool(pool(query) @ key.shared.mT), query @ key.own.mT], -1)
        if mask is not None:
            scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        weights = scores.softmax(-1).to(query.dtype)
        on_shared, on_own = weights.tensor_split([key.shared.shape[2]], -1)
        output = unpool(pool(on_shared) @ value.shared) + on_own @ value.own
    return output.reshape(rows, query_heads, query_length, -1)
