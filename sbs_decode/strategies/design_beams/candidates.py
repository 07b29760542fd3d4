"""A step's k·V candidates, split into a short list of heavy ones and the light rest.

The light ones are known only by their total in each block of the vocabulary. That is enough to find the
one at any point of their cumulative weight, by opening a single block.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.designs import log_inclusion_probabilities
from sbs_decode.designs.numerics import FLOOR
from sbs_decode.search.vocabulary import NextTokens

_PEAK_ROUNDING = 1e-3  # a block's peak comes from a float32 sum, and its tokens from a float64 one


class Units(NamedTuple):
    """Candidates `[B, n]`. A log-weight of -inf marks a gap in the list."""

    ids: Tensor
    """Numbered in prefix order: by slot in the beam, then by token."""
    log_weights: Tensor

    def where(self, kept: Tensor) -> Units:
        return Units(self.ids, self.log_weights.masked_fill(~kept, -math.inf))

    def join(self, other: Units) -> Units:
        return Units(*(torch.cat(pair, 1) for pair in zip(self, other, strict=True)))

    @property
    def is_present(self) -> Tensor:
        return self.log_weights > -math.inf


class Candidates:
    """Every extension of B beams `[B, k]`, weighing its parent's weight times p(token | parent)."""

    def __init__(self, rows: Tensor, log_weights: Tensor, next_tokens: NextTokens) -> None:
        self.rows, self.next_tokens = rows, next_tokens
        self.k = rows.shape[1]
        self.log_masses = (log_weights[..., None] + next_tokens.block_log_probs(rows)).flatten(1)
        self.log_peaks = (log_weights[..., None] + next_tokens.peak_log_probs(rows)).flatten(1)
        self.blocks_per_slot = self.log_masses.shape[1] // self.k

    def open(self, blocks: Tensor) -> Tensor:
        """The log-weights `[B, n, block_size]` in blocks `[B, n]`, which are numbered through all slots."""
        rows = self.rows.gather(1, blocks // self.blocks_per_slot)
        _, within = self.next_tokens.within(rows, blocks % self.blocks_per_slot)
        return within.add_(self.log_masses.gather(1, blocks)[..., None])

    def slots_and_tokens(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        width = self.blocks_per_slot * self.next_tokens.blocks.size
        return ids // width, (ids % width).clamp(max=self.next_tokens.blocks.vocab_size - 1)


class Split:
    """Candidates parted at a cutoff: `fraction` of the weight that a sample of `size` takes for certain."""

    def __init__(self, candidates: Candidates, size: int, fraction: float = 1.0) -> None:
        self._candidates = candidates
        k, block_size = candidates.k, candidates.next_tokens.blocks.size

        # Taking each block for one unit can only lower the cutoff, so no heavy candidate stays unopened.
        lowest = _log_certain_weight(candidates.log_masses, size) + math.log(fraction) - _PEAK_ROUNDING
        self.opened_blocks = _at_least(candidates.log_peaks, lowest, math.ceil(k / block_size)).indices
        opened = candidates.open(self.opened_blocks)
        closed = candidates.log_masses.scatter(1, self.opened_blocks, -math.inf)
        log_certain = _log_certain_weight(opened.flatten(1), size, closed.logsumexp(1, keepdim=True))
        self.log_cutoff = log_certain + math.log(fraction)
        """`[B, 1]`"""

        log_weights, found = _at_least(opened.flatten(1), self.log_cutoff, k)
        ids = self.opened_blocks.gather(1, found // block_size) * block_size + found % block_size
        self.heavy = Units(ids, log_weights).where(log_weights >= self.log_cutoff)
        """The candidates from the cutoff up, heaviest first, in a list of k or more."""
        self.opened_light = self._light_weights(opened)
        """`[B, opened blocks, block_size]`. Light weights are multiples of the cutoff."""
        self._light_masses = closed.sub_(self.log_cutoff).exp_()
        self._light_masses.scatter_(1, self.opened_blocks, self.opened_light.sum(-1))
        self.light_total = self._light_masses.sum(1, keepdim=True)

    def light_at(self, shares: Tensor, counts: Tensor) -> Units:
        """The light candidates at the first `counts` `[B, 1]` of these shares `[B, k]` of their total."""
        shares = shares[:, : max(1, int(counts.max()))]
        blocks, shares = _locate(self._light_masses, shares)
        opened = self._candidates.open(blocks)
        offsets, _ = _locate(self._light_weights(opened), shares[..., None])
        units = Units(blocks * opened.shape[-1] + offsets[..., 0], opened.gather(-1, offsets)[..., 0])
        wanted = torch.arange(shares.shape[1], device=shares.device) < counts
        return units.where(wanted & (self.light_total > 0))

    def _light_weights(self, opened: Tensor) -> Tensor:
        relative = opened - self.log_cutoff[..., None]
        return relative.masked_fill_(relative >= 0, -math.inf).exp_()


def _log_certain_weight(log_weights: Tensor, size: int, log_rest: Tensor | None = None) -> Tensor:
    """log(1/c), `[B, 1]`, where min(1, c·w) sums to `size`, or FLOOR if the units are too few for that.

    `log_rest` is the total of further units, none of which reaches 1.
    """
    top = log_weights.topk(min(size, log_weights.shape[1]), sorted=False)
    log_others = log_weights.scatter(1, top.indices, -math.inf).logsumexp(1, keepdim=True)
    if log_rest is not None:
        log_others = log_others.logaddexp(log_rest)
    # Below the cap only the total matters, so equal parts of it stand in for the other units.
    stand_ins = (log_others - math.log(size)).expand(-1, size)
    units = torch.cat([top.values, stand_ins], 1).clamp(min=FLOOR).sort(descending=True).values
    return (units - log_inclusion_probabilities(units, size))[:, size - 1, None]


def _at_least(values: Tensor, lowest: Tensor, min_count: int) -> torch.return_types.topk:
    """The largest values of each row: all from `lowest` up, and as many as the fullest row needs."""
    return values.topk(max(min_count, int((values >= lowest).sum(1).max())))


def _locate(lengths: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """With `lengths` end to end, the ones at `shares` in (0, 1] of the line, and the shares within them."""
    edges = F.pad(lengths.cumsum(-1), (1, 0))
    points = shares * edges[..., -1:]
    found = (torch.searchsorted(edges, points) - 1).clamp(0, lengths.shape[-1] - 1)
    starts, ends = edges.gather(-1, found), edges.gather(-1, found + 1)
    return found, (points - starts) / (ends - starts)
