"""Stochastic beam search in which only some slots run the model at each step.

A beam holds the k largest G of disjoint subtrees, whatever their depths, and what is pruned never returns.
So the slots can be expanded in any order, and the sample stays the same.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.step import Pruned, Step
from sbs_decode.core.vocabulary import NextTokens

# Measured on translations, from low temperatures to high. It decides only how many rows are wasted.
_TOLERATED_RISK = 0.6


def due(beam: Nodes, is_open: Tensor, least: int, most: int, multiple: int = 1) -> Tensor:
    """The flat indices of the open slots to expand now: those that will probably stay in the beam.

    A node holds a Poisson number of further draws above g, with mean exp(φ)·(exp(-g) - exp(-G)). Many are
    the same sequence, so the root of that mean is what a slot's margin to the end of the beam must allow for.
    """
    if (available := int(is_open.sum())) <= least:
        return is_open.flatten().nonzero()[:, 0]
    log_probs = beam.log_probs.masked_fill(~is_open, -math.inf)
    own = (log_probs - beam.gumbels).exp().cumsum(1)
    ahead = (log_probs.logcumsumexp(1) - beam.gumbels).exp() - own
    margins = torch.arange(is_open.shape[1], 0, -1, device=is_open.device)
    risks = (ahead.sqrt() / margins).nan_to_num().masked_fill(~is_open, math.inf)
    count = max(least, int((risks < _TOLERATED_RISK).sum()))
    count = min(count + -count % multiple, most, available)
    return risks.flatten().topk(count, largest=False).indices.sort().values


def select_running(beam: Nodes, next_tokens: NextTokens) -> Step:
    """`select`, except that a slot without a row stays as it is, and costs next to nothing."""
    rows = next_tokens.rows
    slots = (rows >= 0).flatten().nonzero()[:, 0]
    blocks, parents, block_ids, pruned_blocks = _descend(
        beam, slots, next_tokens.block_log_probs(rows.take(slots))
    )

    rows = rows.gather(1, parents)
    slots = (rows >= 0).flatten().nonzero()[:, 0]
    _, token_log_probs = next_tokens.within(rows.take(slots), block_ids.take(slots))
    survivors, index, places, pruned_tokens = _descend(blocks, slots, token_log_probs)
    return Step(
        survivors,
        parents.gather(1, index),
        next_tokens.blocks.tokens[block_ids.gather(1, index), places],
        pruned=(pruned_blocks, pruned_tokens._replace(parents=parents)),
    )


def replaced(table: Tensor, slots: Tensor, values: Tensor) -> Tensor:
    """`table.put(slots, values)`, which torch refuses when it is asked for deterministic algorithms."""
    return table.flatten().index_copy(0, slots, values).view_as(table)


def _descend(beam: Nodes, slots: Tensor, child_log_probs: Tensor) -> tuple[Nodes, Tensor, Tensor, Pruned]:
    """Replace the nodes at the flat `slots` `[N]` by their children `[N, n]`, and keep the best k.

    With the survivors come the slot that each is from, and which child of it it is.
    """
    k, searches = beam.keys.shape[1], slots // beam.keys.shape[1]
    children = Nodes(*(field.take(slots) for field in beam)).split(child_log_probs)
    # Few children reach the last of the beam, and only they need to be ranked.
    width = min(k, max(1, int((children.gumbels >= beam.gumbels[searches, -1:]).sum(1).max())))
    best, ids = children.gumbels.topk(width)

    def candidates(own: Tensor, of_children: Tensor, filler: float) -> Tensor:
        rows = F.pad(own.reshape(-1, 1), (0, width - 1), value=filler)
        return rows.index_copy_(0, slots, of_children).view(len(own), -1)

    table = candidates(beam.gumbels, best, -math.inf)
    gumbels, index = table.topk(k)
    log_probs = candidates(beam.log_probs, children.log_probs.gather(1, ids), -math.inf).gather(1, index)
    keys = candidates(beam.keys, children.keys.gather(1, ids), 0).gather(1, index)
    kept_ids = candidates(torch.zeros_like(beam.keys), ids, 0).gather(1, index)

    # What is pruned of a slot is its children that were not kept or, if it has none, perhaps itself.
    is_kept = torch.zeros_like(table, dtype=torch.bool).scatter_(1, index, True).view(-1, width)
    is_child_kept = torch.zeros_like(children.keys, dtype=torch.bool).scatter_(1, ids, is_kept[slots])
    whole, part = beam.emptied(is_kept[:, 0].view_as(index)), children.emptied(is_child_kept)
    pruned = Pruned(
        replaced(whole.log_probs, slots, part.log_probs.logsumexp(1)),
        replaced(whole.gumbels, slots, part.gumbels.amax(1)),
    )
    return Nodes(log_probs, gumbels, keys), index // width, kept_ids, pruned
