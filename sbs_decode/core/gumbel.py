"""Top-down Gumbel sampling on a tree (Kool, van Hoof and Welling, 2019), in float64."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.core.noise import child_keys, uniform


def gumbel_noise(keys: Tensor) -> Tensor:
    """One standard Gumbel draw per key."""
    return uniform(keys).log_().neg_().log_().neg_()


def condition_on_maximum(gumbels: Tensor, maximum: Tensor) -> Tensor:
    """Shift independent Gumbels `[..., n]` so that the largest equals `maximum` `[...]`.

    With Z = max G_i, the result is -log(exp(-maximum) - exp(-Z) + exp(-G_i)), which has the law of
    the G_i given their maximum. Entries at -inf stay there.
    """
    largest = gumbels.amax(-1, keepdim=True).nan_to_num(neginf=0.0)
    log_gap = (gumbels - largest).expm1_().neg_().log_().sub_(gumbels)  # log(exp(-G_i) - exp(-Z))
    return torch.logaddexp(-maximum[..., None], log_gap).neg_()


class Nodes(NamedTuple):
    """Nodes of a tree whose leaves are sequences. An empty place has -inf for φ and G."""

    log_probs: Tensor
    """φ, the log of the total probability of the leaves below."""
    gumbels: Tensor
    """G ~ Gumbel(φ), the largest perturbed log-probability of any leaf below."""
    keys: Tensor
    """The source of the node's noise."""

    @classmethod
    def roots(cls, keys: Tensor, k: int) -> Nodes:
        """`[B, k]`: for each of B keys, a root and k - 1 empty places."""
        keys = keys[:, None].expand(-1, k)
        # G is drawn, not fixed at 0: the samples would be the same, but the threshold would be biased.
        gumbels = gumbel_noise(keys)
        return cls(torch.zeros_like(gumbels), gumbels, keys).emptied(torch.arange(k, device=keys.device) > 0)

    def split(self, child_log_probs: Tensor) -> Nodes:
        """The children `[..., n]` of nodes `[...]`, given each child's conditional log-probability."""
        log_probs = self.log_probs[..., None] + child_log_probs
        keys = child_keys(self.keys[..., None], torch.arange(log_probs.shape[-1], device=log_probs.device))
        gumbels = condition_on_maximum(gumbel_noise(keys).add_(log_probs), self.gumbels)
        return Nodes(log_probs, gumbels, keys)

    def gather(self, index: Tensor) -> Nodes:
        """Pick `index` `[B, m]` from each of B groups of nodes, counting through all later dimensions."""
        return Nodes(*(field.flatten(1).gather(1, index) for field in self))

    def without(self, index: Tensor) -> Nodes:
        """All that `gather` leaves, with the picked places empty."""
        log_probs, gumbels = (
            field.flatten(1).scatter(1, index, -math.inf).view_as(field) for field in self[:2]
        )
        return Nodes(log_probs, gumbels, self.keys)

    def emptied(self, where: Tensor) -> Nodes:
        log_probs, gumbels = (field.masked_fill(where, -math.inf) for field in self[:2])
        return Nodes(log_probs, gumbels, self.keys)

    def merged(self) -> Nodes:
        """The nodes along the last dimension as one: their total probability and their largest G."""
        # Unlike `logsumexp`, `log_softmax` stays fast when terms underflow.
        log_total = self.log_probs.amax(-1) - self.log_probs.log_softmax(-1).amax(-1)
        log_total.nan_to_num_(nan=-math.inf, neginf=-math.inf)
        return Nodes(log_total, self.gumbels.amax(-1), torch.zeros_like(self.keys[..., 0]))
