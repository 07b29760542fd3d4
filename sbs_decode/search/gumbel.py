"""Top-down Gumbel sampling on a tree (Kool, van Hoof and Welling, 2019), in float64."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.search.checks import check_k
from sbs_decode.search.noise import first_child_keys, uniform


def perturb(log_probs: Tensor, noise_keys: Tensor) -> Tensor:
    """One draw from Gumbel(`log_probs`) per key."""
    return log_probs - uniform(noise_keys).log_().neg_().log_()


def condition_on_maximum(gumbels: Tensor, maximum: Tensor) -> Tensor:
    """Shift independent Gumbels `[..., n]` so that the largest equals `maximum` `[...]`.

    With Z = max G_i, the result is -log(exp(-maximum) - exp(-Z) + exp(-G_i)), which is distributed as
    the G_i given their maximum. Entries at -inf stay there.
    """
    largest = gumbels.amax(-1, keepdim=True).nan_to_num_(neginf=0.0)
    log_gap = (gumbels - largest).expm1_().neg_().log_().sub_(gumbels)  # log(exp(-G_i) - exp(-Z))
    return torch.logaddexp(-maximum[..., None], log_gap).neg_()


class Nodes(NamedTuple):
    """Nodes of a tree whose leaves are sequences. An empty beam slot has -inf for φ and G."""

    log_probs: Tensor
    """φ, the log of the total probability of the leaves below."""
    gumbels: Tensor
    """G ~ Gumbel(φ), the largest perturbed log-probability of any leaf below."""
    noise_keys: Tensor
    """The source of the node's noise."""

    @classmethod
    def roots(cls, noise_keys: Tensor, k: int) -> Nodes:
        """`[B, k]`: for each of the B keys, in any shape, a root and k - 1 empty slots."""
        check_k(k)
        noise_keys = noise_keys.reshape(-1, 1).repeat(1, k)
        log_probs = torch.full_like(noise_keys, -math.inf, dtype=torch.float64)
        log_probs[:, 0] = 0
        # G is drawn, not fixed at 0: the samples would be the same, but the threshold would be biased.
        return cls(log_probs, perturb(log_probs, noise_keys), noise_keys)

    def split(self, child_log_probs: Tensor) -> Nodes:
        """The children `[..., n]` of nodes `[...]`, given each child's conditional log-probability."""
        log_probs = self.log_probs[..., None] + child_log_probs
        noise_keys = first_child_keys(self.noise_keys, log_probs.shape[-1])
        return Nodes(
            log_probs, condition_on_maximum(perturb(log_probs, noise_keys), self.gumbels), noise_keys
        )

    def gather(self, index: Tensor) -> Nodes:
        """Pick `index` `[B, m]` from nodes `[B, n]`."""
        return Nodes(*(field.gather(1, index) for field in self))

    def emptied(self, where: Tensor) -> Nodes:
        log_probs, gumbels = (field.masked_fill(where, -math.inf) for field in self[:2])
        return Nodes(log_probs, gumbels, self.noise_keys)
