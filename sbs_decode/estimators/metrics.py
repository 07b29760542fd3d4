"""Expected sentence BLEU and chrF, through sacrebleu."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.weights import Method, Weighting
from sbs_decode.extras import import_extra

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

SCORE_RANGE = (0.0, 100.0)
# sacrebleu's class for each metric, and the options that its own sentence-level functions set.
_METRICS = {"bleu": ("BLEU", {"effective_order": True}), "chrf": ("CHRF", {})}

References = Sequence[str | Sequence[str]]
"""For each input, one reference or several."""


class Scores(NamedTuple):
    values: Tensor
    """`[B, k]` float64, from 0 to 100."""
    signature: str


@dataclass(frozen=True)
class ExpectedScore(Estimate):
    signature: str = ""
    """sacrebleu's record of how the sentences were scored."""

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        signatures = {part.signature for part in parts}
        if len(signatures) > 1:
            signatures = {re.sub(r"^nrefs:\w+", "nrefs:var", signature) for signature in signatures}
        if len(signatures) > 1:
            raise InputError(f"these scores were made in different ways: {' and '.join(sorted(signatures))}")
        return replace(super().cat(parts), signature=signatures.pop())


def sentence_scores(
    texts: Sequence[Sequence[str]], references: References, metric: str = "bleu", **options: Any
) -> Scores:
    """Score B lists of k texts. Each distinct pair of text and references is scored once.

    `options` go to sacrebleu's metric, as in `tokenize="zh"`.
    """
    if metric not in _METRICS:
        raise InputError(f"unknown metric {metric!r}: choose from {', '.join(map(repr, _METRICS))}")
    groups = _reference_groups(references, len(texts))
    if any(isinstance(row, str) for row in texts):
        raise InputTypeError("texts must hold a list of texts for each input, as `Samples.texts` returns")
    name, defaults = _METRICS[metric]
    metric_class = getattr(import_extra("sacrebleu"), name)

    @cache
    def scorer(group: tuple[str, ...]) -> Any:
        return metric_class(**defaults | options, references=[[reference] for reference in group])

    @cache
    def score(text: str, group: tuple[str, ...]) -> float:
        # A corpus of one sentence has the sentence's score, and reuses the references' n-grams.
        return scorer(group).corpus_score([text], None).score

    values = [[score(text, group) for text in row] for row, group in zip(texts, groups, strict=True)]
    signature = scorer(groups[0]).get_signature()
    if len(set(map(len, groups))) > 1:
        signature.update("nrefs", "var")
    # A perfect match rounds to just above 100.
    return Scores(torch.tensor(values, dtype=torch.float64).clamp(*SCORE_RANGE), str(signature))


def expected_score(
    samples: Samples,
    texts: Sequence[Sequence[str]],
    references: References,
    metric: str = "bleu",
    *,
    method: Method | None = None,
    level: float = 0.95,
    **options: Any,
) -> ExpectedScore:
    """The expected sentence `"bleu"` or `"chrf"` of each input, given `samples.texts(tokenizer)`."""
    repeats = samples.settings.get("repeats", 1)
    groups = _reference_groups(references, len(samples.log_probs) // repeats)
    scores = sentence_scores(texts, [group for group in groups for _ in range(repeats)], metric, **options)
    estimate = Weighting(samples, method).estimate(scores.values, SCORE_RANGE, level)
    return ExpectedScore(**vars(estimate), signature=scores.signature)


def _reference_groups(references: References, count: int) -> list[tuple[str, ...]]:
    if isinstance(references, str):
        raise InputTypeError("references must be a list with one entry per input, not one string")
    if len(references) != count:
        raise InputError(
            f"got references for {len(references)} inputs, and there are {count}: "
            "pass one string, or one list of strings, per input"
        )
    groups = [(each,) if isinstance(each, str) else tuple(each) for each in references]
    if () in groups:
        raise InputError(f"input {groups.index(())} has no reference")
    return groups
