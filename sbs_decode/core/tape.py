"""Preallocated storage for what a search writes down at each step."""

import torch
from torch import Tensor

_FIRST_CAPACITY = 64


class Tape:
    """A record per step, of int64 and float64 tensors of one shape. Writing one is a single operation."""

    def __init__(self, max_steps: int) -> None:
        self.max_steps = max_steps
        self.steps = 0

    def append(self, *fields: Tensor) -> None:
        if not self.steps:
            self._dtypes = [field.dtype for field in fields]
            shape = (min(self.max_steps, _FIRST_CAPACITY), len(fields), *fields[0].shape)
            self._buffer = fields[0].new_empty(shape, dtype=torch.int64)
        elif self.steps == len(self._buffer):
            self._buffer = torch.cat([self._buffer, torch.empty_like(self._buffer)])
        torch.stack([field.view(torch.int64) for field in fields], out=self._buffer[self.steps])
        self.steps += 1

    def read(self) -> list[Tensor]:
        """Each field, with the steps as its first dimension."""
        fields = self._buffer[: self.steps].unbind(1)
        return [field.view(dtype) for field, dtype in zip(fields, self._dtypes, strict=True)]
