"""Between searches and `Samples`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from sbs_decode.samples import Samples
from sbs_decode.strategies.rounds.search import Row, Search
from sbs_decode.strategies.rounds.trie import Node

_FILLER = Row((), (), (), False, -math.inf)


class Result(NamedTuple):
    """One input's sample, without the trie that it came from."""

    rows: list[Row]
    threshold: float
    log_unsampled_mass: float


def result_of(search: Search) -> Result:
    taken: defaultdict[Node, set[int]] = defaultdict(set)
    rows = []
    for leaf in search.leaves:
        steps = leaf.node.steps()
        for node, token in steps:
            taken[node].add(token)
        log_probs = [node.known[token] for node, token in steps]
        log_residuals = [node.log_residual(taken[node]) for node, _ in steps]
        rows.append(
            Row([token for _, token in steps], log_probs, log_residuals, leaf.truncated, -leaf.log_time)
        )
    return Result(rows, search.threshold, search.log_unsampled_mass)


def as_samples(results: Sequence[Result], width: int = 1) -> Samples:
    """At least `width` rows for each input, with fillers after its own."""
    width = max(width, *(len(result.rows) for result in results))
    rows = [row for result in results for row in [*result.rows, *[_FILLER] * (width - len(result.rows))]]
    lengths = torch.tensor([len(row.tokens) for row in rows]).view(-1, width)
    is_token = torch.arange(int(lengths.max())) < lengths[..., None]

    def per_token(values: list[Sequence[float]], dtype: torch.dtype = torch.float64) -> torch.Tensor:
        flat = torch.tensor([value for row in values for value in row], dtype=dtype)
        return torch.zeros_like(is_token, dtype=dtype).masked_scatter(is_token, flat)

    def real(values: list[float]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64)

    token_log_probs = per_token([row.log_probs for row in rows])
    log_probs = token_log_probs.sum(-1).masked_fill(lengths == 0, -math.inf)
    return Samples.from_rows(
        tokens=per_token([row.tokens for row in rows], torch.long),
        token_log_probs=token_log_probs,
        token_log_residuals=per_token([row.log_residuals for row in rows]),
        lengths=lengths,
        log_probs=log_probs,
        valid=lengths > 0,
        truncated=torch.tensor([row.truncated for row in rows]).view(-1, width),
        gumbels=real([row.gumbel for row in rows]).view(-1, width),
        threshold=real([result.threshold for result in results]),
        log_unsampled_mass=real([result.log_unsampled_mass for result in results]),
        settings={},
    )


def rows_of(samples: Samples) -> list[list[Row]]:
    """Each input's rows, without its fillers."""
    names = ("lengths", "tokens", "token_log_probs", "token_log_residuals", "truncated", "gumbels")
    return [
        [
            Row(tokens[:length], log_probs[:length], log_residuals[:length], truncated, gumbel)
            for length, tokens, log_probs, log_residuals, truncated, gumbel in zip(*fields, strict=True)
            if length
        ]
        for fields in zip(*(samples[name].tolist() for name in names), strict=True)
    ]
