"""The result of sampling."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.core.beam import Draw
from sbs_decode.core.checks import check_count
from sbs_decode.core.trail import Trail
from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.reinforce import reinforce_coefficients
from sbs_decode.estimators.voting import answer_entropy, group_weights
from sbs_decode.estimators.weights import UNBOUNDED, Method, Weighting, refuse_own_weights
from sbs_decode.text.decoding import TextDecoder


@dataclass
class Samples(ModelOutput):
    """k distinct sequences for each of B inputs, in the order drawn by stochastic beam search.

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
    trail: Trail | None = None
    """The search's own record, from which `extend` goes on."""
    settings: dict[str, Any] = None  # type: ignore[assignment]
    """The strategy, the seed and the generation settings in force."""
    inputs_digest: str | None = None
    """By which `extend` knows the inputs again."""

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
        fields: dict[str, Any] = vars(draw) | {"tokens": tokens, "settings": settings or {}}
        return cls(sequences=sequences, sequences_scores=draw.log_probs.flatten(), **fields)

    def weights(self, method: Method | None = None, *, target: Any = None) -> Tensor:
        """`[B, k]` float64: Σ weight·f estimates the expectation of f. Arguments are as for `estimate`."""
        return Weighting(self, method, target).log_weights.exp()

    def estimate(
        self,
        values: Any,
        method: Method | None = None,
        *,
        bounds: tuple[float, float] = UNBOUNDED,
        level: float = 0.95,
        target: Any = None,
    ) -> Estimate:
        """The expectation of a function of the sequence, for each input.

        Args:
            values: The function on each row: `[B, k]`, flat `[B * k]`, or `[B, k, ...]` for vectors.
            method: `"unordered_set"` is unbiased and its weights sum to 1. `"importance"` is unbiased and
                noisier, and `"normalized"` divides it by the sum of its weights. The default is the
                first, or the strategy's own weights if it has them.
            bounds: The range of the function over all sequences. The interval is far safer with it.
            level: The confidence level of the interval.
            target: The rows' log-probabilities under another distribution, to estimate under that one.
        """
        return Weighting(self, method, target).estimate(values, bounds, level)

    def entropy(
        self,
        method: Method | None = None,
        *,
        estimator: Literal["stepwise", "surprisal"] = "stepwise",
        level: float = 0.95,
    ) -> Estimate:
        """The entropy of the distribution over sequences, in nats.

        `"surprisal"` is the paper's mean of -log p. `"stepwise"` has the same expectation: it adds up the
        exact entropy of each step along the sequence.
        """
        if estimator not in ("stepwise", "surprisal"):
            raise InputError(f"unknown estimator {estimator!r}: choose from 'stepwise', 'surprisal'")
        values = self.token_entropies.sum(-1) if estimator == "stepwise" else -self.log_probs
        return self.estimate(values.clamp(min=0), method, bounds=(0, UNBOUNDED[1]), level=level)

    def group(self, keys: Any, method: Method | None = None) -> list[dict[Hashable, float]]:
        """For each input, the summed weight of each key, heaviest first.

        `keys` holds one hashable per row, such as its text or final answer: B lists of k, or B * k flat.
        """
        return group_weights(keys, self.weights(method), self.valid)

    def vote(self, keys: Any, method: Method | None = None) -> list[Hashable]:
        """For each input, the key with the most weight. A tie goes to the one drawn first."""
        return [next(iter(groups)) for groups in self.group(keys, method)]

    def answer_entropy(self, keys: Any, method: Method | None = None) -> Tensor:
        """`[B]`: the entropy of the keys' weights in nats. It is too low while keys remain unseen."""
        return answer_entropy(self.group(keys, method)).to(self.log_probs.device)

    def reinforce_coefficients(self, rewards: Any, method: Method | None = None) -> Tensor:
        """`[B, k]`: c such that Σ c·∇log p estimates the gradient of the expected reward without bias."""
        return reinforce_coefficients(self, rewards, method)

    def head(self, count: int) -> Samples:
        """The first `count` rows: what asking for that many would have returned."""
        if self.gumbels is None or self.threshold is None or self.log_unsampled_mass is None:
            raise refuse_own_weights("`head`")
        check_count("count", count)
        batch_size, k, longest = self.tokens.shape
        if count > k:
            raise InputError(f"cannot take {count} rows from a sample of {k}")
        length = int(self.lengths[:, :count].max())
        width = self.sequences.shape[1] - longest + length
        per_token = ("tokens", "token_log_probs", "token_entropies")
        per_row = ("lengths", "log_probs", "valid", "truncated", "gumbels")
        return Samples(
            sequences=self.sequences.unflatten(0, (batch_size, k))[:, :count, :width].flatten(0, 1),
            sequences_scores=self.log_probs[:, :count].flatten(),
            **{name: self[name][:, :count, :length] for name in per_token},
            **{name: self[name][:, :count] for name in per_row},
            threshold=self.gumbels[:, count] if count < k else self.threshold,
            log_unsampled_mass=self.log_unsampled_mass.logaddexp(self.log_probs[:, count:].logsumexp(1)),
            settings=dict(self.settings),
            inputs_digest=self.inputs_digest,
        )

    def texts(self, tokenizer: Any) -> list[list[str]]:
        """B lists of k texts, each what its row adds to the prompt's text. A filler's is empty.

        BOS, EOS, padding and language tags are dropped. Other special tokens, such as item ids, are kept.
        """
        _, k, longest = self.tokens.shape
        prompts = self.sequences[::k, : self.sequences.shape[1] - longest].tolist()
        decoder = TextDecoder(tokenizer, self.settings)
        texts = {prompt: decoder.after(prompt) for prompt in set(map(tuple, prompts))}
        inputs = zip(map(tuple, prompts), self.tokens.tolist(), self.lengths.tolist(), strict=True)
        return [
            [texts[prompt](tuple(ids[:length])) for ids, length in zip(rows, lengths, strict=True)]
            for prompt, rows, lengths in inputs
        ]
