"""Continue a sample from k to k + n rows, running the model on n prefixes per step.

With the k drawn sequences taken out of the tree, a node's G becomes the largest G still left below it,
which the trace of the first search records. Beam search of width n on those values finds the next n.
"""

import math
from collections.abc import Sequence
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


def continue_search(engine: Engine, first: Samples, n: Sequence[int], tolerance: float = math.inf) -> Samples:
    """`first` with `n[i]` more draws for input i. The engine may round log-probabilities by `tolerance`."""
    first = first.to(engine.device)
    wanted, sizes = torch.tensor(n, device=engine.device), first.valid.sum(1)
    trace, old_threshold = first["trail"], first["threshold"][:, None]
    residuals = Residuals(trace)
    has_changed = torch.zeros_like(old_threshold, dtype=torch.bool)
    is_wanted = torch.arange(max(n), device=engine.device) < wanted[:, None]

    def policy(beam: Nodes, next_tokens: NextTokens) -> Step:
        step = select(beam, next_tokens)
        is_known, before, residual = residuals.look_up(step.nodes)
        slack = tolerance * math.sqrt(next_tokens.depth + 1)
        has_moved = (step.nodes.log_probs - before.log_probs).abs() > slack
        was_missed = ~is_known & (step.nodes.gumbels > old_threshold + slack)
        has_changed.logical_or_((has_moved | was_missed).any(1, keepdim=True))

        is_best = torch.zeros_like(is_known).scatter_(1, residual.gumbels.topk(max(n)).indices, is_wanted)
        return step.drop(~is_best | (residual.gumbels == -math.inf), residual)

    # The beam has slots for the old rows too, so that their paths cannot crowd out new ones.
    more = traced_search(engine, trace.keys[:, 0], int((sizes + wanted).max()), policy)
    if has_changed.any():
        raise ChangedModelError
    both = first.followed_by(more)
    draws_first = (~both.valid).int().argsort(stable=True)
    return replace(
        both.take(draws_first[:, : max(widths_after(first, n))]),
        threshold=more.threshold,
        log_unsampled_mass=more.log_unsampled_mass,
        trail=more["trail"].followed_by(trace),
    )


def widths_after(first: Samples, n: Sequence[int]) -> list[int]:
    """The rows that each input takes after n more. Fillers for which no sequence was left still count."""
    if first.draws is not None:
        widths = first.draws["keys_wanted"]
    else:
        is_whole = first["log_unsampled_mass"] == -math.inf
        widths = first.valid.sum(1).masked_fill(is_whole, first.valid.shape[1])
    return [width + count for width, count in zip(widths.tolist(), n, strict=True)]
