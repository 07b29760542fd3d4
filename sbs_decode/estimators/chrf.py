"""Sentence chrF for all pairs of texts at once, equal to sacrebleu's with its default options.

Two texts match min(a, b) times on an n-gram that they hold a and b times. With one column for each n-gram's
first, second, ... occurrence, that is a dot product, so one matrix product counts the matches of all pairs.
"""

from collections import Counter, defaultdict

import torch
from torch import Tensor

from sbs_decode.estimators.metrics import composed

_ORDERS = range(1, 7)
_BETA = 2
_COLUMNS_AT_ONCE = 4096


def pairwise_chrf(candidates: list[str], references: list[str]) -> Tensor:
    """`[candidates, references]` float64, from 0 to 100."""
    rows = {text: row for row, text in enumerate(dict.fromkeys([*candidates, *references]))}
    texts = ["".join(composed(text).split()) for text in rows]
    lengths = torch.tensor([*map(len, texts)], dtype=torch.float64)
    recall = lengths.new_zeros(len(texts), len(texts))
    for order in _ORDERS:
        recall += _matches(texts, order) / (lengths - order + 1).clamp(min=1)
    precision = recall.T
    # Both are means over the orders that the shorter text is long enough for.
    orders = lengths[:, None].minimum(lengths).clamp(max=len(_ORDERS))
    scores = 100 * (1 + _BETA**2) * precision * recall / (_BETA**2 * precision + recall) / orders
    return scores.nan_to_num(0)[[rows[text] for text in candidates]][:, [rows[text] for text in references]]


def _matches(texts: list[str], order: int) -> Tensor:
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
