"""Look-ahead pruning: the same sample as the plain search, from fewer forward rows.

The plain search keeps k prefixes at every depth, though many are pushed out later by sequences that
branch off further down. A narrow pilot search runs first and notes the Gumbels of the branches that it
passes. In the full search these are pruning bounds: they hold their slots from the start, so the prefixes
that they would push out are never expanded.

An engine that can run prefixes of different lengths together needs no pilot, since those prefixes can wait.
"""

import math

import torch
from torch import Tensor

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.search import search, select
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.samples import Samples
from sbs_decode.strategies.staggered import select_running
from sbs_decode.strategies.stochastic_beam import traced_search

# Below these sizes the pilot's steps cost more than the rows that they save.
_MIN_K = 32
_MIN_ROWS = 128
_K_PER_PILOT_SLOT = 10
# The pilot stops once it expects to find fewer further bounds than this share of k.
_WORTHWHILE_SHARE = 0.05
# A bound is lowered by this much, since the model rounds differently in another batch.
_ROUNDING = 0.01


def look_ahead_search(engine: Engine, keys: Tensor, k: int) -> Samples:
    """Stochastic beam search, staggered or after a pilot search where that saves time."""
    if keys.shape[1] == 1 and engine.try_to_stagger():
        return traced_search(engine, keys, k, select_running)
    # On an accelerator a step costs about the same for few rows as for many.
    if k >= _MIN_K and k * engine.batch_size >= _MIN_ROWS and engine.device.type == "cpu":
        samples = traced_search(engine, keys, k, _pruning(_pilot_bounds(engine, keys, k)))
        # Exactness does not rest on the bounds: it holds whenever nothing pruned beats the last draw.
        if (samples["threshold"] <= samples["gumbels"][:, -1]).all():
            return samples
    return traced_search(engine, keys, k)


def _pruning(bounds: list[Tensor]) -> Policy:
    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        step = select(beam, next_tokens)
        last_slot = _largest(step.nodes.gumbels, bounds[min(next_tokens.depth, len(bounds) - 1)])[:, -1:]
        return step.drop(step.nodes.gumbels < last_slot)

    return policy


def _pilot_bounds(engine: Engine, keys: Tensor, k: int) -> list[Tensor]:
    """For each step, the k largest Gumbels `[B, k]` of the branches that the pilot found after it.

    A branch is a child that does not inherit its parent's G, so each has the G of a distinct sequence.
    """
    none = torch.full((keys.numel(), k), -math.inf, dtype=torch.float64, device=engine.device)
    branches: list[Tensor] = []
    best = none

    def split(nodes: Nodes, child_log_probs: Tensor) -> Nodes:
        children = nodes.split(child_log_probs)
        gumbels = children.gumbels.masked_fill(children.gumbels == nodes.gumbels[..., None], -math.inf)
        branches[-1] = _largest(branches[-1], gumbels.flatten(1))
        return children

    def pilot(beam: Nodes, next_tokens: NextTokens) -> Step:
        nonlocal best
        branches.append(none)
        step = select(beam, next_tokens, splits=(split, split))
        best = _largest(best, branches[-1])
        # A prefix is expected to hold at most exp(φ - g) sequences whose Gumbels are above g.
        log_active_mass = step.nodes.emptied(~step.grew(next_tokens.rows >= 0)).log_probs.logsumexp(1)
        return step.drop((log_active_mass - best[:, -1] < math.log(_WORTHWHILE_SHARE * k))[:, None])

    search(engine, Nodes.roots(keys.to(engine.device), k // _K_PER_PILOT_SLOT), pilot)
    bounds = [none]
    for found in reversed(branches[1:]):
        bounds.append(_largest(bounds[-1], found - _ROUNDING))
    return bounds[::-1]


def _largest(held: Tensor, candidates: Tensor) -> Tensor:
    """The largest of both, descending, as many as are held."""
    return torch.cat([held, candidates], 1).topk(held.shape[1]).values
