"""A grammar as a constraint on tokens. It holds for the text that `Samples.texts` will show."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import GrammarError
from sbs_decode.extras import import_extra
from sbs_decode.grammars.grammar import Grammar
from sbs_decode.grammars.vocabulary import vocabulary_of


class State(NamedTuple):
    matcher: Any
    """It has read the text so far, and is copied before it reads more."""
    input: int
    tokens: tuple[int, ...]
    drops_space: bool
    """Whether the next token would be the first of a text whose leading space the tokenizer drops."""


class GrammarConstraint:
    """Input i follows `grammars[i]`, and `text(i, tokens)` decodes its continuation.

    `openers`, such as a language tag, may come first.
    """

    def __init__(
        self,
        grammars: Sequence[Grammar],
        tokenizer: Any,
        text: Callable[[int, tuple[int, ...]], str],
        eos_tokens: Collection[int],
        openers: Collection[int],
    ) -> None:
        self._grammars, self._text = grammars, text
        self._tokenizer = tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self._vocabulary = vocabulary_of(tokenizer)
        self._roots = {each: each.matcher(self._vocabulary.compiled) for each in {*grammars}}
        self._first_mask = cache(self._mask_at_start)
        spellings = self._vocabulary.spellings
        framing = {*tokenizer.all_special_ids, *eos_tokens, *openers}
        self._silent = {token for token in framing if not text(0, (token,))}
        # The unknown token adds no text either, but a model needs it in free text. Its spelling fits there.
        self._banned = self._silent - {tokenizer.unk_token_id}.difference(
            [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]
        )
        self._eos_tokens, self._openers = eos_tokens, [*self._silent & {*openers} - {*eos_tokens}]
        spaced = (token for token, each in enumerate(spellings) if each[:1] == b" " and each[1:].isalnum())
        self._spaced_token = next(spaced, None)

    def start(self, index: int) -> State:
        token = self._spaced_token
        drops_space = token is not None and self._text(index, (token,))[:1] != " "
        return State(self._roots[self._grammars[index]], index, (), drops_space)

    def advance(self, state: State, token: int) -> State:
        if token in self._silent:
            return state._replace(tokens=(*state.tokens, token))
        tokens = [token]
        if state.drops_space:
            tokens = self._vocabulary.byte_by_byte(
                vocabulary_of(self._tokenizer, is_first=True).spellings[token]
            )
        matcher = state.matcher.deep_copy()
        matcher.consume_tokens(tokens)
        return State(matcher, state.input, (*state.tokens, token), False)

    def allowed(self, states: Sequence[State], vocab_size: int) -> Tensor:
        masks = np.zeros((len(states), vocab_size), dtype=bool)
        banned, openers, eos_tokens = (
            [token for token in tokens if token < vocab_size]
            for tokens in (self._banned, self._openers, self._eos_tokens)
        )
        own = self._masks([state.matcher for state in states])[:, :vocab_size]
        masks[:, : own.shape[1]] = own
        for mask, state in zip(masks, states, strict=True):
            if state.drops_space:
                mask[: own.shape[1]] = self._first_mask(self._grammars[state.input])[:vocab_size]
        masks[:, banned] = False
        for mask, state in zip(masks, states, strict=True):
            mask[openers] = not state.tokens
            for token in eos_tokens:  # an ordinary token that ends a sequence is part of its text
                may_follow = token in self._silent or mask[token]
                mask[token] = may_follow and self.advance(state, token).matcher.is_accepting()
        return torch.from_numpy(masks)

    def is_complete(self, state: State) -> bool:
        text, fits = self._text, self._grammars[state.input].fits
        return state.matcher.is_accepting() and fits(text(state.input, state.tokens))

    def forced(self, state: State) -> Iterator[int]:
        """A guess at the tokens of the text that must come next."""
        return self._vocabulary.guess(state.matcher.deep_copy().compute_ff_bytes())

    def ends_here(self, state: State) -> bool:
        """Whether the output is over without an EOS."""
        return not self._grammars[state.input].needs_eos and state.matcher.is_accepting()

    def _mask_at_start(self, grammar: Grammar) -> np.ndarray:
        first = vocabulary_of(self._tokenizer, is_first=True)
        pairs = zip(first.spellings, self._vocabulary.spellings, strict=True)
        only_a_space = np.array([bool(later and not at_start) for at_start, later in pairs])
        return self._masks([grammar.matcher(first.compiled)])[0] | only_a_space

    def _masks(self, matchers: list[Any]) -> np.ndarray:
        """`[N, tokens]`. llguidance fills them in parallel, and takes each matcher only once."""
        rows = {id(matcher): (matcher, row) for row, matcher in enumerate(matchers)}
        fill = import_extra("llguidance.numpy")
        bits = fill.allocate_token_bitmask(len(matchers), self._vocabulary.compiled.vocab_size)
        fill.fill_next_token_bitmask_par(
            _executor(os.getpid(), torch.get_num_threads()), [*rows.values()], bits
        )
        if failed := next((matcher for matcher in matchers if matcher.is_error()), None):
            raise GrammarError(f"the grammar cannot be followed: {failed.get_error().splitlines()[0]}")
        bits = bits[[rows[id(matcher)][1] for matcher in matchers]].view(np.uint8)
        return np.unpackbits(bits, 1, len(self._vocabulary.spellings), "little").view(bool)


@cache
def _executor(process: int, threads: int) -> Any:
    """One for each process, since its threads do not survive a fork."""
    return import_extra("llguidance").LLExecutor(threads)
