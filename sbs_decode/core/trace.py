"""The search trace: the nodes that a search kept, and what it pruned below each of them.

What is pruned never returns, so the trace gives the threshold κ and the unsampled mass. It also tells a
later search where the next sequences are.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.step import Step
from sbs_decode.core.tape import Tape


class Trace(NamedTuple):
    """M nodes for each of B searches, with the root first. Each field is `[B, M]`."""

    log_probs: Tensor
    gumbels: Tensor
    keys: Tensor
    parent_offsets: Tensor
    """How many places before a node its parent stands, and 0 for a root."""
    pruned_log_probs: Tensor
    """The total φ of the node's pruned children."""
    pruned_gumbels: Tensor
    """The largest G among them."""

    @property
    def threshold(self) -> Tensor:
        return self.pruned_gumbels.amax(1)

    @property
    def log_unsampled_mass(self) -> Tensor:
        return self.pruned_log_probs.logsumexp(1)

    def followed_by(self, earlier: Trace) -> Trace:
        """This trace and that of the search which it continued. Of a node's entries, the first counts."""
        return Trace(*(torch.cat(pair, 1) for pair in zip(self, earlier, strict=True)))


EMPTY_SLOT = (-math.inf, -math.inf, 0, 0, -math.inf, -math.inf)
"""The value in each field of a `Trace` that stands for no node."""


class TraceRecorder:
    """Observes the steps of a search."""

    def __init__(self, roots: Nodes, max_length: int) -> None:
        self._roots = roots
        self._slots = torch.arange(roots.keys.shape[1], device=roots.keys.device).expand_as(roots.keys)
        self._tape = Tape(max_length)

    def __call__(self, step: Step) -> None:
        log_probs, gumbels, parents = zip(*step.pruned, strict=True)
        slots = (self._slots if each is None else each for each in parents)
        self._tape.append(*step.nodes, step.parents, *log_probs, *gumbels, *slots)

    def finish(self) -> Trace:
        *nodes, parents = (fields := self._tape.read())[:4]
        groups = (len(fields) - 4) // 3
        log_probs, gumbels, slots = (
            torch.cat(fields[i : i + groups], 2) for i in range(4, len(fields), groups)
        )
        k = parents.shape[2]
        pruned = (
            F.pad(each, (0, 0, 0, 0, 0, 1), value=-math.inf) for each in merge(log_probs, gumbels, slots, k)
        )
        levels = [
            *(torch.cat([root[None], later]) for root, later in zip(self._roots, nodes, strict=True)),
            F.pad(self._slots + k - parents, (0, 0, 0, 0, 1, 0)),
            *pruned,
        ]
        return Trace(*(field.transpose(0, 1).flatten(1) for field in levels))


class Residuals:
    """For each node of a trace, the residual mass and the largest G of the undrawn sequences below it."""

    def __init__(self, trace: Trace) -> None:
        # An empty slot may carry the key of a real node that was never visited.
        keys, order = trace.keys.masked_fill(trace.gumbels == -math.inf, 0).sort(stable=True)
        self._visited = Nodes(*trace[:3]).gather(order)._replace(keys=keys)
        self._residual = Nodes(*_sum_subtrees(trace), trace.keys).gather(order)

    def look_up(self, nodes: Nodes) -> tuple[Tensor, Nodes, Nodes]:
        """Which nodes were visited, how they were then, and their residuals. Other nodes are left whole."""
        keys = self._visited.keys
        places = torch.searchsorted(keys, nodes.keys).clamp_(max=keys.shape[1] - 1)
        is_known = (keys.gather(1, places) == nodes.keys) & (nodes.gumbels > -math.inf)

        def known_or_own(table: Nodes) -> Nodes:
            return Nodes(
                *(old.where(is_known, own) for old, own in zip(table.gather(places), nodes, strict=True))
            )

        return is_known, known_or_own(self._visited), known_or_own(self._residual)


def _sum_subtrees(trace: Trace) -> tuple[Tensor, Tensor]:
    """All that was pruned at or below each node. Each round doubles the number of levels that are summed."""
    count = trace.keys.shape[1]
    places = torch.arange(count + 1, device=trace.keys.device).expand(len(trace.keys), -1)
    offsets = F.pad(trace.parent_offsets, (0, 1))
    ancestors = (places - offsets).masked_fill(offsets == 0, count)  # a spare place lies above the roots
    log_probs, gumbels = (F.pad(field, (0, 1), value=-math.inf) for field in trace[-2:])
    while (ancestors < count).any():
        below = merge(log_probs, gumbels, ancestors, count + 1)
        log_probs, gumbels = log_probs.logaddexp(below[0]), gumbels.maximum(below[1])
        ancestors = ancestors.gather(1, ancestors)
    return log_probs[:, :count], gumbels[:, :count]


def merge(log_probs: Tensor, gumbels: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` places along the last dimension, the total φ and the largest G assigned to it."""
    nothing = log_probs.new_full((*places.shape[:-1], count), -math.inf)
    peaks = nothing.scatter_reduce(-1, places, log_probs, "amax").nan_to_num_(neginf=0.0)
    totals = torch.zeros_like(peaks).scatter_add_(-1, places, (log_probs - peaks.gather(-1, places)).exp_())
    return peaks + totals.log_(), nothing.scatter_reduce(-1, places, gumbels, "amax")
