"""What a selection policy returns for one step of the search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.vocabulary import NextTokens


class Pruned(NamedTuple):
    """Groups `[B, m]` of children that were not kept: the total φ and the largest G of each group."""

    log_probs: Tensor
    gumbels: Tensor
    parents: Tensor | None = None
    """The beam slot that each group hangs from. By default, group i hangs from slot i."""


class Step(NamedTuple):
    """The survivors of a step. Each tensor is `[B, k]`."""

    nodes: Nodes
    parents: Tensor
    """The beam slot that each survivor comes from."""
    tokens: Tensor
    """The token that extends it, which is ignored if the slot was finished or is now empty."""
    pruned: tuple[Pruned, ...] = ()
    finished: Tensor | None = None
    """1 for the survivors that their token ends, if the stopping criteria have been asked already."""

    def grew(self, was_active: Tensor) -> Tensor:
        """Which survivors have gained a token, given which slots of the last beam were active."""
        return was_active.gather(1, self.parents) & (self.nodes.log_probs > -math.inf)


Policy = Callable[[Nodes, NextTokens], Step]
"""Selects the next beam, given the beam `[B, k]` and its distributions over the next token."""
