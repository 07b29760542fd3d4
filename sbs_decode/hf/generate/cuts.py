"""Top-p and min-p, which keep the tokens that transformers' do, without sorting the vocabulary."""

import math

import torch
from torch import Tensor

from sbs_decode.search.devices import float64_device


def min_p(scores: Tensor, share: float) -> Tensor:
    least = scores.detach().amax(1, keepdim=True) + (math.log(share) if share else -math.inf)
    return scores.masked_fill(scores < least, -math.inf)


def top_p(scores: Tensor, mass: float) -> Tensor:
    """Cut the least likely tokens for as long as they add up to at most 1 - `mass`.

    All tokens below (1 - mass) / V are among them, so only the others need sorting.
    """
    probs = scores.detach().softmax(1)
    rows, tokens = (probs >= (1 - mass) / scores.shape[1]).nonzero(as_tuple=True)
    order = scores.detach()[rows, tokens].argsort(stable=True)
    order = order[rows[order].argsort(stable=True)]  # row by row, and in each from the least likely
    rows, tokens = rows[order], tokens[order]

    sums = probs[rows, tokens].to(float64_device(probs.device)).double().cumsum(0)
    before = torch.cat([sums.new_zeros(1), sums])[torch.searchsorted(rows, rows).to(sums.device)]
    tails = probs.index_put_((rows, tokens), probs.new_zeros(())).sum(1)
    is_likeliest = rows.diff(append=rows.new_full((1,), -1)) != 0
    is_kept = ((sums - before).to(probs.dtype).to(probs.device) + tails[rows] > 1 - mass) | is_likeliest

    kept = rows[is_kept], tokens[is_kept]
    result = probs.fill_(-math.inf).index_put_(kept, scores[kept])
    if (is_undefined := tails.isnan()).any():  # so that the search can say why
        result[is_undefined] = scores[is_undefined]
    return result
