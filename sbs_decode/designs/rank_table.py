"""The log-space recursion behind conditional Poisson and Sampford sampling.

A set weighs the product of its units' odds w_i. With e_r(i) the total weight of the sets of r units before
position i, the sets whose (r+1)-th and last unit is i weigh w_i·e_r(i), and their running sum is e_{r+1}.
"""

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property
from torch.nn.functional import pad

from .numerics import FLOOR, bernstein_reach, relative_to_rank, uniform

# A unit this far above the k-th is certain in float64. Larger logits would only cost the sums precision.
_CERTAIN = 64.0


class RankTable:
    """log e_{r+1}(i) for each rank r < k, kept in the band of positions where that rank can fall."""

    def __init__(self, logits: Tensor, bands: list[range]) -> None:
        self.logits, self.bands = logits, bands
        self._rows: list[Tensor] = []
        for rank, band in enumerate(bands):
            ending_here = logits[..., band.start : band.stop] + self._log_ways_before(rank)
            self._rows.append(pad(ending_here, (1, 0), value=FLOOR).logcumsumexp(-1))

    @classmethod
    def of(cls, logits: Tensor, p: Tensor, k: int) -> "RankTable":
        """The table for logits [..., n], given p = σ(logits + c) that sums to k."""
        return cls(relative_to_rank(logits, k).clamp(max=_CERTAIN), _bands(p.detach(), k))

    @lazy_property
    def mirror(self) -> "RankTable":
        """The table of the same units in reverse order."""
        n = self.logits.shape[-1]
        return RankTable(self.logits.flip(-1), [range(n - b.stop, n - b.start) for b in self.bands[::-1]])

    @property
    def log_total(self) -> Tensor:
        """The log weight [...] of all sets of k units."""
        return self._rows[-1][..., -1]

    def log_placements(self, rank: int) -> Tensor:
        """log P(i is the drawn unit of this rank), for i in the rank's band, [..., band]."""
        band = self.bands[rank]
        after = self.mirror._log_ways_before(len(self.bands) - 1 - rank).flip(-1)
        here = self.logits[..., band.start : band.stop]
        return self._log_ways_before(rank) + here + after - self.log_total[..., None]

    def draw_before(
        self, position: Tensor, generator: Generator | None, size: Tensor | None = None
    ) -> Tensor:
        """Sets of `size` (default k) units before `position`, both [..., count]. Returns [..., count, k].

        Each step finds the next unit down by binary search, so a draw costs k·log n. Ranks from `size` up
        hold the position itself.
        """
        k = len(self.bands)
        log_shares = uniform((k, *position.shape), position.device, generator).neg_().log1p_()
        units = []
        for rank in reversed(range(k)):
            row, band = self._rows[rank], self.bands[rank]
            level = row.gather(-1, (position - band.start).clamp_(0, len(band))).add_(log_shares[rank])
            found = torch.searchsorted(row, level).add_(band.start - 1)
            position = found if size is None else found.where(rank < size, position)
            units.append(position)
        return torch.stack(units[::-1]).movedim(0, -1)

    def _log_ways_before(self, rank: int) -> Tensor:
        """log e_rank(i) for i in the rank's band, [..., band]."""
        band = self.bands[rank]
        if rank == 0:
            return self.logits.new_zeros(len(band))
        row = self._rows[rank - 1]
        shared = row[..., band.start - self.bands[rank - 1].start :][..., : len(band)]
        beyond = row[..., -1:].expand(*row.shape[:-1], len(band) - shared.shape[-1])
        return torch.cat([shared, beyond], -1)


def _bands(p: Tensor, k: int) -> list[range]:
    """For each rank, the positions that hold all but a negligible part of its probability in every row."""
    p = p.reshape(-1, p.shape[-1])
    expected = p.cumsum(-1)
    # A surplus before a position needs an equal deficit after it, which halves the reach of a free sum.
    reach = bernstein_reach((p * (1 - p)).sum(-1, keepdim=True)) / 2 + 2
    ranks = torch.arange(1, k + 1).to(p)
    starts = torch.searchsorted(expected, ranks - reach).amin(0)
    stops = torch.searchsorted(expected, ranks + reach).amax(0)
    return [range(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]
