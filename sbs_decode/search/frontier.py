"""Stochastic beam search in any order: always expand the nodes whose rests have the largest G.

A node's noise depends only on its path, so every order finds the same sequences, and a leaf is final once no
rest beats it (Maddison, Tarlow and Minka, 2014). A beam is this search for as long as nothing that it pruned
comes back. Here it does come back when a better entry dies under a constraint, or when more draws are wanted.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from sbs_decode.search.drafts import Drafts
from sbs_decode.search.expansion import Expansion
from sbs_decode.search.table import Array, places, ranks
from sbs_decode.search.tree import FINISHED, OPEN, Tree

# With many rows a pass is bound by arithmetic, so the prefixes that may not survive wait. With few it is
# bound by reading the weights, so spare rows verify drafts, and a step that they get right needs no pass.
_LEAST_ROWS, _ROWS_WITH_DRAFTS, _LONGEST_DRAFT = 16, 24, 8
# A pass has up to this many rows or logits. A huge beam takes a share instead, which keeps its steps few.
_MOST_ROWS, _MOST_LOGITS, _SLOTS_PER_ROW = 256, 2**23, 4
_ROW_MULTIPLE = 4  # a runner may round up to it
_TOLERATED_RISK = 0.6  # measured on translations; it decides only how many rows are wasted
_LOG_LIKELY = math.log(0.5)
# A search whose prefixes die runs one more for every few deaths, so that its passes stay few.
_DEATHS_PER_SLOT, _MOST_EXTRA_SLOTS = 4, 64
_SPARE_ENTRIES = 8


class Frontier:
    """Walks a tree until search s has `wanted[s]` final leaves, or nothing left.

    Args:
        may_grow: Whether `want` will be called, so that it pays to keep the next best entries at hand.
        budget: The most prefixes that a search may expand. One that needs more is `stuck`, and stops.
        tolerance: By how much a log-probability may differ when its node is expanded again.
    """

    def __init__(
        self,
        tree: Tree,
        wanted: Sequence[int],
        may_grow: bool = False,
        budget: float = math.inf,
        tolerance: float = math.inf,
    ) -> None:
        self.tree, self._engine, self._budget = tree, tree.engine, budget
        self._may_return = may_grow or tree.size > len(tree.roots) or self._engine.constraint is not None
        self._expansion, self._drafts = Expansion(tree, tolerance), Drafts(tree.trie, self._engine.guide)
        self.expansions, self._deaths = np.zeros((2, len(tree.roots)), np.int64)
        self._hot = np.arange(tree.size)
        """The best entries, by search and then by G. A step's cost depends on them, and not on the tree."""
        self._floors = np.full(len(tree.roots), -math.inf)
        """The largest G among each search's other entries."""
        self.stuck: dict[int, tuple[int, ...]] = {}
        """The tokens of the best open prefix of each search that has run out of its budget."""
        self._drafted: tuple[Array, torch.Tensor] | None = None
        self.want(np.array(wanted))

    def want(self, counts: Array) -> None:
        self.wanted = counts
        self._rank(self._hot)

    def leaves(self, counts: Array, width: int) -> Array:
        """`[S, width]`: the first `counts` final leaves of each search, and then -1."""
        searches, leaves = self.tree.searches[self._hot], np.full((len(counts), width), -1)
        is_taken = self._ranks < np.minimum(counts, self.finals)[searches]
        leaves[searches[is_taken], self._ranks[is_taken]] = self._hot[is_taken]
        return leaves

    def step(self) -> bool:
        """Expand some of the best entries, unless all searches are done."""
        if not self._to_expand.any():
            return False
        tree, (nodes, prefixes, logits) = self.tree, self._drafted_rows() or self._run_model()
        searches, gumbels = tree.searches[nodes], tree.rest_gumbels[nodes]
        self.expansions += np.bincount(searches, minlength=len(tree.roots))
        for place in np.flatnonzero(self.expansions[searches] > self._budget)[::-1]:
            [self.stuck[int(searches[place])]] = tree.trie.sequences(tree.prefixes[nodes[place, None]])
        children = self._expansion(nodes, prefixes, logits, self._floors, self._sizes)
        if self._engine.speculates:
            is_likely = tree.log_probs[children] > tree.log_probs[tree.parents[children]] + _LOG_LIKELY
            self._drafts.learn(tree.prefixes[children[is_likely & (tree.status[children] == OPEN)]])
        if self._engine.constraint is not None:
            is_dead = (tree.gumbels[nodes] == gumbels) & ~np.isin(gumbels, tree.rest_gumbels[children])
            self._deaths += np.bincount(searches[is_dead], minlength=len(tree.roots))
        self._rank(np.concatenate([self._hot, children]))
        return True

    def _rank(self, entries: Array) -> None:
        """Keep the best of these entries hot, and find the final leaves and the entries to expand."""
        tree, count = self.tree, len(self.wanted)
        self._widths = self.wanted + np.minimum(self._deaths // _DEATHS_PER_SLOT, _MOST_EXTRA_SLOTS)
        self._sizes = 2 * self._widths + _SPARE_ENTRIES if self._may_return else self._widths
        entries = entries[tree.rest_gumbels[entries] > -math.inf]
        entries = entries[np.lexsort((-tree.rest_gumbels[entries], tree.searches[entries]))]
        searches, gumbels = tree.searches[entries], tree.rest_gumbels[entries]
        places = ranks(searches)
        is_cold = (places >= self._sizes[searches]) | (gumbels < self._floors[searches])
        np.maximum.at(self._floors, searches[is_cold], gumbels[is_cold])
        self._hot, searches, self._ranks = entries[~is_cold], searches[~is_cold], places[~is_cold]

        is_leaf = tree.status[self._hot] >= FINISHED
        leaves = is_leaf.cumsum() - is_leaf
        leaves_ahead = leaves - leaves[np.arange(len(leaves)) - self._ranks]
        self.finals = np.bincount(searches[is_leaf & (leaves_ahead == self._ranks)], minlength=count)
        self._to_expand = (
            ~is_leaf & (self._ranks < self._widths[searches]) & (leaves_ahead < self.wanted[searches])
        )
        if self.stuck:
            self._to_expand &= ~np.isin(searches, [*self.stuck])
        self.is_done = np.bincount(searches[self._to_expand], minlength=count) == 0

        is_short = np.bincount(searches, minlength=count) < self._widths
        if (is_short := is_short & (self.finals < self.wanted) & (self._floors > -math.inf)).any():
            self._floors[is_short] = -math.inf
            returning = np.flatnonzero(is_short[tree.searches[: tree.size]])
            self._rank(np.concatenate([self._hot[~is_short[searches]], returning]))

    def _drafted_rows(self) -> tuple[Array, Array, torch.Tensor] | None:
        """The nodes to expand that the last pass has run as drafts, their prefixes, and the logits."""
        if self._drafted is not None:
            (drafts, logits), nodes = self._drafted, self._hot[self._to_expand]
            rows = places(self.tree.prefixes[nodes], drafts)
            if (is_drafted := rows >= 0).any():
                rows = np.unique(rows[is_drafted])
                return nodes[is_drafted], drafts[rows], logits[torch.from_numpy(rows)]
        self._drafted = None
        return None

    def _run_model(self) -> tuple[Array, Array, torch.Tensor]:
        """The nodes that one pass has run, their distinct prefixes, and the logits."""
        tree, engine = self.tree, self._engine
        speculates = engine.speculates and engine.runner.mixes_depths
        nodes = self._hot[self._likely_survivors() if speculates else self._to_expand]
        wanted = prefixes = np.unique(tree.prefixes[nodes])
        if speculates and (count := min(_LONGEST_DRAFT, _ROWS_WITH_DRAFTS // len(prefixes) - 1)) > 0:
            drafts = self._drafts.continuations(prefixes, count, engine.max_length, tree.vocab_size)
            wanted = np.concatenate([prefixes, np.setdiff1d(drafts, prefixes)])
        order, logits = engine.runner.logits(tree.trie, wanted, self._live())
        if len(order) > (own := int((places(order, prefixes) >= 0).sum())):  # the drafts come last
            self._drafted = order[own:], logits[own:]
        return nodes[places(tree.prefixes[nodes], order) >= 0], order[:own], logits[:own]

    def _live(self) -> Array | None:
        """The prefixes that the search may still go on from. Under a constraint, any may come back."""
        if self._engine.constraint is not None:
            return None
        is_live = ~self.is_done[self.tree.searches[self._hot]] if self._may_return else self._to_expand
        return self.tree.prefixes[self._hot[is_live]]

    def _likely_survivors(self) -> Array:
        """The places among the hot entries of those to expand now, which will probably stay among the best.

        A node holds a Poisson number of further draws above g, with mean exp(φ)·(exp(-g) - exp(-G)). Many
        are the same sequence, so an entry's margin to the end of the beam need allow only for its root.
        """
        tree, candidates = self.tree, np.flatnonzero(self._to_expand)
        if len(candidates) <= _LEAST_ROWS:
            return candidates
        nodes = self._hot[candidates]
        searches, gumbels = tree.searches[nodes], tree.rest_gumbels[nodes]
        cells = searches, ranks(searches)
        logs = np.full((2, len(self.wanted), cells[1].max() + 1), -math.inf)
        logs[0][cells], logs[1][cells] = tree.rest_log_probs[nodes], tree.rest_log_probs[nodes] - gumbels
        masses, own = np.logaddexp.accumulate(logs, 2)[:, *cells]
        ahead = np.exp(np.minimum(masses - gumbels, 100)) - np.exp(np.minimum(own, 50))
        risks = np.sqrt(np.abs(ahead)) / (self._widths[searches] - self._ranks[candidates])
        count = max(_LEAST_ROWS, int((risks < _TOLERATED_RISK).sum()))
        most = max(_MOST_ROWS, _MOST_LOGITS // tree.vocab_size, len(self._hot) // _SLOTS_PER_ROW)
        return np.sort(candidates[risks.argsort(stable=True)[: min(count + -count % _ROW_MULTIPLE, most)]])
