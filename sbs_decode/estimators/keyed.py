"""Weights for any result, including those whose rows stand for all the draws of a key."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Bounds, Sample, as_values, holds_whole_support, known_bounds
from sbs_decode.estimators.conditional import ConditionalWeighting
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.weights import Method, Weighting


class KeyWeighting:
    """A row has the summed weight of its key's draws, and its value stands for them all."""

    def __init__(self, sample: Sample, draws: Sample, method: Method | None) -> None:
        ranks = draws["key_ranks"]
        self.sample, self.draws, self._ranks = sample, draws, ranks.clamp(min=0)
        self.of_draws = (
            ConditionalWeighting(draws, ranks >= 0, method)
            if is_conditional(sample)
            else Weighting(draws, method)
        )
        self.log_weights = sum_by_key(self.of_draws.log_weights, ranks, sample.valid.shape[1])
        self._recorded = sample.log_weights if method is None else None  # of a file without the draws
        if self._recorded is not None:
            self.log_weights = self._recorded

    def estimate(self, values: Any, bounds: Bounds | None = None, level: float = 0.95) -> Estimate:
        if values is self.sample.lengths:  # they differ within a key, and those of all draws are at hand
            return self.of_draws.estimate(self.draws.lengths, bounds, level)
        values = as_values(values, self.sample.valid, bounds := bounds or known_bounds(values, self.sample))
        inputs = torch.arange(len(values), device=values.device)[:, None]
        estimate = self.of_draws.estimate(values[inputs, self._ranks], bounds, level)
        if self._recorded is not None:
            estimate = replace(estimate, value=torch.einsum("bk,bk...->b...", self._recorded.exp(), values))
        assert estimate.stderr is not None
        is_lone = (self.sample.valid.sum(1) == 1) & ~holds_whole_support(self.draws)
        is_lone = is_lone.reshape(-1, *[1] * (values.ndim - 2))
        return replace(estimate, stderr=estimate.stderr.masked_fill(is_lone, math.inf))


def sum_by_key(logs: Tensor, ranks: Tensor, k: int) -> Tensor:
    """`[B, k]`: the log of the sum over each key's draws."""
    logs, ranks = logs.masked_fill(ranks < 0, -math.inf), ranks.clamp(min=0)
    peaks = (
        logs.new_full((len(logs), k), -math.inf).scatter_reduce(1, ranks, logs, "amax").nan_to_num(neginf=0.0)
    )
    return peaks + torch.zeros_like(peaks).scatter_add(1, ranks, (logs - peaks.gather(1, ranks)).exp()).log()


def weigh(sample: Sample, method: Method | None = None, target: Any = None) -> Weighting | KeyWeighting:
    if target is not None:
        check_is_plain(sample, "`target`")
    if sample.draws is not None:
        return KeyWeighting(sample, sample.draws, method)
    if is_conditional(sample):
        return ConditionalWeighting(sample, sample.valid, method)
    return Weighting(sample, method, target)


def acceptance(sample: Sample) -> Estimate | None:
    draws = sample.draws or sample
    accepted = draws.valid if draws is sample else draws["key_ranks"] >= 0
    return ConditionalWeighting(draws, accepted, None).acceptance() if is_conditional(sample) else None


def is_conditional(sample: Sample) -> bool:
    """Whether the rows are valid sequences only. The draws behind a verifier include those it rejected."""
    settings = sample.settings
    return bool(settings.get("conditional") or (settings.get("accept") and sample.draws is not None))


def check_has_draws(sample: Sample, what: str) -> None:
    if sample.draws and "log_weights" in sample and (sample.log_masses > sample.log_probs + 1e-12).any():
        raise InputError(
            f"{what} needs every sequence that was drawn, and release 0.2.0 wrote only one of those with "
            "the same text: sample again"
        )


def check_is_plain(sample: Sample, what: str) -> None:
    """Refuse what needs the probability of each row under the distribution that the rows follow."""
    if sample.settings.get("conditional"):
        raise InputError(
            f"{what} needs normalised probabilities, and this sample is conditioned on a constraint whose "
            "total probability is only estimated: draw it with `conditional=False`"
        )
    if sample.draws is not None:
        raise InputError(
            f"{what} needs every sequence that was drawn, and this sample holds only those that "
            "`distinct_by` or `accept` kept: use it on `samples.draws`"
        )
