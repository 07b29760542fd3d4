"""Continue a sample from k to k + n rows, running the model on n prefixes per step.

With the k drawn sequences taken out of the tree, a node's G becomes the largest G still left below it,
which the first search has recorded. Beam search of width n on those values finds the next n sequences.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.core.trail import LeavingTrail, Remainders
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import ChangedModelError

_PER_ROW = (
    "tokens",
    "token_log_probs",
    "token_entropies",
    "lengths",
    "log_probs",
    "valid",
    "truncated",
    "gumbels",
)


def continue_search(
    first: Draw, tolerance: float, model: SequenceModel, k: int, seed: Seed, repeats: int
) -> Draw:
    """Bring `first` up to k rows. The model may round each token's log-probability by `tolerance`."""
    assert first.trail is not None
    assert first.threshold is not None
    if len(first.valid) != model.batch_size * repeats:
        raise ChangedModelError
    n = k - first.valid.shape[1]
    keys = root_keys(seed, model.batch_size, repeats).to(model.device)
    more = _Continuing(keys, k, n, first.trail.remainders(), first.threshold, tolerance).run(
        Beam.start(model, k, repeats)
    )

    searches = torch.arange(len(keys), device=keys.device)[:, None]
    new_rows = (~more.valid).int().argsort(stable=True)[:, :n]
    for name in _PER_ROW:
        setattr(more, name, _stack(getattr(first, name), getattr(more, name)[searches, new_rows]))
    return more


class _Continuing(LeavingTrail):
    """Has all k places, so that the old paths cannot crowd out new ones, and keeps the best n open."""

    def __init__(
        self, keys: Tensor, k: int, n: int, earlier: Remainders, old_threshold: Tensor, tolerance: float
    ) -> None:
        super().__init__(keys, k, earlier)
        self.n, self.earlier, self.old_threshold, self.tolerance = n, earlier, old_threshold, tolerance

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        choice = super().__call__(beam, next_tokens)
        is_known, before, left = self.earlier.look_up(self.nodes)
        slack = self.tolerance * math.sqrt(beam.depth + 1)
        has_moved = (self.nodes.log_probs - before.log_probs).abs() > slack
        was_missed = ~is_known & (self.nodes.gumbels > self.old_threshold[:, None] + slack)
        if (has_moved | was_missed).any():
            raise ChangedModelError

        is_best = torch.zeros_like(is_known).scatter_(1, left.gumbels.topk(self.n).indices, True)
        return self.drop(choice, ~is_best | (left.gumbels == -math.inf), left)


def _stack(old: Tensor, new: Tensor) -> Tensor:
    if old.ndim == 3:
        longest = max(old.shape[2], new.shape[2])
        old, new = (F.pad(each, (0, longest - each.shape[2])) for each in (old, new))
    return torch.cat([old, new], 1)
