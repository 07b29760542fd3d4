"""The result of sampling."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.beam import Draw


@dataclass
class Samples(ModelOutput):
    """k distinct sequences for each of B inputs, in the order drawn.

    When an input has fewer than k sequences, filler rows follow them. A filler is not `valid`, holds no
    generated token and has log-probability -inf.
    """

    sequences: Tensor
    """`[B * k, L]`, as `generate` lays them out."""
    sequences_scores: Tensor = None  # type: ignore[assignment]
    """`[B * k]`: `log_probs`, flat."""
    tokens: Tensor = None  # type: ignore[assignment]
    """`[B, k, T]`: the generated part, padded."""
    token_log_probs: Tensor = None  # type: ignore[assignment]
    """`[B, k, T]`, with 0 for padding."""
    token_entropies: Tensor = None  # type: ignore[assignment]
    """`[B, k, T]`: the entropy of the distribution that each token was drawn from, with 0 for padding."""
    lengths: Tensor = None  # type: ignore[assignment]
    """`[B, k]`: the number of generated tokens, the EOS included."""
    log_probs: Tensor = None  # type: ignore[assignment]
    """`[B, k]` float64, under the distribution that was sampled."""
    valid: Tensor = None  # type: ignore[assignment]
    """`[B, k]`: False for fillers."""
    truncated: Tensor = None  # type: ignore[assignment]
    """`[B, k]`: ended by the length limit."""
    gumbels: Tensor | None = None
    """`[B, k]` float64: the perturbed log-probabilities, descending."""
    threshold: Tensor | None = None
    """`[B]` float64: κ, the (k+1)-th largest Gumbel, or -inf when nothing is left."""
    log_unsampled_mass: Tensor | None = None
    """`[B]` float64: the log of the total probability of the sequences that were not drawn."""
    log_weights: Tensor | None = None
    """`[B, k]` float64: set in place of the last three by strategies that weight their own draws."""
    settings: dict[str, Any] = None  # type: ignore[assignment]
    """The strategy, the seed and the generation settings in force."""

    @classmethod
    def from_draw(
        cls,
        draw: Draw,
        prompts: Tensor | None = None,
        pad_token_id: int = 0,
        settings: dict[str, Any] | None = None,
    ) -> Samples:
        """Wrap the result of a search, putting `prompts` `[B, P]` in front of its sequences."""
        _, k, longest = draw.tokens.shape
        is_padding = torch.arange(longest, device=draw.lengths.device) >= draw.lengths[..., None]
        tokens = draw.tokens.masked_fill(is_padding, pad_token_id)
        sequences = tokens.flatten(0, 1)
        if prompts is not None:
            sequences = torch.cat([prompts.repeat_interleave(k, 0), sequences.to(prompts.device)], 1)
        fields = vars(draw) | {"tokens": tokens, "settings": settings or {}}
        return cls(sequences=sequences, sequences_scores=draw.log_probs.flatten(), **fields)
