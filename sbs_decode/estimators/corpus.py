"""Corpus BLEU and chrF of a model's outputs: sacrebleu's score of the expected counts of n-grams."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sbs_decode.extras import import_extra
from sbs_decode.text.strings import composed

_LENGTH_SCALE = 2**20  # sacrebleu rounds BLEU's two lengths down, and uses only their ratio
_STEP = 1e-4


class CorpusMetric:
    """sacrebleu offers chrF's counts only through the private methods that its own significance tests use."""

    def __init__(self, metric: str, **options: Any) -> None:
        self._is_bleu = metric == "bleu"
        self._scorer = getattr(import_extra("sacrebleu"), metric.upper())(**options)

    def expected_counts(self, texts: Sequence[str], weights: Tensor, references: Sequence[str]) -> Tensor:
        """`[C]`, for the outputs of one input."""
        streams = [[reference] * len(texts) for reference in references]
        counts = self._scorer._extract_corpus_statistics([*map(composed, texts)], streams)
        return weights @ weights.new_tensor(counts)

    def score(self, counts: Tensor) -> float:
        values = counts.tolist()
        if self._is_bleu:
            values[:2] = (round(length * _LENGTH_SCALE) for length in values[:2])
        return float(self._scorer._compute_score_from_stats(values).score)

    def linearized(self, counts: Tensor) -> Tensor:
        """`[B]` from `[B, C]`: values whose mean is the corpus's score, and varies as that does."""
        total, shares = counts.sum(0), (counts / counts.mean(0) - 1).nan_to_num(0)
        steps = _STEP * total.diag()
        slopes = [(self.score(total + step) - self.score(total - step)) / (2 * _STEP) for step in steps]
        return self.score(total) + shares @ counts.new_tensor(slopes)
