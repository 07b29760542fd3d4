"""Stochastic beam search (Kool, van Hoof and Welling, 2019).

Give every sequence an independent G ~ Gumbel(log p). The k largest are a sample without replacement.
A prefix's G is the largest G below it, so beam search on G finds those k exactly.
"""

import math
from collections.abc import Callable
from itertools import count

import numpy as np
import torch
from torch import Tensor

from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.step import Policy, Pruned, Step
from sbs_decode.search.table import places
from sbs_decode.search.tree import OPEN, Tree, on_host
from sbs_decode.search.vocabulary import NextTokens

Split = Callable[[Nodes, Tensor], Nodes]
Keep = Callable[[Nodes, Tensor | None, Tensor | None], Tensor]
"""The flat indices `[B, k]` of the children `[B, m, n]` to keep. If they are tokens, it is also told the beam
slot and the block `[B, m]` of each group."""


def select(
    beam: Nodes,
    next_tokens: NextTokens,
    k: int | None = None,
    splits: tuple[Split, Split] = (Nodes.split, Nodes.split),
) -> Step:
    """The k children of the beam that have the largest G. By default k is the width of the beam.

    Other `splits` put another score in the place of G.
    """

    def largest(children: Nodes, *_: Tensor | None) -> Tensor:
        gumbels = children.gumbels.flatten(1)
        return gumbels.topk(min(k or beam.gumbels.shape[1], gumbels.shape[1])).indices

    return descend(beam, next_tokens, largest, splits)


def descend(
    beam: Nodes, next_tokens: NextTokens, keep: Keep, splits: tuple[Split, Split] = (Nodes.split, Nodes.split)
) -> Step:
    """Split the beam into blocks of tokens, and then the blocks that are kept into tokens."""
    all_blocks = splits[0](beam, next_tokens.block_log_probs(next_tokens.rows))
    index = keep(all_blocks, None, None)
    blocks, pruned_blocks = _parted(all_blocks, index)
    parents, block_ids = index // next_tokens.blocks.count, index % next_tokens.blocks.count
    rows = next_tokens.rows.gather(1, parents)
    if torch.compiler.is_compiling():
        rows, block_ids, *fields = _stored([rows, block_ids, *blocks])
        blocks = Nodes(*fields)

    tokens, token_log_probs = next_tokens.within(rows, block_ids)
    children = splits[1](blocks, token_log_probs)
    index = keep(children, parents, block_ids)
    survivors, pruned_tokens = _parted(children, index)
    return Step(
        survivors,
        parents.gather(1, index // tokens.shape[2]),
        tokens.flatten(1).gather(1, index),
        pruned=(Pruned(*pruned_blocks), Pruned(*pruned_tokens, parents)),
    )


def beam_search(engine: Engine, root_keys: Tensor, k: int, policy: Policy = select) -> Tree:
    """Grow a beam for each key `[inputs, repeats]` in lockstep, letting `policy` select the survivors."""
    tree, beam = Tree(engine, root_keys), Nodes.roots(root_keys.to(engine.device), k)
    tree.drawn = np.pad(tree.roots[:, None], ((0, 0), (0, k - 1)), constant_values=-1)
    watched = None if engine.watched is None else engine.watched[tree.prefixes[tree.roots].tolist(), None]
    if engine.static_steps:
        tree.vocab_size, steps = engine.static_steps(beam, policy, watched)
        for step in on_host(steps):
            tree.drawn = tree.expand(tree.drawn, *step)
        return tree

    blocks = None
    for depth in count():
        if not (is_open := tree.status[tree.drawn] == OPEN).any():
            break
        prefixes = np.where(is_open, tree.prefixes[tree.drawn], -1)
        wanted = np.unique(prefixes[is_open])
        order, logits = engine.runner.logits(tree.trie, wanted, wanted)
        logits, rows = (
            engine.rules.scores(tree.trie, order, logits),
            torch.from_numpy(places(prefixes, order)),
        )
        next_tokens = NextTokens(logits, rows.to(engine.device), engine.temperature, depth, blocks)
        step = policy(beam, next_tokens)
        tree.drawn = tree.expand(tree.drawn, *on_host([(step, next_tokens.predictions(watched))])[0])
        beam, blocks, tree.vocab_size = step.nodes, next_tokens.blocks, logits.shape[1]
        del logits, next_tokens  # so that two passes' logits are never held at once
    return tree


@torch.library.custom_op("sbs_decode::stored", mutates_args=())
def _stored(tensors: list[Tensor]) -> list[Tensor]:
    """Inductor fuses nothing across this. It writes a broken kernel if two loops share a gathered value."""
    return [each.clone() for each in tensors]


_stored.register_fake(lambda tensors: [each.clone() for each in tensors])


def _parted(children: Nodes, index: Tensor) -> tuple[Nodes, tuple[Tensor, Tensor]]:
    """The children `[B, m, n]` at the flat `index`, and the total φ and largest G `[B, m]` of the others."""
    flat = Nodes(*(field.flatten(1) for field in children))
    log_probs, gumbels = (field.scatter(1, index, -math.inf).view_as(children.gumbels) for field in flat[:2])
    return flat.gather(index), (log_probs.logsumexp(2), gumbels.amax(2))
