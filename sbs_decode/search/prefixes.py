"""The prefixes that a model is asked about. Searches of the same input share them."""

from collections import OrderedDict
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from sbs_decode.search.table import Array, Table

_STRIDE = 32  # of the short cuts towards the root
_KEPT_STATES = 4096


class Prefixes(NamedTuple):
    """N distinct prefixes of equal length, in no particular order."""

    tokens: Tensor
    """`[N, t]`: the tokens so far. A search starts with t = 0 and one row per input."""
    inputs: Tensor
    """`[N]`: the input that each prefix belongs to."""
    parents: Tensor
    """`[N]`: the row of the previous step that each prefix extends, for models that keep state."""

    def select(self, rows: Tensor) -> "Prefixes":
        return Prefixes(*(field[rows] for field in self))


class Trie(Table):
    """A number for each distinct prefix. Number i is the empty prefix of input i, and its own parent."""

    parents: Array
    tokens: Array
    lengths: Array
    inputs: Array
    entries: Array
    """Where a runner's cache holds the prefix's last token, or 0."""
    _short_cuts: Array
    """The nearest ancestor whose length is a multiple of the stride."""

    def __init__(self, batch_size: int) -> None:
        super().__init__(parents=0, tokens=0, lengths=0, inputs=0, entries=0, _short_cuts=0)
        self.roots = roots = np.arange(batch_size)
        self._append(batch_size, parents=roots, inputs=roots, _short_cuts=roots)
        self._children: dict[int, int] = {}

    def children(self, parents: Array, tokens: Array) -> Array:
        """The prefixes that extend `parents` by `tokens`."""
        known, first, edges = self._children, len(self.roots), parents << 32 | tokens
        children = np.array([known.setdefault(edge, first + len(known)) for edge in edges.tolist()], np.int64)
        is_new = children >= self.size
        self._append(first + len(known) - self.size)
        self._link(children[is_new], parents[is_new], tokens[is_new])
        return children

    def chains(self, continuations: list[tuple[int, list[int]]]) -> Array:
        """All prefixes along the tokens that continue some prefixes. On a few, this beats `children`."""
        known, chains = self._children, []
        for prefix, tokens in continuations:
            for token in tokens:
                parent, prefix = prefix, known.setdefault(prefix << 32 | token, self.size)
                if prefix == self.size:
                    self._append(1)
                    self._link(prefix, parent, token)
                chains.append(prefix)
        return np.array(chains, np.int64)

    def _link(self, new: Any, parents: Any, tokens: Any) -> None:
        lengths = self.lengths[parents]
        self.parents[new], self.tokens[new], self.lengths[new] = parents, tokens, lengths + 1
        self.inputs[new] = self.inputs[parents]
        self._short_cuts[new] = np.where(lengths % _STRIDE, self._short_cuts[parents], parents)

    def paths(self, prefixes: Array) -> Array:
        """`[N, 1 + longest]`: each prefix's ancestors by length and itself, padded with its root."""
        longest, ends = int(self.lengths[prefixes].max()), [prefixes]
        for _ in range((longest - 1) // _STRIDE):
            ends.append(self._short_cuts[ends[-1]])
        levels = [np.array(ends)]
        for _ in range(min(longest, _STRIDE) - 1):
            levels.append(self.parents[levels[-1]])
        ancestors, paths = np.array(levels), self.inputs[prefixes, None].repeat(1 + longest, 1)
        paths[np.arange(len(prefixes)), self.lengths[ancestors]] = ancestors
        return paths

    def sequences(self, prefixes: Array) -> list[tuple[int, ...]]:
        rows = self.tokens[self.paths(prefixes)[:, 1:]].tolist() if len(prefixes) else []
        return [tuple(row[:end]) for row, end in zip(rows, self.lengths[prefixes].tolist(), strict=True)]


class Automaton(Protocol):
    """Has a state for each prefix. A state never changes.

    One that finds the states of many prefixes at once also has `states(trie, prefixes)`.
    """

    def start(self, index: int) -> Any: ...

    def advance(self, state: Any, token: int) -> Any: ...


class States:
    """An automaton's states. The recent ones are kept, so that a prefix advances its parent's once."""

    def __init__(self, automaton: Automaton) -> None:
        self._automaton = automaton
        self._trie: Trie | None = None
        self._kept: OrderedDict[int, Any] = OrderedDict()

    def of(self, trie: Trie, prefixes: Array) -> list[Any]:
        if len(prefixes) and hasattr(self._automaton, "states"):
            return self._automaton.states(trie, prefixes).tolist()
        if trie is not self._trie:
            self._trie, self._kept = trie, OrderedDict()
        states = [self._state(trie, prefix) for prefix in prefixes.tolist()]
        while len(self._kept) > max(_KEPT_STATES, 4 * len(states)):
            self._kept.popitem(last=False)
        return states

    def _state(self, trie: Trie, prefix: int) -> Any:
        kept, path = self._kept, []
        while prefix not in kept and prefix >= len(trie.roots):
            path.append(prefix)
            prefix = trie.parents.item(prefix)
        if prefix not in kept:
            kept[prefix] = self._automaton.start(prefix)
        kept.move_to_end(prefix)
        state = kept[prefix]
        for child in reversed(path):
            state = kept[child] = self._automaton.advance(state, trie.tokens.item(child))
        return state
