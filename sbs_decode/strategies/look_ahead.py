"""Lazy expansion: the same sample as the plain search, from fewer forward rows.

The plain search keeps k prefixes at every depth, though many are pushed out later by sequences that
branch off further down. A narrow search runs first and notes the Gumbels of the branches that it
passes. In the full search these rivals hold their places from the start, so the prefixes that they
would push out are never expanded.
"""

import math

import torch
from torch import Tensor

from sbs_decode.core.beam import Beam, Choice, Draw
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.noise import Seed, root_keys
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.core.search import search
from sbs_decode.core.trail import LeavingTrail
from sbs_decode.core.vocabulary import NextTokens

# Below these sizes the scout's steps cost more than the rows that they save.
_MIN_K = 32
_MIN_ROWS = 128
_K_PER_SCOUT = 10
# The scout turns back once it expects to find fewer further rivals than this share of k.
_WORTHWHILE_SHARE = 0.05
# A rival's Gumbel is lowered by this much, since the model rounds differently in another batch.
_ROUNDING = 0.01


def lazy_beam_search(model: SequenceModel, k: int, seed: Seed = None, repeats: int = 1) -> Draw:
    """`stochastic_beam_search`, scouted first where that saves time. The model is searched twice then."""
    beam = Beam.start(model, k, repeats)
    keys = root_keys(seed, model.batch_size, repeats).to(model.device)
    # On an accelerator a step costs about the same for few rows as for many.
    if k >= _MIN_K and k * model.batch_size >= _MIN_ROWS and model.device.type == "cpu":
        width = k // _K_PER_SCOUT
        scout = _Scout(keys, width, k)
        search(Beam.start(model, width, repeats), scout)
        rule = _AmongRivals(keys, k, scout.rivals_after_each_step())
        draw = rule.run(beam)
        # Exactness does not rest on the rivals: it holds whenever nothing pruned beats the last draw.
        if (rule.threshold <= rule.nodes.gumbels[:, -1]).all():
            return draw
    return LeavingTrail(keys, k).run(beam)


class _Scout(LeavingTrail):
    """Notes each child that does not inherit its parent's G. Each is the G of a distinct sequence."""

    def __init__(self, keys: Tensor, width: int, k: int) -> None:
        super().__init__(keys, width)
        self.no_rivals = self.threshold.new_full((len(keys), k), -math.inf)
        self.branches: list[Tensor] = []  # the k largest of each step
        self.best = self.no_rivals  # and of all steps

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        self.branches.append(self.no_rivals)
        choice = super().__call__(beam, next_tokens)
        self.best = _largest(self.best, self.branches[-1])
        # A prefix is expected to hold at most exp(φ - g) sequences whose Gumbels are above g.
        log_open_mass = self.nodes.emptied(beam.rows.gather(1, choice.parents) < 0).merged().log_probs
        is_done = log_open_mass - self.best[:, -1] < math.log(_WORTHWHILE_SHARE * self.best.shape[1])
        return self.drop(choice, is_done[:, None])

    def split(self, child_log_probs: Tensor) -> Nodes:
        children = super().split(child_log_probs)
        branches = children.gumbels.masked_fill(children.gumbels == self.nodes.gumbels[..., None], -math.inf)
        self.branches[-1] = _largest(self.branches[-1], branches.flatten(1))
        return children

    def rivals_after_each_step(self) -> list[Tensor]:
        rivals = [self.no_rivals]
        for branches in reversed(self.branches[1:]):
            rivals.append(_largest(rivals[-1], branches - _ROUNDING))
        return rivals[::-1]


class _AmongRivals(LeavingTrail):
    def __init__(self, keys: Tensor, k: int, rivals: list[Tensor]) -> None:
        super().__init__(keys, k)
        self.rivals = rivals

    def __call__(self, beam: Beam, next_tokens: NextTokens) -> Choice:
        choice = super().__call__(beam, next_tokens)
        if beam.depth >= len(self.rivals):
            return choice
        last_place = _largest(self.nodes.gumbels, self.rivals[beam.depth])[:, -1:]
        return self.drop(choice, self.nodes.gumbels < last_place)


def _largest(held: Tensor, candidates: Tensor) -> Tensor:
    """The largest of both, descending, as many as are held."""
    return torch.cat([held, candidates], 1).topk(held.shape[1]).values
