"""What the design-based beams share: survivors in prefix order, each with an unbiased weight."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from sbs_decode.samples import Samples
from sbs_decode.search.beam import beam_search
from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.noise import child_keys
from sbs_decode.search.step import Step
from sbs_decode.search.vocabulary import NextTokens
from sbs_decode.strategies.design_beams.candidates import Candidates, Units

_BLOCKS_PER_CHUNK = 2**17  # searches are drawn a few at a time, which bounds the temporaries


class DesignPolicy(ABC):
    """Draws each step's survivors from a design, and divides their weights by their marginals."""

    def __init__(self, roots: Nodes) -> None:
        self.log_inclusion = torch.zeros_like(roots.log_probs)
        """`[B, k]`: the log of the product of each survivor's inclusion probabilities so far."""

    @classmethod
    def run(cls, engine: Engine, noise_keys: Tensor, k: int) -> Samples:
        """Draw k distinct sequences for each input, in prefix order, with unbiased weights."""
        policy = cls(Nodes.roots(noise_keys.to(engine.device), k))
        samples = Samples.from_tree(beam_search(engine, noise_keys, k, policy))
        return replace(samples, log_weights=samples.log_probs - policy.log_inclusion)

    def __call__(self, beam: Nodes, next_tokens: NextTokens) -> Step:
        noise_keys = child_keys(beam.noise_keys[:, :1], beam.noise_keys.new_tensor(next_tokens.depth))
        # A draw from NaN need not end. The tree reports such a slot.
        rows = next_tokens.rows.where(next_tokens.predictions().largest_logits.isfinite(), -1)
        size = max(1, _BLOCKS_PER_CHUNK // (rows.shape[1] * next_tokens.blocks.size))
        chunks = (field.split(size) for field in (rows, self.parent_log_weights(beam), noise_keys))
        parts = [self._choose(next_tokens, *chunk) for chunk in zip(*chunks, strict=True)]
        parents, tokens, log_probs, log_marginals = map(torch.cat, zip(*parts, strict=True))
        self.log_inclusion = self.log_inclusion.gather(1, parents) + log_marginals
        return Step(beam._replace(log_probs=beam.log_probs.gather(1, parents) + log_probs), parents, tokens)

    @abstractmethod
    def parent_log_weights(self, beam: Nodes) -> Tensor:
        """`[B, k]`: the weight that each slot shares out among its children."""

    @abstractmethod
    def draw(self, candidates: Candidates, noise_keys: Tensor) -> tuple[Units, Tensor]:
        """Up to k candidates in a list `[B, n]` with gaps, and their log inclusion probabilities."""

    def _choose(
        self, next_tokens: NextTokens, rows: Tensor, log_weights: Tensor, noise_keys: Tensor
    ) -> tuple[Tensor, ...]:
        candidates = Candidates(rows, log_weights, next_tokens)
        drawn, log_marginals = self.draw(candidates, noise_keys)
        gaps_last = drawn.ids.masked_fill(~drawn.is_present, torch.iinfo(torch.int64).max)
        order = gaps_last.topk(candidates.k, largest=False).indices
        is_gap = ~drawn.is_present.gather(1, order)
        parents, tokens = candidates.slots_and_tokens(drawn.ids.gather(1, order))
        log_probs = drawn.log_weights.gather(1, order) - log_weights.gather(1, parents)
        log_marginals = log_marginals.gather(1, order).masked_fill(is_gap, 0)
        return parents, tokens, log_probs.masked_fill(is_gap, -math.inf), log_marginals
