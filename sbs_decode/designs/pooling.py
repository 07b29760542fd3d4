"""A large population, as a few logits that each stand for many units.

What an order design needs of a unit is a smooth function of its logit. Within a narrow cell of logits, a
polynomial through a few points equals that function to rounding. So a sum over a crowded cell's units is a
weighted sum over its points, and the units' own values can be read off afterwards.
"""

import math

import torch
from torch import Tensor

_CELL_WIDTH = 0.5
_POINTS = 16
# Near so many units, the count's generating function vanishes wherever the functions are not smooth.
_CROWD = 128


class Pool:
    """For the units' logits [n]: fewer `logits` [m], and the `counts` [m] of units that they stand for."""

    def __init__(self, logits: Tensor) -> None:
        scaled = logits / _CELL_WIDTH
        cells, cell_of, sizes = scaled.detach().floor().unique(return_inverse=True, return_counts=True)
        is_crowded = sizes >= _CROWD
        self._is_pooled = is_crowded[cell_of]
        self._cell_of = (is_crowded.cumsum(0) - 1)[cell_of[self._is_pooled]]
        cells, alone = cells[is_crowded], logits[~self._is_pooled]

        # Interpolation at Chebyshev's points, with each cell mapped to [-1, 1].
        points = ((torch.arange(_POINTS).to(logits) + 0.5) * math.pi / _POINTS).cos()
        places = 2 * (scaled[self._is_pooled] - cells[self._cell_of]) - 1
        self._shares = _chebyshev(places) @ _chebyshev(points).inverse()
        counts = logits.new_zeros(len(cells), _POINTS).index_add(0, self._cell_of, self._shares)
        self.logits = torch.cat([alone, (cells[:, None] + (points + 1) / 2).flatten() * _CELL_WIDTH])
        self.counts = torch.cat([torch.ones_like(alone), counts.flatten()])
        self._alone = len(alone)

    def spread(self, values: Tensor) -> Tensor:
        """A function at the units [n], from its values at `logits` [m]."""
        pooled = (values[self._alone :].view(-1, _POINTS)[self._cell_of] * self._shares).sum(-1)
        result = values.new_zeros(len(self._is_pooled)).masked_scatter(self._is_pooled, pooled)
        return result.masked_scatter(~self._is_pooled, values[: self._alone])


def _chebyshev(x: Tensor) -> Tensor:
    """The first polynomials [n, points] at x [n]. Unlike torch's own, the recurrence passes a gradient."""
    terms = [torch.ones_like(x), x]
    while len(terms) < _POINTS:
        terms.append(2 * x * terms[-1] - terms[-2])
    return torch.stack(terms, -1)
