"""Expected sentence BLEU, chrF and TER, through sacrebleu."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from sbs_decode.errors import InputError, InputTypeError, MissingExtraError
from sbs_decode.estimators.arguments import Sample, as_values
from sbs_decode.estimators.comparison import Difference
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.keyed import weigh
from sbs_decode.estimators.score_controls import Scores, follows_references, score_corrections
from sbs_decode.estimators.weights import Method, Weighting
from sbs_decode.extras import import_extra
from sbs_decode.text.strings import composed

SCORE_RANGE = (0.0, 100.0)
# sacrebleu's class for each metric, and the options that its own sentence-level functions set.
_METRICS = {"bleu": ("BLEU", {"effective_order": True}), "chrf": ("CHRF", {}), "ter": ("TER", {})}

# The languages that sacrebleu's default tokenizer, 13a, cannot split into words: codes and English names.
_LANGUAGES_BY_TOKENIZER = {
    "zh": "zh zho chi cmn yue wuu lzh chinese mandarin cantonese",
    "ja-mecab": "ja jpn japanese",
    "ko-mecab": "ko kor korean",
    "char": "th tha thai lo lao km khm khmer my mya burmese shn shan bo bod tibetan dz dzo dzongkha",
}
# Their scripts. Unicode's line-break class SA holds Thai, Lao, Khmer, Myanmar and their kin.
_UNSPLIT = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Tibetan}\p{Yi}\p{Line_Break=SA}]"

References = Sequence[str | Sequence[str | None]]
"""For each input, one reference or several. Among several, None and blank strings are padding."""


class UnsplitTextError(InputError):
    """BLEU was asked for on a script that its default tokenizer cannot split into words."""

    def __init__(self, input_index: int) -> None:
        super().__init__(input_index)
        self.input_index = input_index

    def __str__(self) -> str:
        return (
            f"the reference of input {self.input_index} is in a script that BLEU's default tokenizer cannot "
            'split into words: name its language, as in trg_lang="zh", or a tokenizer, as in tokenize="char"'
        )


@dataclass(frozen=True, repr=False)
class ExpectedScore(Estimate):
    signature: str = ""
    """sacrebleu's record of how the sentences were scored."""
    has_control_variate: bool = False

    def __sub__(self, other: Estimate) -> Difference:
        if isinstance(other, ExpectedScore) and other.signature != self.signature:
            raise InputError(
                f"these scores were made in different ways: {self.signature} and {other.signature}"
            )
        return super().__sub__(other)


def bleu_tokenizer(references: References, trg_lang: str | None = None, tokenize: str | None = None) -> str:
    """The name of the sacrebleu tokenizer for these references, once it is known to suit them and to load.

    It is `tokenize` if that is given, and otherwise follows `trg_lang`, which may be written as any model
    does: "zh", "zh_CN", "zho_Hans" or "Chinese".
    """
    bleu = import_extra("sacrebleu").BLEU
    tokenize = tokenize or _tokenizer_of(trg_lang)
    if tokenize is None:
        groups = reference_groups(references, len(references))
        unsplit = [index for index, group in enumerate(groups) if any(map(_is_unsplit, group))]
        # Under a named language, a few such lines are quotations.
        if len(unsplit) > (len(groups) // 2 if trg_lang else 0):
            raise UnsplitTextError(unsplit[0])
        return bleu.TOKENIZER_DEFAULT
    if tokenize not in bleu.TOKENIZERS:
        raise InputError(f"unknown tokenizer {tokenize!r}: choose from {', '.join(bleu.TOKENIZERS)}")
    try:
        bleu(tokenize=tokenize)
    except (ImportError, RuntimeError) as error:  # sacrebleu's message names the package to install
        advice = " ".join(str(error).split())
        raise MissingExtraError(f"BLEU's tokenizer {tokenize} cannot be loaded: {advice}") from error
    return tokenize


def sentence_scores(
    texts: Sequence[Sequence[str]],
    references: References,
    metric: str = "bleu",
    *,
    trg_lang: str | None = None,
    **options: Any,
) -> Scores:
    """Score B lists of k texts. Each distinct pair of text and references is scored once.

    `trg_lang` chooses BLEU's tokenizer, and chrF needs none. `options` go to sacrebleu's metric.
    """
    if metric not in _METRICS:
        raise InputError(f"unknown metric {metric!r}: choose from {', '.join(map(repr, _METRICS))}")
    groups = reference_groups(references, len(texts))
    if any(isinstance(row, str) for row in texts):
        raise InputTypeError("texts must hold a list of texts for each input, as `Samples.texts` returns")
    name, defaults = _METRICS[metric]
    if metric == "bleu":
        options["tokenize"] = bleu_tokenizer(groups, trg_lang, options.get("tokenize"))
    metric_class = getattr(import_extra("sacrebleu"), name)

    @cache
    def scorer(group: tuple[str, ...]) -> Any:
        return metric_class(**defaults | options, references=[[reference] for reference in group])

    @cache
    def score(text: str, group: tuple[str, ...]) -> list[float]:
        # A corpus of one sentence has the sentence's score, and reuses the references' n-grams.
        found = scorer(group).corpus_score([composed(text)], None)
        return [found.score, *(found.counts if metric == "bleu" else [0] * getattr(found, "char_order", 0))]

    def units(text: str) -> list[str]:
        return scorer(groups[0]).tokenizer(text).split() if metric == "bleu" else [*"".join(text.split())]

    rows = [[score(text, group) for text in row] for row, group in zip(texts, groups, strict=True)]
    found = torch.tensor(rows, dtype=torch.float64)
    signature = scorer(groups[0]).get_signature()
    if len(set(map(len, groups))) > 1:
        signature.update("nrefs", "var")
    # A perfect match rounds to just above 100.
    return Scores(found[..., 0].clamp(*_range(metric)), str(signature), metric, found[..., 1:], units)


def expected_score(
    samples: Sample,
    texts: Sequence[Sequence[str]],
    references: References,
    metric: str = "bleu",
    *,
    trg_lang: str | None = None,
    method: Method | None = None,
    level: float = 0.95,
    **options: Any,
) -> ExpectedScore:
    """The expected sentence `"bleu"`, `"chrf"` or `"ter"` of each input, given `samples.texts(tokenizer)`.

    `trg_lang`, the language of the references, chooses BLEU's tokenizer. `options` go to sacrebleu.
    If the sample was drawn with these `references`, BLEU and chrF subtract a control variate by default.
    """
    # A selection of the samples need not hold each input's repeats, and so has references for each sample.
    repeats = 1 if len(references) == len(samples.log_probs) else samples.settings.get("repeats", 1)
    groups = reference_groups(references, len(samples.log_probs) // repeats)
    groups = [group for group in groups for _ in range(repeats)]
    scores = sentence_scores(texts, groups, metric, trg_lang=trg_lang, **options)
    weighting = weigh(samples, method)
    estimate = weighting.estimate(scores.values, _range(metric), level)
    is_controlled = method is None and metric != "ter" and follows_references(samples, groups)
    if is_controlled:
        assert isinstance(weighting, Weighting)
        values = as_values(scores.values, samples.valid)
        shift, luck = score_corrections(weighting, groups, scores._replace(values=values.cpu()))
        estimate = weighting.corrected(estimate, shift, values - luck)
    return ExpectedScore(**vars(estimate), signature=scores.signature, has_control_variate=is_controlled)


def reference_groups(references: References, count: int) -> list[tuple[str, ...]]:
    if isinstance(references, str):
        raise InputTypeError("references must be a list with one entry per input, not one string")
    if len(references) != count:
        raise InputError(
            f"got references for {len(references)} inputs, and there are {count}: "
            "pass one string, or one list of strings, per input"
        )
    groups = []
    for index, each in enumerate(references):
        several = each if isinstance(each, Iterable) and not isinstance(each, str) else [each]
        given = [composed(text) for text in several if text is not None]
        if not given:
            raise InputError(f"input {index} has no reference")
        # sacrebleu would count a blank as a reference of length 0, which lifts the brevity penalty.
        groups.append(tuple(text for text in given if text.strip()) or ("",))
    return groups


def _range(metric: str) -> tuple[float, float]:
    return (0.0, math.inf) if metric == "ter" else SCORE_RANGE  # an output can need any number of edits


def _tokenizer_of(language: str | None) -> str | None:
    """The tokenizer of a language that needs its own."""
    words = re.findall("[a-z]+", (language or "").lower())
    for tokenizer, languages in _LANGUAGES_BY_TOKENIZER.items():
        if words and words[0] in languages.split():
            return tokenizer
    return None


def _is_unsplit(text: str) -> bool:
    """Whether the characters of such scripts outnumber the other words."""
    rest, characters = import_extra("regex").subn(_UNSPLIT, " ", text)
    return characters > len(re.findall(r"[^\W\d]+", rest))
