"""Guess a prefix's next tokens from what followed its last few elsewhere among the same input's prefixes.

Distinct samples differ in a few places and then run alike, and a runaway sequence repeats itself. Any text
that a grammar forces comes first. A wrong guess wastes a row and changes no draw.
"""

from itertools import chain
from typing import Any

import numpy as np

from sbs_decode.search.prefixes import States, Trie
from sbs_decode.search.table import Array

_BITS = 20  # per token of a context; larger ids only make for worse guesses
_SUFFIX_MASKS = [(1 << count * _BITS) - 1 for count in (3, 2, 1)]


class Drafts:
    def __init__(self, trie: Trie, guide: Any = None) -> None:
        self._trie, self._guide, self._states = trie, guide, States(guide)
        self._followers: list[dict[int, int]] = [{} for _ in trie.roots]

    def learn(self, prefixes: Array) -> None:
        """Note the last token of each prefix as what follows the tokens before it."""
        trie = self._trie
        fields = trie.inputs[prefixes], self._contexts(trie.parents[prefixes]), trie.tokens[prefixes]
        for index, context, token in zip(*(field.tolist() for field in fields), strict=True):
            followers = self._followers[index]
            for mask in _SUFFIX_MASKS:
                followers[context & mask] = token

    def continuations(self, prefixes: Array, count: int, max_length: int, vocab_size: int) -> Array:
        """Up to `count` further prefixes after each, every token from the longest context that is known."""
        trie, drafted, guide = self._trie, [], self._guide
        fields = prefixes, trie.inputs[prefixes], trie.lengths[prefixes], self._contexts(prefixes)
        for prefix, index, length, context in zip(*(field.tolist() for field in fields), strict=True):
            followers, tokens = self._followers[index], []
            forced = guide.forced(*self._states.of(trie, np.array([prefix]))) if guide else ()
            for _ in range(min(count, max_length - length - 1)):
                known = (followers[key] for mask in _SUFFIX_MASKS if (key := context & mask) in followers)
                if (token := next(chain(forced, known), vocab_size)) >= vocab_size:
                    break
                tokens.append(token)
                context = (context & _SUFFIX_MASKS[1]) << _BITS | token
            drafted.append((prefix, tokens))
        return trie.chains(drafted)

    def _contexts(self, prefixes: Array) -> Array:
        """The last three tokens of each, in one integer."""
        tokens, parents = self._trie.tokens, self._trie.parents
        before = parents[prefixes]
        return (tokens[parents[before]] << _BITS | tokens[before]) << _BITS | tokens[prefixes]
