"""Units laid end to end on a line of length k, for the designs that respect their order."""

import torch
from torch import Generator, Tensor
from torch.distributions.utils import lazy_property

from .base import Design
from .numerics import pick, uniform


class LineDesign(Design):
    """Unit i covers a stretch of length p_i. The line falls into k strata of length 1.

    Positions are counted in integer ticks. With floats, rounding could let a stretch grow past 1 or the line
    fall short of k, and a draw would then repeat or lose a unit.
    """

    @property
    def _stratum(self) -> int:
        """Ticks per stratum."""
        return 2 ** min(52, 62 - self.k.bit_length())

    @lazy_property
    def _ticks(self) -> Tensor:
        """The units' lengths [..., n], which sum to exactly k strata."""
        ticks = (self.p.detach() * self._stratum).round().long()
        missing = self.k * self._stratum - ticks.sum(-1, keepdim=True)
        room = torch.where(missing > 0, self._stratum - ticks, ticks).minimum(missing.abs())
        room = room * ((self.p > 0) & (self.p < 1))
        # The first units with room take up the rounding error.
        return ticks + missing.sign() * (missing.abs() - room.cumsum(-1) + room).clamp(min=0).minimum(room)

    @lazy_property
    def _ends(self) -> Tensor:
        return self._ticks.cumsum(-1)

    @property
    def _starts(self) -> Tensor:
        return self._ends - self._ticks

    @property
    def _stratum_starts(self) -> Tensor:
        """[k]"""
        return torch.arange(self.k, device=self.p.device) * self._stratum

    def _draws_every_pair(self) -> bool:
        # Among more than 2k units, two neighbours fit within one stratum's length, or lie in one stratum.
        if ((self.p > 0).sum(-1) > 2 * self.k).any():
            return False
        units = self.p.topk(min(self.n, 2 * self.k)).indices.sort().values
        p = pick(self.p, units)
        return bool((self._joints_among(units) >= 1e-12 * p[..., :, None] * p[..., None, :]).all())

    def _length(self, ticks: Tensor) -> Tensor:
        return ticks.double() / self._stratum

    def _uniform(self, count: int, per_draw: int, generator: Generator | None) -> Tensor:
        """[..., count, per_draw]"""
        return uniform((*self.batch_shape, count, per_draw), self.p.device, generator)

    def _units_at(self, points: Tensor) -> Tensor:
        """The units that cover points [..., count, k]."""
        return torch.searchsorted(self._ends, points.flatten(-2), right=True).view(points.shape)
