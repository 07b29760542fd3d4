"""Guess a prefix's next tokens from what followed its last few elsewhere in the same search.

Distinct samples differ in a few places and then run alike, and a runaway sequence repeats itself. A wrong
guess wastes a row and changes no draw.
"""

import math
from collections.abc import Container
from typing import TypeVar

from torch import Tensor

_BITS = 20  # per token of a context; larger ids only make for worse guesses
_SUFFIX_MASKS = [(1 << count * _BITS) - 1 for count in (3, 2, 1)]
_LOG_LIKELY = math.log(0.5)

Context = TypeVar("Context", int, Tensor)
"""The last three tokens of a prefix, in one integer."""


def extended(context: Context, token: Context) -> Context:
    return (context & _SUFFIX_MASKS[1]) << _BITS | token


class Drafts:
    def __init__(self, searches: int) -> None:
        self._followers: list[dict[int, int]] = [{} for _ in range(searches)]

    def learn(self, contexts: Tensor, tokens: Tensor, log_probs: Tensor) -> None:
        """Note the likely ones among the tokens `[searches, k]` that were drawn after `contexts`."""
        searches, slots = (log_probs > _LOG_LIKELY).nonzero(as_tuple=True)
        likely = (each.tolist() for each in (searches, contexts[searches, slots], tokens[searches, slots]))
        for search, context, token in zip(*likely, strict=True):
            followers = self._followers[search]
            for mask in _SUFFIX_MASKS:
                followers[context & mask] = token

    def guess(self, search: int, context: int, count: int, eos_tokens: Container[int]) -> list[int]:
        """Up to `count` tokens, each from the longest context that is known."""
        followers, tokens = self._followers[search], list[int]()
        while len(tokens) < count:
            token = next(
                (followers[key] for mask in _SUFFIX_MASKS if (key := context & mask) in followers), None
            )
            if token is None or token in eos_tokens:
                break
            tokens.append(token)
            context = extended(context, token)
        return tokens
