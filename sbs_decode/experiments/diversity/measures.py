"""The diversity and the BLEU of each sentence's k translations."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from sacrebleu import BLEU

from sbs_decode.estimators.metrics import sentence_scores
from sbs_decode.experiments.decoders import Decoder
from sbs_decode.experiments.store import Result

MEASURES = ("diversity", "min_bleu", "mean_bleu", "max_bleu", "truncated")
_ORDERS = (1, 2, 3, 4)


def ngram_diversity(translations: Sequence[Sequence[str]]) -> float:
    """Distinct n-grams over all n-grams, averaged over those n from 1 to 4 that have any."""
    shares = []
    for n in _ORDERS:
        ngrams = [
            each for words in translations for each in zip(*(words[i:] for i in range(n)), strict=False)
        ]
        if ngrams:
            shares.append(len(set(ngrams)) / len(ngrams))
    return fmean(shares or [0])


def measure(results: Sequence[Result], sizes: Sequence[int], tokenize: str) -> dict[Decoder, np.ndarray]:
    """For each point of the grid, its `MEASURES` on each sentence: `[sentences, measures]`."""
    tokenizer = BLEU(tokenize=tokenize).tokenizer
    measures = defaultdict(list)
    for result in results:
        words = [tokenizer(text).split() for text in result["texts"]]
        scores = (
            sentence_scores([result["texts"]], [result["reference"]], tokenize=tokenize).values[0].tolist()
        )
        for search in result["searches"]:
            for k in [search["k"]] if search["method"] == "beam" else sizes:
                outputs = search["outputs"][:k]
                bleu = [scores[output] for output in outputs]
                diversity = ngram_diversity([words[output] for output in outputs])
                truncated = fmean(length == result["length_limit"] for length in search["lengths"][:k])
                point = Decoder(k, *(search.get(name, 0.0) for name in Decoder._fields[1:]))
                measures[point].append((diversity, min(bleu), fmean(bleu), max(bleu), truncated))
    return {point: np.array(measures[point]) for point in sorted(measures)}
