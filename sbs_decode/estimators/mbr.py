"""Minimum Bayes risk: choose the drawn text with the highest expected utility."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.voting import group_weights, keys_by_input
from sbs_decode.estimators.weights import Method, Sample, Weighting
from sbs_decode.extras import import_extra

Utility = Callable[[list[Any], list[Any]], Any]
"""From candidates and references to a matrix with a row per candidate. Higher is better."""


class Decision(NamedTuple):
    text: Any
    row: int
    """The first of the input's k rows that has this text."""
    expected_utility: float


def pairwise_chrf(candidates: list[str], references: list[str]) -> list[list[float]]:
    return import_extra("fastchrf").pairwise_chrf([candidates], [references])[0]


def minimum_bayes_risk(
    samples: Sample, texts: Any, utility: Utility = pairwise_chrf, method: Method | None = None
) -> list[Decision]:
    """For each input, the text that does best against the model's own distribution.

    `texts` are as from `samples.texts(tokenizer)`, or any hashables that `utility` understands. It is
    called once per input, on the distinct texts.
    """
    if not callable(utility):
        raise InputTypeError(f"utility must be a function of candidates and references, got {utility!r}")
    texts = keys_by_input(texts, samples.valid)
    decisions = []
    groups = group_weights(texts, Weighting(samples, method).log_weights.exp(), samples.valid)
    for rows, weights in zip(texts, groups, strict=True):
        candidates = list(weights)
        utilities = torch.as_tensor(utility(candidates, candidates), dtype=torch.float64, device="cpu")
        if utilities.shape != (len(candidates),) * 2 or not utilities.isfinite().all():
            raise InputError(
                f"utility must return a finite matrix of {len(candidates)} candidates by {len(candidates)} "
                f"references, got shape {list(utilities.shape)}"
            )
        expected, best = (utilities.detach() @ utilities.new_tensor(list(weights.values()))).max(0)
        decisions.append(Decision(candidates[best], rows.index(candidates[best]), float(expected)))
    return decisions
