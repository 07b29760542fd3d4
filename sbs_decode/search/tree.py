"""The record of a search: the nodes that it has drawn, and for each the *rest* below it that it has not.

The rest of a node is its total φ and largest G over the children that are not in the tree. Until a node is
expanded, that is all of it. The rests are disjoint and cover every sequence, so they give the threshold κ and
the unsampled mass, and they tell a search where to go on.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import UndefinedDistributionError
from sbs_decode.search.engine import Engine
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.prefixes import States, Trie
from sbs_decode.search.step import Step
from sbs_decode.search.table import Array, Table, ranks

EMPTY, OPEN, EXPANDED, FINISHED, TRUNCATED = range(5)

# The columns of a trail, after each node's parent, token and length.
_SAVED = ("status", "noise_keys", "log_probs", "gumbels", "rest_log_probs", "rest_gumbels", "entropies")


class Tree(Table):
    """The nodes of S searches. Node s is the root of search s, and node -1 stands for an empty slot."""

    searches: Array
    parents: Array
    prefixes: Array
    """Their numbers in `trie`."""
    status: Array
    noise_keys: Array
    log_probs: Array
    gumbels: Array
    rest_log_probs: Array
    rest_gumbels: Array
    entropies: Array
    """Of the next token."""
    drawn: Array
    """`[S, k]`: the leaves that the search has ended with."""
    vocab_size = 1
    """It is known after the first pass."""

    def __init__(self, engine: Engine, root_keys: Tensor) -> None:
        """One search for each of the keys `[inputs, repeats]`."""
        scores = dict.fromkeys(("log_probs", "gumbels", "rest_log_probs", "rest_gumbels"), -math.inf)
        super().__init__(
            searches=0, parents=-1, prefixes=0, status=EMPTY, noise_keys=0, entropies=0.0, **scores
        )
        self.engine, self.trie, self.roots = engine, Trie(engine.batch_size), np.arange(root_keys.numel())
        self.states = States(engine.constraint) if engine.constraint else None
        self._watched: list[tuple[Array, Tensor]] = []
        roots = (field[:, 0].numpy() for field in Nodes.roots(root_keys.cpu(), 1))
        self._add(self.roots, -1, self.roots // (len(self.roots) // engine.batch_size), OPEN, *roots)

    def expand(self, slots: Array, step: Any, predictions: Any) -> Array:
        """Record a `Step` from the nodes `slots`, given as numpy arrays. It returns the survivors' nodes."""
        rows, entropies, largest_logits, watched = predictions
        has_run = rows >= 0
        nodes, searches = slots[has_run], np.arange(len(slots))[:, None]
        self._check_defined(nodes, largest_logits[has_run])
        self.status[nodes], self.entropies[nodes] = EXPANDED, entropies[has_run]
        if watched is not None:
            self._watched.append((np.where(has_run, slots, -1).ravel(), watched.flatten(0, 1)))

        self.rest_log_probs[nodes] = self.rest_gumbels[nodes] = -math.inf
        for log_probs, gumbels, parents in step.pruned:
            where = ... if parents is None else (searches, parents)
            owners = slots[where][counts := has_run[where]]
            np.logaddexp.at(self.rest_log_probs, owners, log_probs[counts])
            np.maximum.at(self.rest_gumbels, owners, gumbels[counts])

        is_present = step.nodes.log_probs > -math.inf
        survivors = np.where(is_present, slots[searches, step.parents], -1)
        if (grew := is_present & has_run[searches, step.parents]).any():
            parents = survivors[grew]
            prefixes = self.trie.children(self.prefixes[parents], step.tokens[grew])
            children = (field[grew] for field in step.nodes)
            status = self._ends(prefixes, None if step.finished is None else step.finished[grew])
            survivors[grew] = self._add(self.searches[parents], parents, prefixes, status, *children)
            self._drop_incomplete(survivors[grew])
        return survivors

    def rests(self, drawn: Array) -> tuple[Array, Array]:
        """For each search, the total φ and the largest G of all that is not among the leaves `drawn`."""
        is_left = self.rest_gumbels > -math.inf
        is_left[drawn] = False
        log_probs, gumbels = np.full((2, len(self.roots)), -math.inf)
        np.logaddexp.at(log_probs, self.searches[is_left], self.rest_log_probs[is_left])
        np.maximum.at(gumbels, self.searches[is_left], self.rest_gumbels[is_left])
        return log_probs, gumbels

    def fields(self, is_ordered: bool) -> dict[str, Tensor]:
        """The drawn sequences as the fields of a sample, with those of Gumbel order if they have it."""
        drawn, trie, count = self.drawn, self.trie, len(self.roots)
        lengths = trie.lengths[self.prefixes[drawn]]
        paths, nodes = np.full((*drawn.shape, lengths.max() + 1), -1), drawn.copy()
        for length in range(lengths.max(), -1, -1):
            has_token = lengths >= length
            paths[has_token, length] = nodes[has_token]
            nodes[has_token] = self.parents[nodes[has_token]]
        before, after = np.where(paths[..., 1:] < 0, -1, paths[..., :-1]), paths[..., 1:]
        totals = np.where(paths < 0, 0, self.log_probs[paths])
        fields = {
            "tokens": trie.tokens[self.prefixes[after]],
            "token_log_probs": np.where(after < 0, 0, np.diff(totals)),
            "token_entropies": self.entropies[before],
            "lengths": lengths,
            "log_probs": self.log_probs[drawn],
            "valid": drawn >= 0,
            "truncated": self.status[drawn] == TRUNCATED,
            "max_length": np.full(count, self.engine.max_length),
            "vocab_size": np.full(count, self.vocab_size),
        }
        if is_ordered:
            fields["log_unsampled_mass"], fields["threshold"] = self.rests(drawn)
            fields |= {"gumbels": self.gumbels[drawn], "root_keys": self.noise_keys[self.roots]}
            fields["trail"] = self._trail()
        tensors = {name: torch.from_numpy(field).to(self.engine.device) for name, field in fields.items()}
        return tensors | ({"reference_probs": self._watched_at(before)} if self._watched else {})

    @classmethod
    def from_trail(cls, engine: Engine, root_keys: Tensor, trail: Tensor, vocab_size: int) -> Tree:
        """The tree that `fields` wrote down."""
        tree, table = cls(engine, root_keys), trail.cpu().numpy()
        searches, places = np.nonzero(table[..., 3] != EMPTY)
        order = table[searches, places, 2].argsort(stable=True)
        searches, places = searches[order], places[order]
        parents, tokens, lengths, *columns = table[searches, places].T
        nodes = np.zeros(table.shape[:2], np.int64)
        nodes[searches, places] = np.arange(len(places))

        later = slice(tree.size, len(places))
        tree._append(
            len(places) - tree.size, searches=searches[later], parents=nodes[searches, parents][later]
        )
        for name, column in zip(_SAVED, columns, strict=True):
            getattr(tree, name).view(np.int64)[: tree.size] = column
        for level in np.split(np.arange(tree.size), np.flatnonzero(np.diff(lengths)) + 1)[1:]:
            tree.prefixes[level] = tree.trie.children(tree.prefixes[tree.parents[level]], tokens[level])
        tree.vocab_size = vocab_size
        return tree

    def _trail(self) -> Array:
        """`[S, M, 10]`: the nodes of each search, with floats as their bits and with zeros for padding."""
        nodes, places = self.searches[: self.size].argsort(stable=True), np.zeros(self.size + 1, np.int64)
        places[nodes] = ranks(self.searches[nodes])
        prefixes = self.prefixes[nodes]
        columns = [places[self.parents[nodes]], self.trie.tokens[prefixes], self.trie.lengths[prefixes]]
        columns += [getattr(self, name)[nodes].view(np.int64) for name in _SAVED]
        trail = np.zeros((len(self.roots), places.max() + 1, len(columns)), np.int64)
        trail[self.searches[nodes], places[nodes]] = np.stack(columns, 1)
        return trail

    def _add(self, searches: Array, parents: Any, prefixes: Array, status: Any, *nodes: Array) -> Array:
        log_probs, gumbels, noise_keys = nodes
        scores = {"log_probs": log_probs, "gumbels": gumbels, "noise_keys": noise_keys}
        scores |= {"rest_log_probs": log_probs, "rest_gumbels": gumbels}
        links = {"searches": searches, "parents": parents, "prefixes": prefixes}
        return self._append(len(searches), status=status, **links, **scores)

    def _ends(self, prefixes: Array, is_finished: Array | None = None) -> Array:
        is_longest = self.trie.lengths[prefixes] == self.engine.max_length
        if is_finished is None:
            is_finished = self.engine.rules.finished(self.trie, prefixes)
        return np.where(is_finished, FINISHED, np.where(is_longest, TRUNCATED, OPEN))

    def _drop_incomplete(self, nodes: Array) -> None:
        if self.states and self.engine.constraint:
            leaves = nodes[self.status[nodes] >= FINISHED]
            is_complete = map(
                self.engine.constraint.is_complete, self.states.of(self.trie, self.prefixes[leaves])
            )
            invalid = leaves[~np.fromiter(is_complete, bool)]
            self.rest_log_probs[invalid] = self.rest_gumbels[invalid] = -math.inf

    def _check_defined(self, nodes: Array, largest_logits: Array) -> None:
        if not (is_defined := np.isfinite(largest_logits)).all():
            place = int(is_defined.argmin())
            prefix = self.prefixes[nodes[place, None]]
            index, [tokens] = self.trie.inputs[prefix].item(), self.trie.sequences(prefix)
            raise UndefinedDistributionError.after(index, tokens, largest_logits[place] < 0)

    def _watched_at(self, nodes: Array) -> Tensor:
        """`[S, k, M, T]`, given the nodes `[S, k, T]` at which the tokens were drawn."""
        owners, probs = zip(*self._watched, strict=True)
        rows = np.zeros(self.size + 1, np.int64)
        rows[np.concatenate(owners)] = np.arange(sum(map(len, owners)))
        rows_on_device = torch.from_numpy(np.where(nodes < 0, -1, rows[nodes])).to(probs[0].device)
        table = torch.cat([*probs, torch.zeros_like(probs[0][:1])])
        return table[rows_on_device].transpose(2, 3).contiguous().to(self.engine.device)


def on_host(steps: list[tuple[Step, Any]]) -> list[Any]:
    """Steps and their predictions as `Tree.expand` takes them, after one wait for the device."""
    tensors = [
        field
        for step, predictions in steps
        for fields in (step.nodes, step[1:3], *step.pruned, step[4:], predictions[:3])
        for field in fields
        if field is not None
    ]
    if not tensors[0].is_cpu:
        words = torch.cat([each.flatten().view(torch.int64) for each in tensors]).cpu()
        parts = zip(words.split([each.numel() for each in tensors]), tensors, strict=True)
        tensors = [part.view(each.dtype).view(each.shape) for part, each in parts]
    arrays = (each.numpy() for each in tensors)

    def taken(fields: Any) -> list[Any]:
        return [None if field is None else next(arrays) for field in fields]

    return [
        (
            Step(Nodes(*taken(step.nodes)), *taken(step[1:3]), [*map(taken, step.pruned)], *taken(step[4:])),  # type: ignore
            [*taken(predictions[:3]), predictions.watched],
        )
        for step, predictions in steps
    ]
