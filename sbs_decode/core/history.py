"""The steps of a search, as beam indices from which its sequences are read backwards at the end."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.step import Step
from sbs_decode.core.tape import Tape
from sbs_decode.core.vocabulary import Predictions
from sbs_decode.errors import UndefinedDistributionError


class History:
    """Costs the same at every step, and reads nothing from the device until the search ends."""

    def __init__(self, engine: Engine, roots: Nodes) -> None:
        self.beam = roots
        self._repeats = len(roots.keys) // engine.batch_size
        self._tape = Tape(engine.max_length)

    def append(self, step: Step, predictions: Predictions) -> None:
        self.beam = step.nodes
        self._tape.append(step.parents, step.tokens, step.nodes.log_probs, *predictions)

    def finish(self, engine: Engine) -> History:
        """Note which slots were still active at the end, and report a step that had no distribution."""
        self.truncated, self.max_length, self.vocab_size = engine.active, engine.max_length, engine.vocab_size
        parents, tokens, _, rows, _, largest_logits = self._tape.read()
        undefined = (rows >= 0) & ~largest_logits.isfinite()
        if undefined.any():
            depth, search, slot = undefined.nonzero()[0].tolist()
            masked = largest_logits[depth, search, slot] == -math.inf
            slots = backtrack(parents[:depth], torch.full_like(parents[0], slot))
            grew = rows[:depth].gather(2, slots[:-1])[:, search, 0] >= 0
            prefix = tokens[:depth].gather(2, slots[1:])[:, search, 0][grew].tolist()
            raise UndefinedDistributionError.after(search // self._repeats, prefix, bool(masked))
        return self

    def sequences(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The last beam's tokens, their log-probabilities and entropies `[B, k, T]`, and its lengths."""
        parents, tokens, log_probs, rows, entropies, _ = self._tape.read()
        last = torch.arange(parents.shape[2], device=parents.device).expand_as(parents[0])
        slots = backtrack(parents, last)
        before, after = slots[:-1], slots[1:]
        grew = (rows.gather(2, before) >= 0) & (self.beam.log_probs > -math.inf)
        totals = log_probs.gather(2, after)
        steps = totals.diff(dim=0, prepend=torch.zeros_like(totals[:1]))
        order = growing_first(grew)
        tokens, steps, entropies = (
            field.masked_fill(~grew, 0).gather(0, order).permute(1, 2, 0).contiguous()
            for field in (tokens.gather(2, after), steps, entropies.gather(2, before))
        )
        return tokens, steps, entropies, grew.sum(0)


def growing_first(grew: Tensor) -> Tensor:
    """`[T, B, k]`: for each row, the steps at which it gained a token, and then those at which it did not."""
    return (~grew).int().argsort(dim=0, stable=True)


def backtrack(parents: Tensor, last: Tensor) -> Tensor:
    """`[T + 1, B, k]`: the slots at each depth that led to the slots `last`, given parents `[T, B, k]`."""
    slots = torch.cat([parents, last[None]])
    span = 1
    while span < len(slots):  # each entry now reaches twice as far ahead
        slots[:-span] = slots[:-span].gather(2, slots[span:])
        span *= 2
    return slots
