"""How the slots of a beam map to the rows that a model runs on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.step import Step

_SPARE_TOKENS = 64

Prefix = tuple[int, tuple[int, ...]]
"""The index of an input, and the tokens so far."""


class Prefixes(NamedTuple):
    """N distinct prefixes of equal length, in no particular order."""

    tokens: Tensor
    """`[N, t]`: the tokens so far. A search starts with t = 0 and one row per input."""
    inputs: Tensor
    """`[N]`: the input that each prefix belongs to."""
    parents: Tensor
    """`[N]`: the row of the previous step that each prefix extends, for models that keep state."""

    @classmethod
    def of(cls, prefixes: Sequence[Prefix], parents: Sequence[int] | None = None) -> Prefixes:
        """From prefixes of equal length. Without `parents` they suit only what keeps no state."""
        inputs, tokens = (torch.tensor(field, dtype=torch.long) for field in zip(*prefixes, strict=True))
        return cls(tokens, inputs, inputs if parents is None else torch.tensor(parents))

    def select(self, rows: Tensor) -> Prefixes:
        return Prefixes(*(field[rows] for field in self))


class PackedRows:
    """The rows of `searches` beams of width k: one for each distinct unfinished prefix."""

    def __init__(self, batch_size: int, searches: int, k: int, device: torch.device) -> None:
        inputs = torch.arange(batch_size, device=device)
        self.prefixes = Prefixes(inputs.new_empty(batch_size, 0), inputs, inputs)
        self.rows = F.pad(inputs.repeat_interleave(searches // batch_size)[:, None], (0, k - 1), value=-1)
        """`[searches, k]`: each active slot's row in `prefixes`, and -1 for the other slots."""
        self.active = self.rows >= 0
        self._buffer = self.prefixes.tokens

    def advance(self, step: Step, is_finished: Callable[[Prefixes], Tensor]) -> None:
        grew = step.grew(self.active)
        edges, inverse = (self.rows.gather(1, step.parents) << 32 | step.tokens)[grew].unique(
            return_inverse=True
        )
        rows = torch.full_like(edges, -1)
        if len(edges):
            self._extend(edges >> 32, edges & 2**32 - 1)
            unfinished = (~is_finished(self.prefixes)).nonzero()[:, 0]
            order = unfinished[_order_in_place(self.prefixes.parents[unfinished])]
            self._reorder(order, self.prefixes.parents[order], self.prefixes.tokens.shape[1])
            rows[order] = torch.arange(len(order), device=order.device)
        self.rows = torch.full_like(self.rows, -1).masked_scatter_(grew, rows[inverse])
        self.active = self.rows >= 0

    def _extend(self, parents: Tensor, tokens: Tensor) -> None:
        depth = self.prefixes.tokens.shape[1]
        if depth == self._buffer.shape[1]:
            self._buffer = F.pad(self._buffer, (0, _SPARE_TOKENS + depth // 4))
        self._reorder(parents, parents, depth + 1)
        self._buffer[:, depth] = tokens

    def _reorder(self, rows: Tensor, parents: Tensor, length: int) -> None:
        # Forks grow rare as prefixes grow long. Between them tokens are only appended, and nothing is copied.
        if not torch.equal(rows, torch.arange(len(self._buffer), device=rows.device)):
            self._buffer = self._buffer.index_select(0, rows)
        self.prefixes = Prefixes(self._buffer[:, :length], self.prefixes.inputs[rows], parents)


def _order_in_place(parents: Tensor) -> Tensor:
    """Order children, given sorted by parent, so that one child of each parent keeps the parent's row.

    A model that keeps state per row then copies it only where a prefix forks.
    """
    count = len(parents)
    stays = (parents.diff(prepend=parents.new_full((1,), -1)) > 0) & (parents < count)
    order = parents.new_full((count + 1,), -1)
    order[torch.where(stays, parents, count)] = torch.arange(count, device=parents.device)
    order = order[:count]
    return order.masked_scatter(order < 0, stays.int().argsort(stable=True))
