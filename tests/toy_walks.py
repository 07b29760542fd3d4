"""A Markov chain as an engine for each way of walking a tree, and what every walk must find."""

import math
from dataclasses import replace

import numpy as np
import torch
from toys import EOS, markov_model

from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.sequence_model import engine_of
from sbs_decode.search.vocabulary import NextTokens

WALKS = ("beam, then sweeps", "sweeps", "any depths", "waiting and drafts", "at random")


class Chain:
    """The runner and the rules of a chain. Given a generator, each pass takes only some of its prefixes."""

    def __init__(self, logits, generator=None):
        self.table, self.generator, self.passes = logits, generator, []
        self.mixes_depths = True

    def logits(self, trie, wanted, live):
        if self.generator:
            wanted = self.generator.choice(wanted, self.generator.integers(len(wanted)) + 1, replace=False)
        self.passes.append(trie.lengths[wanted].tolist())
        return wanted, self.table[np.where(trie.lengths[wanted], trie.tokens[wanted], -1)]

    def scores(self, trie, prefixes, logits):
        return logits

    def finished(self, trie, prefixes):
        return trie.tokens[prefixes] == EOS


def engine_for(walk, logits, max_length, batch_size=1, temperature=1.0, constraint=None):
    engine = engine_of(markov_model(logits, max_length, batch_size, temperature))
    if "sweeps" not in walk:
        chain = Chain(logits, np.random.default_rng(0) if walk == "at random" else None)
        engine = replace(engine, runner=chain, rules=chain, speculates=walk == "waiting and drafts")
    is_frontier = walk != "beam, then sweeps" or constraint is not None
    return replace(engine, constraint=constraint, prefers_frontier=is_frontier)


def all_gumbels(logits, max_length, temperature, root_key):
    """{sequence: its Gumbel}, best first, from the same noise as a search and with no pruning."""
    row, leaves = torch.tensor([0]), {}

    def visit(node, prefix):
        if len(prefix) == max_length or prefix[-1:] == (EOS,):
            leaves[prefix] = node.gumbels.item()
            return
        next_tokens = NextTokens(logits[prefix[-1] if prefix else -1][None], row, temperature)
        blocks = node.split(next_tokens.block_log_probs(row))
        _, within = next_tokens.within(row[:, None], torch.arange(next_tokens.blocks.count)[None])
        children = Nodes(*(field.flatten() for field in blocks.split(within)))
        for token in (children.log_probs > -math.inf).nonzero()[:, 0].tolist():
            visit(Nodes(*(field[[token]] for field in children)), (*prefix, token))

    visit(Nodes(*(field[0] for field in Nodes.roots(root_key, 1))), ())
    return dict(sorted(leaves.items(), key=lambda leaf: -leaf[1]))
