"""Sentence chrF and BLEU for all pairs of texts at once, equal to sacrebleu's with its defaults.

Two texts match min(a, b) times on an n-gram that they hold a and b times. With one column for each n-gram's
first, second, ... occurrence, that is a dot product, so one matrix product counts the matches of all pairs.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from sbs_decode.extras import import_extra
from sbs_decode.text.strings import composed

_ORDERS, _BLEU_ORDERS = range(1, 7), range(1, 5)
_BETA = 2
_COLUMNS_AT_ONCE = 4096


def pairwise_chrf(outputs: list[str]) -> Tensor:
    """`[candidates, references]` float64, from 0 to 100, with the outputs as both."""
    texts = ["".join(composed(text).split()) for text in outputs]
    lengths = torch.tensor([*map(len, texts)], dtype=torch.float64)
    recall = lengths.new_zeros(len(texts), len(texts))
    for order in _ORDERS:
        recall += _matches(texts, order) / (lengths - order + 1).clamp(min=1)
    precision = recall.T
    # Both are means over the orders that the shorter text is long enough for.
    orders = lengths[:, None].minimum(lengths).clamp(max=len(_ORDERS))
    scores = 100 * (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall) / orders
    return scores.nan_to_num(0)


def pairwise_bleu(outputs: list[str], tokenize: str = "13a") -> Tensor:
    tokenizer = import_extra("sacrebleu").BLEU(tokenize=tokenize).tokenizer
    texts = [tuple(tokenizer(composed(text).rstrip()).split()) for text in outputs]
    lengths = torch.tensor([*map(len, texts)], dtype=torch.float64)[:, None]
    matches = torch.stack([_matches(texts, order) for order in _BLEU_ORDERS])
    totals = torch.stack([lengths - order + 1 for order in _BLEU_ORDERS])
    # The n-th order with no match counts 2^-n of one, and those that the candidate is too short for drop out.
    smoothed = matches.where(matches > 0, 0.5 ** (matches == 0).cumsum(0))
    log_precision = (smoothed / totals).log().where(totals > 0, 0).sum(0) / (totals > 0).sum(0)
    scores = 100 * (log_precision + (1 - lengths.T / lengths).clamp(max=0)).exp()
    return scores.where(matches[0] > 0, 0)


def _matches(texts: Sequence[str | tuple[str, ...]], order: int) -> Tensor:
    """`[texts, texts]`: how many n-grams each pair has in common."""
    holders = defaultdict(list)
    for row, text in enumerate(texts):
        ngrams = Counter(text[start : start + order] for start in range(len(text) - order + 1))
        for ngram, count in ngrams.items():
            for occurrence in range(count):
                holders[ngram, occurrence].append(row)
    shared = [rows for rows in holders.values() if len(rows) > 1]  # the others add only to the diagonal
    matches = torch.zeros(len(texts), len(texts), dtype=torch.float64)
    for start in range(0, len(shared), _COLUMNS_AT_ONCE):
        columns = shared[start : start + _COLUMNS_AT_ONCE]
        holds = matches.new_zeros(len(columns) * len(texts))
        holds[[column * len(texts) + row for column, rows in enumerate(columns) for row in rows]] = 1
        holds = holds.view(len(columns), len(texts))
        matches.addmm_(holds.T, holds)
    return matches.diagonal_scatter(matches.new_tensor([max(0, len(text) - order + 1) for text in texts]))
