"""A set of token sequences as a trie in flat tensors, which is read for many prefixes at once."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Iterable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import GrammarError, InputTypeError
from sbs_decode.search.table import Array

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
        levels, self._fanouts, count = [np.array([-1])], [], 1
        places, nodes = lengths.cumsum() - lengths, np.zeros_like(lengths)
        for depth in range(self.longest):
            going_on = slice(None) if depth < self.shortest else np.flatnonzero(lengths > depth)
            keys = nodes[going_on] * _SPAN + tokens[places[going_on] + depth]
            edges = np.sort(keys)
            levels.append(edges := edges[np.diff(edges, prepend=-1) > 0])
            nodes[going_on] = count + edges.searchsorted(keys)
            self._fanouts.append(int(np.bincount(edges // _SPAN - edges[0] // _SPAN).max()))
            count += len(edges)
        del tokens, places, keys
        edges = np.concatenate([*levels, [np.iinfo(np.int64).max]])
        del levels

        indices, has_children = np.full(count + 1, -1, np.int32), np.zeros(count + 1, bool)
        indices[nodes] = len(nodes)
        np.minimum.at(indices, nodes, np.arange(len(nodes), dtype=np.int32))
        has_children[edges[1:-1] // _SPAN] = True
        self.has_nested_items = bool(has_children[nodes].any())
        self.first_tokens, self.inner_tokens, self.last_tokens = (
            np.unique(each % _SPAN)
            for each in (edges[1 : 1 + self._fanouts[0]], edges[has_children][1:], edges[nodes])
        )
        digest = hashlib.sha256(edges.data)
        digest.update((indices >= 0).data)
        self.definition = DEFINITION_PREFIX + digest.hexdigest()
        self._indices = indices
        self._copies = {torch.device("cpu"): (torch.from_numpy(edges), torch.from_numpy(indices))}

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


def _flattened(items: Items) -> tuple[Array, Array]:
    """All tokens in a row, and each item's length."""
    items = items.cpu() if isinstance(items, Tensor) else items
    try:
        if isinstance(items, Tensor | np.ndarray) and (table := np.asarray(items)).dtype.kind in "iu":
            if table.ndim != 2:
                raise TypeError(f"got the shape {list(table.shape)}")
            tokens, lengths = table.ravel(), np.full(len(table), table.shape[1])
        else:
            rows = list(items)
            lengths = np.fromiter(map(len, rows), np.int64)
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
