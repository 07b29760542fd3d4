"""The decoders that stochastic beam search is compared with, as rules for the same search loop."""

from dataclasses import replace

import torch
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice
from sbs_decode.core.search import LargestGumbels
from sbs_decode.core.vocabulary import NextTokens


def likeliest_prefixes(beam: Beam, next_tokens: NextTokens) -> Choice:
    """Beam search without length normalisation. A finished sequence keeps its place."""
    k = beam.rows.shape[1]
    # Each of the k best children lies in one of the k blocks with the best peaks.
    peaks = beam.log_probs[..., None] + next_tokens.peak_log_probs(beam.rows)
    parents, blocks = _largest(peaks, k)
    log_probs = _block_tokens(next_tokens, beam.rows.gather(1, parents), blocks)
    kept, offsets = _largest(beam.log_probs.gather(1, parents)[..., None] + log_probs, k)
    return Choice(
        parents.gather(1, kept),
        blocks.gather(1, kept) * next_tokens.block_size + offsets,
        log_probs.flatten(1).gather(1, kept * next_tokens.block_size + offsets),
    )


class HammingGroups:
    """Diverse Beam Search (Vijayakumar et al., 2018) with k groups of one sequence.

    The groups choose in turn. Each takes its likeliest token, after subtracting `penalty` from a token's
    log-probability for every earlier group that chose it at this step.
    """

    def __init__(self, penalty: float) -> None:
        self.penalty = penalty

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        parents = _own_places(beam)
        rows = beam.rows.gather(1, parents)
        k = rows.shape[1]
        # At most k - 1 tokens are penalised, so a group's choice is among its k likeliest.
        distinct_rows, inverse = rows.unique(return_inverse=True)
        tokens, log_probs = (each[inverse] for each in _likeliest_tokens(next_tokens, distinct_rows, k))

        scores, picks = log_probs.clone(), []
        for group in range(k):
            picks.append(scores[:, group].argmax(-1, keepdim=True))
            taken = tokens[:, group].gather(1, picks[-1]).masked_fill(rows[:, group, None] < 0, -1)
            scores.sub_((tokens == taken[..., None]).double(), alpha=self.penalty)
        chosen = torch.stack(picks, 1)
        return Choice(parents, tokens.gather(2, chosen)[..., 0], log_probs.gather(2, chosen)[..., 0])


class IndependentDraws:
    """Ordinary sampling: each of the k places is a stochastic beam of its own, of width one."""

    def __init__(self, keys: Tensor) -> None:
        self.draw_one = LargestGumbels(keys, 1)

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        parents = _own_places(beam)
        choice = self.draw_one(replace(beam, rows=beam.rows.gather(1, parents).view(-1, 1)), next_tokens)
        return Choice(parents, choice.tokens.view_as(parents), choice.log_probs.view_as(parents))


def _own_places(beam: Beam) -> Tensor:
    """Parents under which each place continues itself. At the start, only the first holds a prefix."""
    places = torch.arange(beam.rows.shape[1], device=beam.rows.device).expand_as(beam.rows)
    return places * (beam.depth > 0)


def _likeliest_tokens(next_tokens: NextTokens, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` likeliest tokens after each of `rows`, and their log-probabilities."""
    peaks = next_tokens.peak_log_probs(rows)
    blocks = peaks.topk(min(count, peaks.shape[1])).indices
    log_probs = _block_tokens(next_tokens, rows[:, None].expand_as(blocks), blocks)
    kept, offsets = _largest(log_probs, min(count, next_tokens.vocab_size))
    tokens = blocks.gather(1, kept) * next_tokens.block_size + offsets
    return tokens, log_probs.flatten(1).gather(1, kept * next_tokens.block_size + offsets)


def _block_tokens(next_tokens: NextTokens, rows: Tensor, blocks: Tensor) -> Tensor:
    """log p(token | prefix) for the tokens of each block, `[..., block_size]`."""
    block_log_probs = next_tokens.block_log_probs(rows).gather(-1, blocks[..., None])
    return block_log_probs + next_tokens.log_probs_within(rows, blocks)


def _largest(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where the largest of `[B, m, n]` scores lie, as indices into m and into n."""
    best = scores.flatten(1).topk(count).indices
    return best // scores.shape[2], best % scores.shape[2]
