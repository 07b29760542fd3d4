"""A runner for models with one row per prefix, whose every pass extends the last by one token."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.search.prefixes import Prefixes, Trie
from sbs_decode.search.table import Array, places

_SPARE_TOKENS = 64


class LevelRunner:
    """Sweeps from the roots to the leaves. Deeper prefixes are carried along, and others wait their turn."""

    mixes_depths = False
    _rows: Array
    """The prefixes of the last pass."""

    def __init__(self, step: Callable[[Prefixes], Tensor], device: torch.device) -> None:
        self._step, self._device = step, device
        self._trie: Trie | None = None

    def logits(self, trie: Trie, wanted: Array, live: Array | None) -> tuple[Array, Tensor]:
        lengths, is_same = trie.lengths[wanted], trie is self._trie
        if is_same and lengths.all() and (places(trie.parents[wanted], self._rows) >= 0).all():
            logits = self._advance(trie, wanted)
            return self._rows, logits

        paths = trie.paths(wanted)
        if is_same and (follows := self._leads_to(paths, lengths)).any():
            paths, lengths = paths[follows], lengths[follows]
        else:
            self._trie, self._rows, self._length = trie, trie.roots, 0
            inputs = torch.arange(len(trie.roots), device=self._device)
            self._buffer = inputs.new_empty(len(inputs), 0)
            logits = self._step(Prefixes(self._buffer, inputs, inputs))
        while self._length < lengths.min():
            logits = self._advance(trie, np.unique(paths[:, self._length + 1]))
        rows = np.flatnonzero(np.isin(self._rows, wanted))
        return self._rows[rows], logits if len(rows) == len(logits) else logits[rows.tolist()]

    def extended(self, trie: Trie, children: Array) -> tuple[Array, Prefixes, Tensor]:
        """Distinct children of the last pass's rows: in a new order, as tokens, and the tokens' buffer."""
        parents = places(trie.parents[children], self._rows)
        order = _order_in_place(parents)
        children, parents, buffer = children[order], parents[order], self._buffer
        fields = np.stack([trie.tokens[children], trie.inputs[children], parents])
        tokens, inputs, rows = torch.from_numpy(fields).to(self._device)
        if self._length == buffer.shape[1]:
            buffer = self._buffer = F.pad(buffer, (0, _SPARE_TOKENS + self._length // 4))
        # Forks grow rare as prefixes grow long. Between them tokens are only appended, and nothing is copied.
        if not np.array_equal(parents, np.arange(len(buffer))):
            buffer = buffer.index_select(0, rows)
        buffer[:, self._length] = tokens
        return children, Prefixes(buffer[:, : self._length + 1], inputs, rows), buffer

    def _advance(self, trie: Trie, children: Array) -> Tensor:
        self._rows, prefixes, self._buffer = self.extended(trie, children)
        self._length += 1
        return self._step(prefixes)

    def _leads_to(self, paths: Array, lengths: Array) -> Array:
        return (lengths > self._length) & np.isin(paths.take(self._length, 1, mode="clip"), self._rows)


def _order_in_place(parents: Array) -> Array:
    """Order children so that one child of each parent keeps the parent's row.

    A model that keeps state per row then copies it only where a prefix forks.
    """
    order, is_moved = np.full(len(parents), -1), np.ones(len(parents), bool)
    fitting = np.flatnonzero(parents < len(parents))
    order[parents[fitting]] = fitting
    is_moved[order[order >= 0]] = False
    order[order < 0] = np.flatnonzero(is_moved)
    return order
