"""Split the best children off the rests of any nodes of a tree.

The Gumbels are those of the unconstrained tree. A child that a constraint forbids is discarded after it has
had its share of them, so the valid sequences keep their order, and a rest's G bounds those below it.
"""

import math
import sys

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import ChangedModelError
from sbs_decode.search.beam import descend
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.table import Array, places
from sbs_decode.search.tree import EXPANDED, Tree, on_host
from sbs_decode.search.vocabulary import Blocks, NextTokens

# A prefix with no more allowed children than this lists them all, which spares it a second pass.
_FEW_CHILDREN = 32


class Expansion:
    def __init__(self, tree: Tree, tolerance: float) -> None:
        self._tree, self._tolerance = tree, tolerance
        self._blocks: Blocks | None = None

    def __call__(self, nodes: Array, prefixes: Array, logits: Tensor, floors: Array, sizes: Array) -> Array:
        """The new children of `nodes`, which come search by search, given the logits of their `prefixes`.

        Search s needs none with a G below `floors[s]`, and no more than `sizes[s]`.
        """
        tree, engine = self._tree, self._tree.engine
        rows, searches = places(tree.prefixes[nodes], prefixes), tree.searches[nodes]
        logits = engine.rules.scores(tree.trie, prefixes, logits)
        next_tokens = NextTokens(
            logits, torch.from_numpy(rows[None]), engine.temperature, blocks=self._blocks
        )
        self._blocks, tree.vocab_size = next_tokens.blocks, logits.shape[1]
        lowest = np.maximum(floors[searches, None], -sys.float_info.max)
        is_again = tree.status[nodes] == EXPANDED
        allowed, has_listed = self._allowed(nodes, nodes[is_again], next_tokens)

        def keep(children: Nodes, parents: Tensor | None, blocks: Tensor | None) -> Tensor:
            log_probs, gumbels = children.log_probs[0].numpy(), children.gumbels[0].numpy()
            owners = np.arange(len(nodes)) if parents is None else parents[0].numpy()
            if allowed is not None:
                is_allowed = allowed.any(2) if blocks is None else allowed[owners, blocks[0].numpy()]
                log_probs[~is_allowed] = gumbels[~is_allowed] = -math.inf
            # The model rounds otherwise in another pass, and a child must not overtake a final leaf.
            if blocks is not None and is_again.any():
                np.minimum(gumbels, tree.rest_gumbels[nodes[owners], None], out=gumbels)
            is_high = gumbels >= lowest[owners]
            kept = _largest(gumbels, np.flatnonzero(is_high), searches[owners], sizes)
            if allowed is not None:
                is_present = gumbels > -math.inf
                counts = np.bincount(owners, is_present.sum(1), len(nodes))
                is_forced = is_present & (counts <= _FEW_CHILDREN * bool(engine.constraint))[owners, None]
                if blocks is None:  # a block's G and φ are too high if they count children that are gone
                    is_forced |= (is_present & has_listed) | (is_high & is_again[:, None])
                is_forced.flat[kept] = True
                kept = np.flatnonzero(is_forced)
            return torch.from_numpy(kept[None])

        beam = Nodes(
            *(torch.from_numpy(each[nodes[None]]) for each in (tree.log_probs, tree.gumbels, tree.noise_keys))
        )
        watched = engine.watched
        if watched is not None:
            watched = watched.cpu()[torch.from_numpy(tree.prefixes[searches[None]])]
        step = descend(beam, next_tokens, keep), next_tokens.predictions(watched)
        return tree.expand(nodes[None], *on_host([step])[0])[0]

    def _allowed(self, nodes: Array, again: Array, next_tokens: NextTokens) -> tuple[Array | None, Array]:
        """`[N, blocks, size]`: the children that are allowed and not yet listed, unless all are.

        With them come the blocks that hold a listed child.
        """
        tree, blocks, constraint = self._tree, next_tokens.blocks, self._tree.engine.constraint
        has_listed = np.zeros((len(nodes), blocks.count), bool)
        if tree.states and constraint:
            states = tree.states.of(tree.trie, tree.prefixes[nodes])
            allowed = constraint.allowed(states, blocks.vocab_size).numpy()
            allowed = np.pad(allowed, ((0, 0), (0, blocks.count * blocks.size - blocks.vocab_size)))
        elif len(again):
            allowed = np.ones((len(nodes), blocks.count * blocks.size), bool)
        else:
            return None, has_listed
        if len(again):
            listed = np.flatnonzero(np.isin(tree.parents[: tree.size], again))
            owners, tokens = places(tree.parents[listed], nodes), tree.trie.tokens[tree.prefixes[listed]]
            allowed[owners, tokens], has_listed[owners, tokens // blocks.size] = False, True
            now = next_tokens.log_probs(next_tokens.rows[0, owners], torch.from_numpy(tokens[:, None]))[:, 0]
            changes = now.numpy() - (tree.log_probs[listed] - tree.log_probs[nodes[owners]])
            # Rounding can move a token across a cut such as top-p.
            if (np.abs(changes[np.isfinite(changes)]) > self._tolerance).any():
                raise ChangedModelError
        return allowed.reshape(len(nodes), blocks.count, blocks.size), has_listed


def _largest(gumbels: Array, candidates: Array, searches: Array, sizes: Array) -> Array:
    """The `sizes[s]` best of the flat `candidates` for each search s, given that of each row of `gumbels`."""
    counts = np.bincount(searches[candidates // gumbels.shape[1]], minlength=len(sizes))
    if not (is_over := counts > sizes).any():
        return candidates
    values, ends, is_kept = gumbels.ravel()[candidates], counts.cumsum(), np.ones(len(candidates), bool)
    for end, count, size in zip(ends[is_over], counts[is_over], sizes[is_over], strict=True):
        start = end - count
        is_kept[start + values[start:end].argpartition(count - size)[: count - size]] = False
    return candidates[is_kept]
