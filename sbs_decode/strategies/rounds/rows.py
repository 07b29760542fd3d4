"""The sequences of a search as `Samples`."""

import math
from collections import defaultdict

import torch
from torch.nn.utils.rnn import pad_sequence

from sbs_decode.samples import Samples
from sbs_decode.strategies.rounds.search import Search
from sbs_decode.strategies.rounds.trie import Node


def as_samples(search: Search, width: int = 1) -> Samples:
    """The sample of one input, with fillers up to `width` rows."""
    taken: defaultdict[Node, set[int]] = defaultdict(set)
    rows = []
    for leaf in search.leaves:
        steps = leaf.node.steps()
        for node, token in steps:
            taken[node].add(token)
        rows.append([(token, node.known[token], node.log_residual(taken[node])) for node, token in steps])
    fillers = width - len(rows)
    table = [torch.tensor(row, dtype=torch.float64).view(-1, 3) for row in rows + [[]] * fillers]
    tokens, token_log_probs, token_log_residuals = pad_sequence(table, batch_first=True)[None].unbind(-1)
    lengths = torch.tensor([[*map(len, table)]])
    gumbels = [-leaf.log_time for leaf in search.leaves] + [-math.inf] * fillers
    return Samples.from_rows(
        tokens=tokens.long(),
        token_log_probs=token_log_probs,
        token_log_residuals=token_log_residuals,
        lengths=lengths,
        log_probs=token_log_probs.sum(-1).masked_fill(lengths == 0, -math.inf),
        valid=lengths > 0,
        truncated=torch.tensor([[leaf.truncated for leaf in search.leaves] + [False] * fillers]),
        gumbels=torch.tensor([gumbels], dtype=torch.float64),
        threshold=torch.tensor([search.threshold], dtype=torch.float64),
        log_unsampled_mass=torch.tensor([search.log_unsampled_mass], dtype=torch.float64),
        settings={},
    )
