"""Choose the walk, the cache and the layers for a request, and log the choice with its reasons."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from sbs_decode.hf import compat
from sbs_decode.hf.engine.buffers import Buffers, ReusedBuffers
from sbs_decode.hf.engine.clone import changes_frequencies
from sbs_decode.hf.engine.fast_layers import layers_of
from sbs_decode.hf.engine.fixed_rows import FixedRows
from sbs_decode.hf.engine.masked_cache import MAX_MASKED_ROWS, MaskedCache
from sbs_decode.hf.engine.optimizing import graph_buffers
from sbs_decode.hf.engine.padding import is_misled_by_padding
from sbs_decode.hf.engine.pool_cache import PoolCache
from sbs_decode.hf.engine.positions import PositionGuard
from sbs_decode.hf.engine.prefill import Prefill
from sbs_decode.hf.engine.rows import RowDecoder
from sbs_decode.hf.engine.tree import TreeRunner, can_use_tree
from sbs_decode.hf.engine.unpadded import UnpaddedDecoders
from sbs_decode.hf.generate.catalogue import CatalogueConstraint, SkippingRunner
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.generate.rules import RequestRules
from sbs_decode.hf.generate.stock_processors import reads_no_tokens
from sbs_decode.hf.limits import position_limit
from sbs_decode.search.devices import float64_device
from sbs_decode.search.engine import Constraint, Engine
from sbs_decode.search.levels import LevelRunner

_log = logging.getLogger("sbs_decode")


@contextmanager
def planned(
    request: Request, k: int, repeats: int = 1, is_default: bool = True, constraint: Constraint | None = None
) -> Iterator[Engine]:
    """An engine for `repeats` searches of about k rows per input, by the default strategy or another."""
    rules, model, guard = RequestRules(request, k), request.model, PositionGuard(request)
    with guard.within(np.arange(len(request.prompts)), np.zeros(1, np.int64)):
        rows = UnpaddedDecoders(request) if is_misled_by_padding(request) else RowDecoder(Prefill(request))
    prefill, device = rows.prefill, rows.prefill.logits.device
    is_on_cpu = not _is_accelerator(device) and all(each.layer.keys.is_cpu for each in prefill.reads.values())

    no_tree = _first(
        (request.foreign_code, f"the model runs {request.foreign_code}, which is no library's code"),
        (
            type(rows) is UnpaddedDecoders,
            "padding would mislead the model, so each length of prompt runs apart",
        ),
        (
            not can_use_tree(prefill),
            "the architecture, or a window that the prompt fills, needs the model's cache",
        ),
        (
            not is_on_cpu and not constraint and k * repeats > MAX_MASKED_ROWS,
            "the beam is too wide for a mask",
        ),
    )
    lockstep = _first(
        (not is_default, "the strategy is a beam of its own"), (no_tree, "each prefix has a row")
    )
    no_frontier = lockstep or _first(
        (repeats > 1, "repeats share the passes of one depth"),
        (not is_on_cpu, "the model is on an accelerator"),
    )
    no_speculation = no_frontier or _first(
        (rules.user_callbacks, "your processor or criterion sees all rows at one length"),
        (not guard.fits(position_limit(model)), "the model's positions may run out"),
    )
    not_static = lockstep or _first(
        (not _is_accelerator(device), "the search's state is on the CPU"),
        (constraint, "the sample is conditional"),
        # In fixed shapes, finished rows run on.
        (rules.needs_host, "a processor or criterion needs the host"),
        (rules.reads_tokens and request.prompts.device != device, "the tokens are on another device"),
        (not guard.fits(guard.hard_limit), "the model's positions may run out"),
    )

    kept = (
        None
        if not_static or not all(map(reads_no_tokens, rules.processors))
        else _graph_buffers(request, guard, device)
    )
    with kept.lent() if kept else nullcontext() as buffers, rules.checked():
        static, cache = None, "a tree in a pool" if is_on_cpu else "a tree under a mask"
        if no_tree:
            guard.runner, cache = LevelRunner(rows, device), f"a row per prefix, since {no_tree}"
        elif is_on_cpu:
            guard.runner = TreeRunner(prefill, PoolCache(prefill, k * repeats))
            if (
                not rules.needs_host
                and type(mask := next(iter(rules.processors), None)) is CatalogueConstraint
            ):
                guard.runner = SkippingRunner(guard.runner, mask, prefill.logits)
        else:
            guard.runner = TreeRunner(prefill, MaskedCache(prefill, k * repeats, buffers or Buffers()))
            static = None if not_static else FixedRows(guard.runner, rules)

        if is_frontier := constraint is not None or not no_frontier:
            walk = (
                f"frontier without waiting or drafts, since {no_speculation}"
                if no_speculation
                else "frontier"
            )
        elif static:
            walk = "compiled beam" if static.is_compiled else "beam in fixed shapes"
        else:
            walk = f"beam, since {no_frontier if is_on_cpu else not_static}"
        if _log.isEnabledFor(logging.INFO):
            _log.info("walk: %s; cache: %s; layers: %s", walk, cache, layers_of(model))
        sizes = len(request.prompts), request.max_new_tokens, rules.temperature, float64_device(device)
        yield Engine(guard, rules, *sizes, constraint, None, is_frontier, not no_speculation, static)


def _first(*reasons: tuple[Any, str | None]) -> str | None:
    return next((reason for holds, reason in reasons if holds), None)


def _is_accelerator(device: torch.device) -> bool:
    """Whether a beam's own state would be on one."""
    return float64_device(device).type != "cpu"


def _has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _graph_buffers(request: Request, guard: PositionGuard, device: torch.device) -> ReusedBuffers | None:
    model = request.model
    if not _has_graphs(device) or request.config.disable_compile or request.adapters.per_input:
        return None
    # Past its stated limit a model may rebuild its table of positions. Some kinds of RoPE always may.
    is_fixed = guard.fits(position_limit(model)) and not any(map(changes_frequencies, model.modules()))
    return graph_buffers(model) if is_fixed and compat.can_be_one_graph(model) else None
