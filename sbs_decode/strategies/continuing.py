"""Continue a sample from k to k + n rows, running the model on n prefixes per step.

With the k drawn sequences taken out of the tree, a node's G becomes the largest G still left below it,
which the trace of the first search records. Beam search of width n on those values finds the next n.
"""

import math
from dataclasses import replace

import torch

from sbs_decode.core.engine import Engine
from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.search import select
from sbs_decode.core.step import Step
from sbs_decode.core.trace import Residuals
from sbs_decode.core.vocabulary import NextTokens
from sbs_decode.errors import ChangedModelError
from sbs_decode.samples import Samples
from sbs_decode.strategies.stochastic_beam import traced_search


def continue_search(engine: Engine, first: Samples, n: int, tolerance: float) -> Samples:
    """`first` with n more rows. The engine may round each token's log-probability by `tolerance`."""
    first = first.to(engine.device)
    trace, old_threshold = first["trail"], first["threshold"][:, None]
    residuals = Residuals(trace)
    has_changed = torch.zeros_like(old_threshold, dtype=torch.bool)

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        step = select(beam, next_tokens)
        is_known, before, residual = residuals.look_up(step.nodes)
        slack = tolerance * math.sqrt(next_tokens.depth + 1)
        has_moved = (step.nodes.log_probs - before.log_probs).abs() > slack
        was_missed = ~is_known & (step.nodes.gumbels > old_threshold + slack)
        has_changed.logical_or_((has_moved | was_missed).any(1, keepdim=True))

        is_best = torch.zeros_like(is_known).scatter_(1, residual.gumbels.topk(n).indices, True)
        return step.drop(~is_best | (residual.gumbels == -math.inf), residual)

    # The beam has slots for the old rows too, so that their paths cannot crowd out new ones.
    more = traced_search(engine, trace.keys[:, 0], first.valid.shape[1] + n, policy)
    if has_changed.any():
        raise ChangedModelError
    new_rows = (~more.valid).int().argsort(stable=True)[:, :n]
    return replace(
        first.followed_by(more.take(new_rows)),
        threshold=more.threshold,
        log_unsampled_mass=more.log_unsampled_mass,
        trail=more["trail"].followed_by(trace),
    )
