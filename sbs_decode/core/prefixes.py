"""What a sequence model must provide to be searched."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.core.checks import check_count, check_temperature


class Prefixes(NamedTuple):
    """N distinct prefixes of equal length, in no particular order."""

    tokens: Tensor
    """`[N, t]`: the tokens so far. A search starts with t = 0 and one row per input."""
    inputs: Tensor
    """`[N]`: the input that each prefix belongs to."""
    parents: Tensor
    """`[N]`: the row of the previous step that each prefix extends, for models that keep state."""

    def select(self, rows: Tensor) -> Prefixes:
        return Prefixes(*(field[rows] for field in self))


@dataclass(frozen=True)
class SequenceModel:
    """A distribution over sequences for each of `batch_size` inputs."""

    step: Callable[[Prefixes], Tensor]
    """The next token's logits, `[N, V]`, for unfinished prefixes. They need not be normalised."""
    is_finished: Callable[[Prefixes], Tensor]
    """`[N]` bool: whether each prefix, of one token or more, is a whole sequence."""
    max_length: int
    batch_size: int = 1
    temperature: float = 1.0
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where the search keeps its state. It must support float64; the logits may live elsewhere."""

    def __post_init__(self) -> None:
        check_count("max_length", self.max_length)
        check_count("batch_size", self.batch_size)
        check_temperature(self.temperature)
