"""The bookkeeping of a beam: its sequences so far, and the distinct prefixes still to be extended."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.checks import check_count
from sbs_decode.core.prefixes import Prefixes, SequenceModel
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import InputError

if TYPE_CHECKING:
    from sbs_decode.core.trail import Trail

MAX_K = 100_000


class Choice(NamedTuple):
    """The k survivors of a step, each field `[B, k]`."""

    parents: Tensor
    """The place in the beam that each survivor comes from."""
    tokens: Tensor
    """The token that extends it. Ignored if it had finished."""
    log_probs: Tensor
    """log p(token | prefix): 0 if it had finished, and -inf to leave the place empty."""


@dataclass
class Draw:
    """k sequences for each of B searches. Rows that are not `valid` hold no token."""

    tokens: Tensor
    """`[B, k, T]`, with 0 past each sequence's end, as in the next two."""
    token_log_probs: Tensor
    token_entropies: Tensor
    """The entropy of the distribution that each token was drawn from."""
    lengths: Tensor
    log_probs: Tensor
    valid: Tensor
    truncated: Tensor
    gumbels: Tensor | None = None
    """`[B, k]`, descending. This and the next two are set by stochastic beam search."""
    threshold: Tensor | None = None
    """`[B]`: κ, the largest Gumbel of any sequence that was not drawn."""
    log_unsampled_mass: Tensor | None = None
    """`[B]`: the log of the total probability of the sequences that were not drawn."""
    log_weights: Tensor | None = None
    """`[B, k]`: set in place of those three by searches that weight their own draws."""
    trail: Trail | None = None
    """What the search left undrawn, if it can be continued."""


@dataclass
class Beam:
    """k places for each of B searches. A place is open, finished or empty."""

    model: SequenceModel
    prefixes: Prefixes
    """The distinct prefixes in the open places. Places that hold the same prefix share a row."""
    rows: Tensor
    """`[B, k]`: each open place's row in `prefixes`, and -1 for the other places."""
    log_probs: Tensor
    """`[B, k]`, with -inf for empty places."""
    lengths: Tensor
    history: Tensor
    """`[B, k, t, 3]`: each step's token, log-probability and entropy."""

    @classmethod
    def start(cls, model: SequenceModel, k: int, repeats: int = 1) -> Beam:
        """`repeats` searches per input, each with the empty prefix in its first place."""
        check_count("k", k)
        check_count("repeats", repeats)
        if k > MAX_K:
            raise InputError(f"k={k} is above the limit of {MAX_K}")
        inputs = torch.arange(model.batch_size, device=model.device)
        rows = F.pad(inputs.repeat_interleave(repeats)[:, None], (0, k - 1), value=-1)
        log_probs = torch.zeros_like(rows, dtype=torch.float64).masked_fill(rows < 0, -math.inf)
        prefixes = Prefixes(inputs.new_empty(len(inputs), 0), inputs, inputs)
        return cls(
            model, prefixes, rows, log_probs, torch.zeros_like(rows), log_probs.new_empty(*rows.shape, 0, 3)
        )

    @property
    def depth(self) -> int:
        return self.prefixes.tokens.shape[1]

    @property
    def can_grow(self) -> bool:
        return len(self.prefixes.inputs) > 0 and self.depth < self.model.max_length

    def next_tokens(self) -> NextTokens:
        """Run the model on the open prefixes."""
        next_tokens = NextTokens(self.model.step(self.prefixes), self.model.temperature, self.model.device)
        if not next_tokens.is_defined.all():
            row = int(next_tokens.is_defined.int().argmin())
            masked = next_tokens.logits[row].isneginf().all()
            raise InputError(
                f"input {int(self.prefixes.inputs[row])} has no next-token distribution "
                f"at step {self.depth}, after tokens {self.prefixes.tokens[row, -8:].tolist()}: "
                + ("every token is masked" if masked else "the logits hold NaN or +inf")
            )
        return next_tokens

    def grow(self, choice: Choice, next_tokens: NextTokens) -> Beam:
        """The beam of the chosen survivors."""
        searches = torch.arange(len(self.rows), device=self.rows.device)[:, None]
        parent_rows = self.rows.gather(1, choice.parents)
        log_probs = self.log_probs.gather(1, choice.parents) + choice.log_probs
        grew = (parent_rows >= 0) & (log_probs > -math.inf)
        step = torch.stack([choice.tokens.double(), choice.log_probs, next_tokens.entropies(parent_rows)], -1)
        history = torch.cat([self.history[searches, choice.parents], step[:, :, None]], 2)

        prefixes, new_rows = self._extend(parent_rows[grew], choice.tokens[grew], next_tokens.vocab_size)
        rows = torch.full_like(self.rows, -1).masked_scatter(grew, new_rows)
        return Beam(
            self.model, prefixes, rows, log_probs, self.lengths.gather(1, choice.parents) + grew, history
        )

    def finish(self) -> Draw:
        valid = self.log_probs > -math.inf
        lengths = self.lengths * valid
        longest = int(lengths.max())
        past_end = torch.arange(longest, device=lengths.device) >= lengths[..., None]
        history = self.history[:, :, :longest].masked_fill(past_end[..., None], 0)
        tokens, token_log_probs, token_entropies = history.movedim(-1, 0).contiguous()
        return Draw(
            tokens.long(), token_log_probs, token_entropies, lengths, self.log_probs, valid, self.rows >= 0
        )

    def _extend(self, parents: Tensor, tokens: Tensor, vocab_size: int) -> tuple[Prefixes, Tensor]:
        """The distinct unfinished prefixes among these extensions, and each extension's row or -1."""
        edges, inverse = torch.unique(parents * vocab_size + tokens, return_inverse=True)
        parents, tokens = edges // vocab_size, edges % vocab_size
        extended = torch.cat([self.prefixes.tokens[parents], tokens[:, None]], 1)
        children = Prefixes(extended, self.prefixes.inputs[parents], parents)
        if not len(edges):
            return children, inverse
        unfinished = (~self.model.is_finished(children)).nonzero()[:, 0]
        order = unfinished[_order_in_place(parents[unfinished])]
        rows = torch.full_like(edges, -1)
        rows[order] = torch.arange(len(order), device=order.device)
        return children.select(order), rows[inverse]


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
