"""What a search leaves undrawn below each node that it visits, so that it can be continued later."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.search import LargestGumbels


@dataclass
class _Level:
    nodes: Nodes
    parents: Tensor
    """Each node's place in the level above."""
    pruned: list[Nodes] = field(default_factory=list)
    """For each node, what was pruned directly below it."""


@dataclass
class Trail:
    """The levels of a search. They are summed up only if it is continued."""

    levels: list[_Level] = field(repr=False)
    earlier: Remainders | None = field(default=None, repr=False)

    def remainders(self) -> Remainders:
        visited, left = [], []
        from_below: list[tuple[Nodes, Tensor]] = []
        for level in reversed(self.levels):
            searches, k = level.parents.shape
            places = torch.arange(k, device=level.parents.device).expand(searches, k)
            remainder = _merge_into(level.nodes, from_below + [(nodes, places) for nodes in level.pruned])
            from_below = [(remainder, level.parents)]
            visited.append(level.nodes)
            left.append(remainder)
        if self.earlier is not None:  # last, so that newer entries for a node are found first
            visited.append(self.earlier.visited)
            left.append(self.earlier.left)
        return Remainders(_join(visited), _join(left))


class Remainders:
    """For each node visited, the total probability and the largest G of the undrawn sequences below it."""

    def __init__(self, visited: Nodes, left: Nodes) -> None:
        # An empty place may carry the key of a real node that was never visited.
        keys, order = visited.keys.masked_fill(visited.gumbels == -math.inf, 0).sort(stable=True)
        self.visited, self.left = visited.gather(order)._replace(keys=keys), left.gather(order)

    def look_up(self, nodes: Nodes) -> tuple[Tensor, Nodes, Nodes]:
        """Which nodes were visited, how they were then, and what was left. Others are left whole."""
        places = torch.searchsorted(self.visited.keys, nodes.keys).clamp_(max=self.visited.keys.shape[1] - 1)
        is_known = (self.visited.keys.gather(1, places) == nodes.keys) & (nodes.gumbels > -math.inf)

        def known_or_own(table: Nodes) -> Nodes:
            return Nodes(
                *(old.where(is_known, own) for old, own in zip(table.gather(places), nodes, strict=True))
            )

        return is_known, known_or_own(self.visited), known_or_own(self.left)


class LeavingTrail(LargestGumbels):
    """The rule of stochastic beam search, which also keeps its levels."""

    def __init__(self, keys: Tensor, k: int, earlier: Remainders | None = None) -> None:
        super().__init__(keys, k)
        self.trail = Trail([_Level(self.nodes, torch.zeros_like(self.nodes.keys))], earlier)

    def descend(self, child_log_probs: Tensor) -> Choice:
        choice = super().descend(child_log_probs)
        self.trail.levels.append(_Level(self.nodes, choice.parents))
        return choice

    def prune(self, nodes: Nodes) -> None:
        super().prune(nodes)
        self.trail.levels[-1].pruned.append(nodes)

    def drop(self, choice: Choice, where: Tensor, left: Nodes | None = None) -> Choice:
        """Prune some of the survivors just chosen. `left` is what is undrawn below them, by default all."""
        self.prune((self.nodes if left is None else left).emptied(~where))
        self.nodes = self.nodes.emptied(where)
        return choice._replace(log_probs=choice.log_probs.masked_fill(where, -math.inf))

    def run(self, beam: Beam) -> Draw:
        return replace(super().run(beam), trail=self.trail)


def _join(groups: list[Nodes]) -> Nodes:
    return Nodes(*(torch.cat(fields, 1) for fields in zip(*groups, strict=True)))


def _merge_into(nodes: Nodes, parts: list[tuple[Nodes, Tensor]]) -> Nodes:
    """For each of `nodes`, the total φ and the largest G of the parts assigned to its place."""
    nothing = torch.full_like(nodes.gumbels, -math.inf)
    if not parts:
        return Nodes(nothing, nothing, nodes.keys)
    joined, places = _join([part for part, _ in parts]), torch.cat([places for _, places in parts], 1)
    peaks = nothing.scatter_reduce(1, places, joined.log_probs, "amax").nan_to_num(neginf=0.0)
    totals = torch.zeros_like(peaks).scatter_add_(
        1, places, (joined.log_probs - peaks.gather(1, places)).exp()
    )
    return Nodes(peaks + totals.log(), nothing.scatter_reduce(1, places, joined.gumbels, "amax"), nodes.keys)
