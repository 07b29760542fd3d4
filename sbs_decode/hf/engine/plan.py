"""Choose the walk, the cache and the layers for a request, and log the choice with its reasons."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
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
from sbs_decode.search.engine import Constraint, Engine, Runner
from sbs_decode.search.levels import LevelRunner

_log = logging.getLogger("sbs_decode")


@dataclass(frozen=True)
class _Obstacles:
    """Why a request cannot take each fast path, or None if it can."""

    tree: str | None
    frontier: str | None
    speculation: str | None
    fixed_shapes: str | None


@contextmanager
def planned(
    request: Request, k: int, repeats: int = 1, is_default: bool = True, constraint: Constraint | None = None
) -> Iterator[Engine]:
    """An engine for `repeats` searches of about k rows per input, by the default strategy or another."""
    rules, guard = RequestRules(request, k), PositionGuard(request)
    with guard.within(np.arange(len(request.prompts)), np.zeros(1, np.int64)):
        rows = UnpaddedDecoders(request) if is_misled_by_padding(request) else RowDecoder(Prefill(request))
    prefill, device = rows.prefill, rows.prefill.logits.device
    no = _obstacles(request, rules, guard, rows, k, repeats, is_default, constraint is not None)
    is_on_cpu = _is_on_cpu(prefill)  # before a cache takes over the prefill's keys
    may_compile = not no.fixed_shapes and all(map(reads_no_tokens, rules.processors))
    kept = _graph_buffers(request, guard, device) if may_compile else None

    with kept.lent() if kept else nullcontext() as buffers, rules.checked():
        static = None
        if no.tree:
            guard.runner, cache = LevelRunner(rows, device), f"a row per prefix, since {no.tree}"
        elif is_on_cpu:
            guard.runner, cache = _pool_runner(prefill, rules, k * repeats), "a tree in a pool"
        else:
            masked = TreeRunner(prefill, MaskedCache(prefill, k * repeats, buffers or Buffers()))
            guard.runner, cache = masked, "a tree under a mask"
            static = None if no.fixed_shapes else FixedRows(masked, rules)

        if is_frontier := constraint is not None or not no.frontier:
            walk = "frontier" + (
                f" without waiting or drafts, since {no.speculation}" if no.speculation else ""
            )
        elif static:
            walk = "compiled beam" if static.is_compiled else "beam in fixed shapes"
        else:
            walk = f"beam, since {no.frontier if is_on_cpu else no.fixed_shapes}"
        if _log.isEnabledFor(logging.INFO):
            _log.info("walk: %s; cache: %s; layers: %s", walk, cache, layers_of(request.model))
        sizes = len(request.prompts), request.max_new_tokens, rules.temperature, float64_device(device)
        guide = next((each for each in (constraint, *rules.processors) if _is_guide(each)), None)
        yield Engine(guard, rules, *sizes, constraint, None, is_frontier, not no.speculation, static, guide)


def _obstacles(
    request: Request,
    rules: RequestRules,
    guard: PositionGuard,
    rows: RowDecoder | UnpaddedDecoders,
    k: int,
    repeats: int,
    is_default: bool,
    is_conditional: bool,
) -> _Obstacles:
    prefill, device = rows.prefill, rows.prefill.logits.device
    is_too_wide = not _is_on_cpu(prefill) and not is_conditional and k * repeats > MAX_MASKED_ROWS
    tree = _first(
        (request.foreign_code, f"the model runs {request.foreign_code}, which is no library's code"),
        (
            type(rows) is UnpaddedDecoders,
            "padding would mislead the model, so each length of prompt runs apart",
        ),
        (
            not can_use_tree(prefill),
            "the architecture, or a window that the prompt fills, needs the model's cache",
        ),
        (is_too_wide, "the beam is too wide for a mask"),
    )
    lockstep = _first((not is_default, "the strategy is a beam of its own"), (tree, "each prefix has a row"))
    frontier = lockstep or _first(
        (repeats > 1, "repeats share the passes of one depth"),
        (not _is_on_cpu(prefill), "the model is on an accelerator"),
    )
    speculation = frontier or _first(
        (rules.user_callbacks, "your processor or criterion sees all rows at one length"),
        (not guard.fits(position_limit(request.model)), "the model's positions may run out"),
    )
    fixed_shapes = lockstep or _first(
        (not _is_accelerator(device), "the search's state is on the CPU"),
        (is_conditional, "the sample is conditional"),
        # In fixed shapes, finished rows run on.
        (rules.needs_host, "a processor or criterion needs the host"),
        (rules.reads_tokens and request.prompts.device != device, "the tokens are on another device"),
        (not guard.fits(guard.hard_limit), "the model's positions may run out"),
    )
    return _Obstacles(tree, frontier, speculation, fixed_shapes)


def _pool_runner(prefill: Prefill, rules: RequestRules, width: int) -> Runner:
    runner, mask = TreeRunner(prefill, PoolCache(prefill, width)), next(iter(rules.processors), None)
    if type(mask) is CatalogueConstraint and not rules.needs_host:
        return SkippingRunner(runner, mask, prefill.logits)
    return runner


def _is_guide(rule: Any) -> bool:
    return type(rule).__module__.startswith("sbs_decode.") and bool(getattr(rule, "forced", None))


def _first(*reasons: tuple[Any, str | None]) -> str | None:
    return next((reason for holds, reason in reasons if holds), None)


def _is_on_cpu(prefill: Prefill) -> bool:
    layers = (each.layer for each in prefill.reads.values())
    return not _is_accelerator(prefill.logits.device) and all(layer.keys.is_cpu for layer in layers)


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
