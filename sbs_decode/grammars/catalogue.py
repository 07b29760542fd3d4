"""A set of token sequences as a trie in flat tensors, which is read for many prefixes at once."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import GrammarError, InputTypeError
from sbs_decode.search.table import Array

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

Items = Iterable[Sequence[int]] | Tensor | Array

DEFINITION_PREFIX = "catalogue:"
_SPAN = 2**31  # more than any token id


class Catalogue:
    """Node n is reached by `edges[n]`, which is its parent times `_SPAN` plus its token.

    Nodes are numbered level by level, so the edges ascend and a node's children lie side by side. Node 0 is
    the root. The last node stands for every prefix that has left the trie.
    """

    def __init__(self, items: Items) -> None:
        tokens, lengths = _flattened(items)
        self.shortest, self.longest, self.largest_token = map(
            int, (lengths.min(), lengths.max(), tokens.max())
        )
        ends = lengths.cumsum() - 1
        self.first_tokens, self.last_tokens = (np.unique(tokens[each]) for each in (ends - lengths + 1, ends))
        self.inner_tokens = np.unique(np.delete(tokens, ends))
        levels, nodes, self.has_choices = _levels(tokens, lengths)
        """For each node, false if only one item is left below it."""
        del tokens, lengths, ends  # to keep the peak low
        self._fanouts = [int(np.bincount(each // _SPAN - each[0] // _SPAN).max()) for each in levels]
        edges = np.concatenate([[-1], *levels, [np.iinfo(np.int64).max]])
        del levels

        nodes, firsts = np.unique(nodes, return_index=True)
        self._indices = indices = np.full(len(edges), -1, np.int32)
        indices[nodes] = firsts
        self.has_nested_items = bool(
            (edges[edges.searchsorted(nodes * np.int64(_SPAN))] // _SPAN == nodes).any()
        )
        digest = hashlib.sha256(edges.data)
        digest.update((indices >= 0).data)
        self.definition = DEFINITION_PREFIX + digest.hexdigest()
        self._copies = {torch.device("cpu"): (torch.from_numpy(edges), torch.from_numpy(indices))}

    def lookup(self, samples: Samples) -> Tensor:
        """`[B, k]`: the place of each row's item among those given, the first if it is repeated, or -1."""
        tokens, lengths = samples.tokens.flatten(0, 1), samples.lengths.flatten()
        whole, before_eos = (self.indices(self.nodes(tokens, (lengths - n).clamp(min=0))) for n in (0, 1))
        return whole.where(whole >= 0, before_eos).view_as(samples.lengths)

    def indices(self, nodes: Tensor) -> Tensor:
        """The number of the first item that ends at each node, or -1."""
        return self._on(nodes.device)[1][nodes].long()

    def may_end(self, node: int) -> bool:
        """Only an EOS after an item can leave the trie under its mask."""
        return self._indices.item(node) >= 0 or node == len(self._indices) - 1

    def children(self, nodes: Tensor, tokens: Tensor) -> Tensor:
        edges, keys = self._on(nodes.device)[0], tokens.add(nodes, alpha=_SPAN)
        found = torch.searchsorted(edges, keys)
        return found.masked_fill_(edges[found] != keys, len(edges) - 1)

    def nodes(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """Those of the first `lengths` `[N]` of the tokens `[N, T]`."""
        path = [torch.zeros_like(lengths)]
        for column in tokens[:, : self.longest + 1].unbind(1):
            path.append(self.children(path[-1], column))
        return torch.stack(path, 1).gather(1, lengths.clamp(max=len(path) - 1)[:, None])[:, 0]

    def next_tokens(self, nodes: Tensor, vocab_size: int, depths: slice = slice(None)) -> Tensor:
        """`[N, V]` bool. The shapes depend only on the `depths` that the nodes may have."""
        edges, firsts = self._on(nodes.device)[0], nodes[:, None] * _SPAN
        window = torch.arange(max(self._fanouts[depths], default=0), device=nodes.device)
        places = (torch.searchsorted(edges, firsts) + window).clamp_(max=len(edges) - 1)
        # Other nodes' children fall into a spare column.
        tokens = edges[places].sub_(firsts).clamp_(max=vocab_size)
        mask = nodes.new_zeros(len(nodes), vocab_size + 1, dtype=torch.bool)
        return mask.scatter_(1, tokens, True)[:, :vocab_size]

    def _on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        if device not in self._copies:
            edges, indices = self._copies[torch.device("cpu")]
            self._copies[device] = edges.to(device), indices.to(device)
        return self._copies[device]


def _levels(tokens: Array, lengths: Array) -> tuple[list[Array], Array, Array]:
    """The edges at each depth, each item's node, and whether several items pass through each node."""
    levels, is_shared, count = [], [np.array([True])], 1
    starts, nodes = lengths.cumsum() - lengths, np.zeros(len(lengths), np.int32)
    for depth in range(lengths.max()):
        is_longer = lengths > depth
        keys = nodes[is_longer] * np.int64(_SPAN) + tokens[starts[is_longer] + depth]
        edges = np.sort(keys)
        is_first = np.r_[True, edges[1:] != edges[:-1], True]
        is_shared.append(~is_first[1:][is_first[:-1]])
        levels.append(edges := edges[is_first[:-1]])
        nodes[is_longer] = edges.searchsorted(keys) + count
        count += len(edges)
    return levels, nodes, np.concatenate([*is_shared, [False]])


def _flattened(items: Items) -> tuple[Array, Array]:
    """All tokens in a row, and each item's length."""
    items = items.cpu() if isinstance(items, Tensor) else items
    try:
        if isinstance(items, Tensor | np.ndarray) and (table := np.asarray(items)).dtype.kind in "iu":
            if table.ndim != 2:
                raise TypeError(f"got the shape {list(table.shape)}")
            tokens, lengths = table.ravel(), np.full(len(table), table.shape[1], np.int32)
        else:
            rows = list(items)
            lengths = np.fromiter(map(len, rows), np.int32)
            tokens = np.fromiter(map(operator.index, chain.from_iterable(rows)), np.int64)
    except (OverflowError, TypeError) as error:
        raise InputTypeError(
            f"the items must be sequences of token ids, or an integer tensor [N, L]: {error}"
        ) from None
    if not len(lengths):
        raise GrammarError("the catalogue is empty")
    if not lengths.all():
        raise GrammarError(f"item {lengths.argmin()} of the catalogue has no tokens")
    if len(faulty := np.flatnonzero((tokens < 0) | (tokens >= _SPAN))):
        raise GrammarError(
            f"item {lengths.cumsum().searchsorted(faulty[0], 'right')} of the catalogue holds "
            f"{tokens[faulty[0]]}, which is no token id: pass items of different lengths as lists, unpadded"
        )
    return tokens.astype(np.int32), lengths
