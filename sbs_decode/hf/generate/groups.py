"""Rows that belong to the same input, side by side."""

import torch
from torch import Tensor


class RowGroups:
    """N rows, each of one of B inputs, and their arrangement as a `[B, width]` grid."""

    def __init__(self, inputs: Tensor, batch_size: int, min_width: int = 1) -> None:
        self.inputs, self.batch_size = inputs, batch_size
        self.counts = inputs.bincount(minlength=batch_size)
        self.width = max(min_width, int(self.counts.max()))
        ranks = inputs.argsort(stable=True).argsort()
        self.columns = ranks - (self.counts.cumsum(0) - self.counts)[inputs]
        """`[N]`: each row's place among those of its input."""
        self._cells = inputs * self.width + self.columns
        rows = torch.arange(len(inputs), device=inputs.device)
        self._is_grid = len(rows) == batch_size * self.width and torch.equal(self._cells, rows)
        # Spare cells repeat their input's first row, or row 0.
        grid = (
            inputs.new_full((batch_size * self.width,), -1)
            .index_copy_(0, self._cells, rows)
            .view(batch_size, -1)
        )
        self._grid = torch.where(grid < 0, grid[:, :1].clamp(min=0), grid).flatten()

    def to_grid(self, rows: Tensor) -> Tensor:
        """`[N, ...]` to `[B, width, ...]`."""
        cells = rows if self._is_grid else rows.index_select(0, self._grid.to(rows.device))
        return cells.unflatten(0, (self.batch_size, self.width))

    def from_grid(self, grid: Tensor) -> Tensor:
        """`[B, width, ...]` to `[N, ...]`."""
        cells = grid.flatten(0, 1)
        return cells if self._is_grid else cells.index_select(0, self._cells.to(grid.device))


class FullGrid(RowGroups):
    """Rows that are known to come input by input, `width` of each, so that nothing has to be counted."""

    def __init__(self, batch_size: int, width: int, device: torch.device) -> None:
        rows = torch.arange(batch_size * width, device=device)
        self.inputs, self.columns = rows // width, rows % width
        self.batch_size, self.width, self._is_grid = batch_size, width, True
