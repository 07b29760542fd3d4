"""Stochastic beam search (Kool, van Hoof and Welling, 2019).

Give every sequence an independent G ~ Gumbel(log p). The k largest are a sample without replacement.
A prefix's G is the largest G below it, so beam search on G finds those k exactly.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.core.vocabulary import NextTokens

Rule = Callable[[Beam, NextTokens], Choice]


def search(beam: Beam, rule: Rule) -> Draw:
    """Grow the beam to the end, letting `rule` choose the survivors of each step."""
    while beam.can_grow:
        next_tokens = beam.next_tokens()
        beam = beam.grow(rule(beam, next_tokens), next_tokens)
        del next_tokens  # or two steps' logits would be alive at once
    return beam.finish()


class LargestGumbels:
    """The rule of stochastic beam search: keep the k nodes with the largest G."""

    def __init__(self, keys: Tensor, k: int) -> None:
        self.nodes = Nodes.roots(keys, k)
        self.threshold = torch.full_like(self.nodes.gumbels[:, 0], -math.inf)
        self.log_pruned_mass = self.threshold.clone()

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        """Descend twice: to the k best blocks of the vocabulary, then to the k best tokens in them."""
        parents, blocks, block_log_probs = self.descend(next_tokens.block_log_probs(beam.rows))
        within_blocks = next_tokens.log_probs_within(beam.rows.gather(1, parents), blocks)
        kept, offsets, log_probs = self.descend(within_blocks)
        tokens = blocks.gather(1, kept) * next_tokens.block_size + offsets
        return Choice(parents.gather(1, kept), tokens, block_log_probs.gather(1, kept) + log_probs)

    def descend(self, child_log_probs: Tensor) -> Choice:
        """Replace the k nodes by the best k of their children `[B, k, n]`."""
        _, k, n = child_log_probs.shape
        children = self.split(child_log_probs)
        best = children.gumbels.flatten(1).topk(k).indices
        self.prune(children.without(best).merged())
        self.nodes = children.gather(best)
        return Choice(best // n, best % n, child_log_probs.flatten(1).gather(1, best))

    def split(self, child_log_probs: Tensor) -> Nodes:
        return self.nodes.split(child_log_probs)

    def prune(self, nodes: Nodes) -> None:
        """What is pruned never returns, so κ and the unsampled mass are collected on the way."""
        self.threshold = torch.maximum(self.threshold, nodes.gumbels.amax(1))
        self.log_pruned_mass = torch.logaddexp(self.log_pruned_mass, nodes.log_probs.logsumexp(1))

    def run(self, beam: Beam) -> Draw:
        draw = search(beam, self)
        return replace(
            draw,
            gumbels=self.nodes.gumbels,
            threshold=self.threshold,
            log_unsampled_mass=self.log_pruned_mass,
        )


def stochastic_beam_search(model: SequenceModel, k: int, seed: Seed = None, repeats: int = 1) -> Draw:
    """Draw k sequences without replacement for each input, in order, `repeats` times independently."""
    beam = Beam.start(model, k, repeats)
    return LargestGumbels(root_keys(seed, model.batch_size, repeats).to(model.device), k).run(beam)
