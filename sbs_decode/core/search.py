"""Stochastic beam search (Kool, van Hoof and Welling, 2019).

Give every sequence an independent G ~ Gumbel(log p). The k largest are a sample without replacement.
A prefix's G is the largest G below it, so beam search on G finds those k exactly.
"""

import math
from collections.abc import Callable

from torch import Tensor

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.history import History
from sbs_decode.core.step import Policy, Pruned, Step
from sbs_decode.core.vocabulary import NextTokens

Split = Callable[[Nodes, Tensor], Nodes]


def select(
    beam: Nodes,
    next_tokens: NextTokens,
    k: int | None = None,
    splits: tuple[Split, Split] = (Nodes.split, Nodes.split),
) -> Step:
    """The k children of the beam that have the largest G. By default k is the width of the beam.

    The vocabulary has two levels, so the step descends twice: to the k best blocks of tokens, and then to
    the k best tokens in them. Other `splits` put another score in the place of G.
    """
    k = k or beam.keys.shape[1]
    all_blocks = splits[0](beam, next_tokens.block_log_probs(next_tokens.rows))
    blocks, index, pruned_blocks = _keep_largest(all_blocks, k)
    parents, block_ids = index // all_blocks.keys.shape[2], index % all_blocks.keys.shape[2]

    tokens, token_log_probs = next_tokens.within(next_tokens.rows.gather(1, parents), block_ids)
    survivors, index, pruned_tokens = _keep_largest(splits[1](blocks, token_log_probs), k)
    return Step(
        survivors,
        parents.gather(1, index // tokens.shape[2]),
        tokens.flatten(1).gather(1, index),
        pruned=(Pruned(*pruned_blocks), Pruned(*pruned_tokens, parents)),
    )


def search(
    engine: Engine, beam: Nodes, policy: Policy = select, observe: Callable[[Step], None] | None = None
) -> History:
    """Grow the beam from its roots to the end, letting `policy` select the survivors of each step."""
    engine.start(*beam.keys.shape)
    history = History(engine, beam)
    while not engine.is_done():
        step, predictions = engine.run(policy, beam)
        history.append(step, predictions)
        if observe:
            observe(step)
        beam = step.nodes
    return history.finish(engine)


def _keep_largest(children: Nodes, k: int) -> tuple[Nodes, Tensor, tuple[Tensor, Tensor]]:
    """The best k of children `[B, m, n]`, their flat indices, and the φ and G `[B, m]` of the others."""
    log_probs, gumbels, keys = (field.flatten(1) for field in children)
    largest, index = gumbels.topk(min(k, gumbels.shape[1]))
    kept = Nodes(log_probs.gather(1, index), largest, keys.gather(1, index))
    log_probs, gumbels = (
        field.scatter(1, index, -math.inf).view_as(children.keys) for field in (log_probs, gumbels)
    )
    return kept, index, (log_probs.logsumexp(2), gumbels.amax(2))
