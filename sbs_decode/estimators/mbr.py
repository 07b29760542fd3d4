"""Minimum Bayes risk: choose the drawn text with the highest expected utility."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.arguments import Sample
from sbs_decode.estimators.chrf import pairwise_chrf
from sbs_decode.estimators.voting import Groups, answer_shares, keys_by_input
from sbs_decode.estimators.weights import Method

Utility = Callable[[list[Any], list[Any]], Any]
"""From candidates and references to a matrix with a row per candidate. Higher is better."""


class Decision(NamedTuple):
    """What minimum Bayes risk chose for one input."""

    text: Any
    """The chosen text, or None if no row has one."""
    row: int
    """The first of the input's k rows that has this text."""
    expected_utility: float
    """It is optimistic, because it comes from the same rows that chose the text, its own included."""


def minimum_bayes_risk(
    samples: Sample, texts: Any, utility: Utility = pairwise_chrf, method: Method | None = None
) -> list[Decision]:
    """For each input, the text that does best against the model's own distribution.

    Args:
        samples: The sample, whose rows serve both as candidates and as weighted references.
        texts: `samples.texts(tokenizer)`, or any hashables that `utility` understands. A row whose text is
            None is left out on both sides.
        utility: A function from candidates and references to a matrix with a row per candidate, in which
            higher is better. It is called once per input, on the distinct texts. The default is chrF.
        method: The weights, as for `Samples.estimate`.
    """
    if not callable(utility):
        raise InputTypeError(f"utility must be a function of candidates and references, got {utility!r}")
    texts = keys_by_input(texts, samples.valid)
    groups = answer_shares(samples, texts, method)
    return [_decide(rows, shares, utility) for rows, shares in zip(texts, groups, strict=True)]


def _decide(rows: list[Any], shares: Groups, utility: Utility) -> Decision:
    candidates = list(shares)
    if not candidates:
        return Decision(None, 0, math.nan)
    utilities = torch.as_tensor(utility(candidates, candidates), dtype=torch.float64, device="cpu")
    if utilities.shape != (len(candidates),) * 2 or not utilities.isfinite().all():
        raise InputError(
            f"utility must return a finite matrix of {len(candidates)} candidates by {len(candidates)} "
            f"references, got shape {list(utilities.shape)}"
        )
    expected, best = (utilities.detach() @ utilities.new_tensor(list(shares.values()))).max(0)
    return Decision(candidates[best], rows.index(candidates[best]), float(expected))
