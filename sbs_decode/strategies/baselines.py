"""The decoders that stochastic beam search is compared with."""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import accumulate
from random import Random

import torch
from torch import Tensor

from sbs_decode.search.beam import select
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.step import Policy, Step
from sbs_decode.search.vocabulary import NextTokens


def likeliest_prefixes(beam: Nodes, next_tokens: NextTokens, k: int | None = None) -> Step:
    """Beam search without length normalisation. A finished sequence keeps its slot."""

    def by_peak(nodes: Nodes, block_log_probs: Tensor) -> Nodes:
        # Each of the k best children lies in one of the k blocks with the best peaks.
        peaks = nodes.log_probs[..., None] + next_tokens.peak_log_probs(next_tokens.rows)
        return _by_probability(nodes, block_log_probs)._replace(gumbels=peaks)

    return select(beam, next_tokens, k, splits=(by_peak, _by_probability))


def hamming_groups(penalties: Tensor) -> Policy:
    """Diverse Beam Search (Vijayakumar et al., 2018) with k groups of one sequence.

    The groups choose in turn. Each takes its likeliest token, after subtracting its search's penalty from a
    token's log-probability for every earlier group that chose it at this step.
    """

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        rows, k = next_tokens.rows, next_tokens.rows.shape[1]
        # Each slot continues itself. At the start, only the first holds a prefix.
        parents = torch.arange(k, device=rows.device).expand_as(rows) * (next_tokens.depth > 0)
        rows = rows.gather(1, parents)
        # At most k - 1 tokens are penalised, so a group's choice is among its k likeliest.
        distinct_rows, inverse = rows.unique(return_inverse=True)
        likeliest = likeliest_prefixes(
            Nodes.roots(distinct_rows, 1), next_tokens.for_rows(distinct_rows[:, None]), k
        )
        tokens, log_probs = likeliest.tokens[inverse], likeliest.nodes.log_probs[inverse]

        scores, picks = log_probs.clone(), []
        for group in range(k):
            picks.append(scores[:, group].argmax(-1, keepdim=True))
            taken = tokens[:, group].gather(1, picks[-1]).masked_fill(rows[:, group, None] < 0, -1)
            scores -= (tokens == taken[..., None]) * penalties[:, None, None]
        chosen = torch.stack(picks, 1)
        totals = beam.log_probs.gather(1, parents) + log_probs.gather(2, chosen)[..., 0]
        return Step(Nodes(totals, totals, beam.noise_keys), parents, tokens.gather(2, chosen)[..., 0])

    return policy


def with_replacement(log_probs: Sequence[float], k: int, random: Random) -> list[int]:
    """k independent draws, as indices into the rows of a stochastic beam of width k. They need no model.

    A draw repeats each earlier sequence with that sequence's probability. Otherwise it is a draw from all
    the others, which is what the beam's next row is.
    """
    totals, draws, seen = list(accumulate(map(math.exp, log_probs))), [], 0
    for _ in range(k):
        draws.append(bisect(totals, random.random(), hi=min(seen, len(totals) - 1)))
        seen = max(seen, draws[-1] + 1)
    return draws


def _by_probability(nodes: Nodes, child_log_probs: Tensor) -> Nodes:
    log_probs = nodes.log_probs[..., None] + child_log_probs
    return Nodes(log_probs, log_probs, nodes.noise_keys[..., None].expand_as(log_probs))
