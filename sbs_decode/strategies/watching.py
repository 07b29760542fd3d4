"""Record the probabilities of chosen tokens at every step of a search, whatever its strategy."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.history import backtrack, growing_first
from sbs_decode.core.layouts import Prefixes
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import NextTokens, Predictions
from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import References, reference_groups
from sbs_decode.samples import Samples
from sbs_decode.strategies import Strategy
from sbs_decode.text.references import ReferenceTokens

_BUCKET = 64  # tokens; a compiled step serves one shape


def watching(strategy: Strategy, references: References | None, tokenizer: Any) -> Strategy:
    """The same search, whose result also holds what each step predicted for the references' tokens."""
    if references is None:
        return strategy
    if tokenizer is None:
        raise InputError("`references` are followed token by token: pass `tokenizer`")

    def search(engine: Engine, keys: Tensor, k: int) -> Samples:
        encoded = ReferenceTokens.of(reference_groups(references, len(keys)), tokenizer)
        tokens, ends = (each.repeat_interleave(keys.shape[1], 0).to(engine.device) for each in encoded)
        watcher = _Watcher(engine, tokens)
        samples = strategy(watcher, keys, k)
        if (probs := watcher.along(samples)) is None:
            return samples
        return replace(samples, reference_tokens=tokens, reference_ends=ends, reference_probs=probs)

    return search


@dataclass(frozen=True)
class Watching:
    """A policy that adds to another's step the probabilities of `tokens` `[B, 1, M]`."""

    policy: Policy
    tokens: Tensor

    def __call__(self, beam: Nodes, next_tokens: NextTokens) -> Step:
        step = self.policy(beam, next_tokens)
        return step._replace(watched=next_tokens.probs(next_tokens.rows, self.tokens))


class _Watcher(Engine):
    """An engine that remembers the steps of the last search that ran on it."""

    def __init__(self, engine: Engine, tokens: Tensor) -> None:
        self._engine, self._tokens = engine, tokens[:, None]
        self.batch_size, self.max_length, self.device = engine.batch_size, engine.max_length, engine.device
        self.temperature = engine.temperature
        self._steps: list[tuple[Tensor, ...]] = []

    def logits(self, prefixes: Prefixes) -> Tensor:
        return self._engine.logits(prefixes)

    def is_finished(self, prefixes: Prefixes) -> Tensor:
        return self._engine.is_finished(prefixes)

    def try_to_stagger(self) -> bool:
        return self._engine.try_to_stagger()

    def is_done(self) -> bool:
        return self._engine.is_done()

    def start(self, searches: int, k: int) -> None:
        self._engine.start(searches, k)
        is_fixed = self._engine.has_fixed_shapes
        self._padded = F.pad(self._tokens, (0, -self._tokens.shape[2] % _BUCKET if is_fixed else 0))
        self._steps.clear()

    def run(self, policy: Policy, beam: Nodes) -> tuple[Step, Predictions]:
        step, predictions = self._engine.run(Watching(policy, self._padded), beam)
        assert step.watched is not None
        self._steps.append(
            (step.parents, step.tokens, predictions.rows, step.watched[..., : self._tokens.shape[2]])
        )
        self.vocab_size = self._engine.vocab_size
        return step, predictions

    @property
    def active(self) -> Tensor:
        return self._engine.active

    def along(self, samples: Samples) -> Tensor | None:
        """`[B, k, M, T]`, or None if the rows are not the last beam, as a user's strategy may have it."""
        if not self._steps:
            return None
        parents, tokens, rows, probs = map(torch.stack, zip(*self._steps, strict=True))
        steps, k = torch.arange(samples.tokens.shape[2], device=self.device), parents.shape[2]
        slots = backtrack(parents, torch.arange(k, device=self.device).expand_as(parents[0]))
        order = growing_first(rows.gather(2, slots[:-1]) >= 0)[: len(steps)]
        tokens = tokens.gather(2, slots[1:]).gather(0, order).permute(1, 2, 0)
        is_padding = steps >= samples.lengths[..., None]
        if tokens.shape != samples.tokens.shape or not ((tokens == samples.tokens) | is_padding).all():
            return None
        searches = torch.arange(len(self._tokens), device=self.device)[:, None]
        probs = probs[order, searches, slots.gather(0, order)].permute(1, 2, 3, 0)
        is_unknown = (self._tokens < 0) | (self._tokens >= self.vocab_size)
        return probs.masked_fill(is_padding[:, :, None] | is_unknown[..., None], 0)
