"""Minimum Bayes risk: choose the drawn text with the highest expected utility."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.arguments import Sample
from sbs_decode.estimators.metrics import bleu_tokenizer
from sbs_decode.estimators.pairwise import pairwise_bleu, pairwise_chrf
from sbs_decode.estimators.voting import Groups, answer_shares, keys_by_input
from sbs_decode.estimators.weights import Method

Utility = Callable[..., Any]
"""From candidates, references and perhaps the source to a row of utilities for each candidate."""


class Decision(NamedTuple):
    """What minimum Bayes risk chose for one input."""

    text: Any
    """The chosen text, or None if no row has one."""
    row: int
    """The first of the input's k rows that has this text."""
    expected_utility: float
    """It is optimistic, because it comes from the same rows that chose the text, its own included."""


def minimum_bayes_risk(
    samples: Sample,
    texts: Any,
    utility: Utility | Literal["chrf", "bleu"] = "chrf",
    method: Method | None = None,
    *,
    sources: Sequence[Any] | None = None,
    trg_lang: str | None = None,
) -> list[Decision]:
    """For each input, the text that does best against the model's own distribution.

    Args:
        samples: The sample, whose rows serve both as candidates and as weighted references.
        texts: `samples.texts(tokenizer)`, or any hashables that `utility` understands. A row whose text is
            None is left out on both sides.
        utility: `"chrf"`, `"bleu"`, or a function from candidates and references to a matrix with a row per
            candidate, in which higher is better. It is called once per input, on the distinct texts.
        method: The weights, as for `Samples.estimate`.
        sources: One entry per input, which such a function then gets as its third argument.
        trg_lang: The language of the texts, which chooses the tokenizer of `"bleu"`.
    """
    texts = keys_by_input(texts, samples.valid)
    groups = answer_shares(samples, texts, method)
    if not callable(utility):
        if sources is not None:
            raise InputError(f"only a function can read `sources`, and the utility is {utility!r}")
        utility = _named(utility, groups, trg_lang)
    extras = [()] * len(groups) if sources is None else [(each,) for each in _per_sample(sources, samples)]
    return [_decide(*each, utility) for each in zip(texts, groups, extras, strict=True)]


def _named(name: Any, groups: list[Groups], trg_lang: str | None) -> Utility:
    if name == "chrf":
        return lambda texts, _: pairwise_chrf(texts)
    if name == "bleu":
        likeliest: list[Any] = [next(iter(shares), "") for shares in groups]
        tokenize = bleu_tokenizer(likeliest, trg_lang)
        return lambda texts, _: pairwise_bleu(texts, tokenize)
    raise InputTypeError(
        f'utility must be "chrf", "bleu" or a function of candidates and references, got {name!r}'
    )


def _per_sample(sources: Sequence[Any], samples: Sample) -> list[Any]:
    if isinstance(sources, str):
        raise InputTypeError("sources must be a list with one entry per input, not one string")
    count, repeats = len(samples.valid), samples.settings.get("repeats", 1)
    if len(sources) not in (count, count // repeats):
        raise InputError(f"got sources for {len(sources)} inputs, and there are {count // repeats}")
    return [source for source in sources for _ in range(count // len(sources))]


def _decide(rows: list[Any], shares: Groups, extras: tuple[Any, ...], utility: Utility) -> Decision:
    candidates = list(shares)
    if not candidates:
        return Decision(None, 0, math.nan)
    utilities = torch.as_tensor(utility(candidates, candidates, *extras), dtype=torch.float64, device="cpu")
    if utilities.shape != (len(candidates),) * 2 or not utilities.isfinite().all():
        raise InputError(
            f"utility must return a finite matrix of {len(candidates)} candidates by {len(candidates)} "
            f"references, got shape {list(utilities.shape)}"
        )
    expected, best = (utilities.detach() @ utilities.new_tensor(list(shares.values()))).max(0)
    return Decision(candidates[best], rows.index(candidates[best]), float(expected))
