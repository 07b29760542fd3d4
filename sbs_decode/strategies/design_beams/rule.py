"""What the design-based beams share: survivors in prefix order, each with an unbiased weight."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.noise import Seed, child_keys, root_keys
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.core.search import search
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.strategies.design_beams.candidates import Candidates, Units

_BLOCKS_PER_CHUNK = 2**17  # searches are drawn a few at a time, which bounds the temporaries


class DesignRule(ABC):
    """Draws each step's survivors from a design, and divides their weights by their marginals."""

    def __init__(self, beam: Beam, keys: Tensor) -> None:
        self.keys = keys
        self.log_inclusion = torch.zeros_like(beam.log_probs)
        """`[B, k]`: the log of the product of each survivor's inclusion probabilities so far."""

    @classmethod
    def run(cls, model: SequenceModel, k: int, seed: Seed, repeats: int) -> Draw:
        beam = Beam.start(model, k, repeats)
        rule = cls(beam, root_keys(seed, model.batch_size, repeats).to(model.device))
        draw = search(beam, rule)
        return replace(draw, log_weights=draw.log_probs - rule.log_inclusion)

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        keys = child_keys(self.keys[:, None], self.keys.new_tensor(beam.depth))
        size = max(1, _BLOCKS_PER_CHUNK // (beam.rows.shape[1] * next_tokens.block_size))
        chunks = (field.split(size) for field in (beam.rows, self.parent_log_weights(beam), keys))
        parts = [self._choose(next_tokens, *chunk) for chunk in zip(*chunks, strict=True)]
        parents, tokens, log_probs, log_marginals = map(torch.cat, zip(*parts, strict=True))
        self.log_inclusion = self.log_inclusion.gather(1, parents) + log_marginals
        return Choice(parents, tokens, log_probs)

    @abstractmethod
    def parent_log_weights(self, beam: Beam) -> Tensor:
        """`[B, k]`: the weight that each place shares out among its children."""

    @abstractmethod
    def draw(self, candidates: Candidates, keys: Tensor) -> tuple[Units, Tensor]:
        """Up to k candidates in a list `[B, n]` with gaps, and their log inclusion probabilities."""

    def _choose(
        self, next_tokens: NextTokens, rows: Tensor, log_weights: Tensor, keys: Tensor
    ) -> tuple[Tensor, ...]:
        candidates = Candidates(rows, log_weights, next_tokens)
        drawn, log_marginals = self.draw(candidates, keys)
        gaps_last = drawn.ids.masked_fill(~drawn.is_present, torch.iinfo(torch.int64).max)
        order = gaps_last.topk(candidates.k, largest=False).indices
        is_gap = ~drawn.is_present.gather(1, order)
        parents, tokens = candidates.places_and_tokens(drawn.ids.gather(1, order))
        log_probs = drawn.log_weights.gather(1, order) - log_weights.gather(1, parents)
        log_marginals = log_marginals.gather(1, order).masked_fill(is_gap, 0)
        return parents, tokens, log_probs.masked_fill(is_gap, -math.inf), log_marginals
