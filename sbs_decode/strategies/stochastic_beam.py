"""Stochastic beam search as a strategy: plain, under keys or a condition, or going on from a sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from sbs_decode.errors import FailedInputError, SearchBudgetError, UndefinedDistributionError
from sbs_decode.samples import Samples
from sbs_decode.search.beam import beam_search
from sbs_decode.search.checks import check_count, check_k
from sbs_decode.search.distinct import Tally
from sbs_decode.search.engine import Engine
from sbs_decode.search.frontier import Frontier
from sbs_decode.search.noise import Seed, root_keys
from sbs_decode.search.sequence_model import SequenceModel, engine_of
from sbs_decode.search.tree import Tree
from sbs_decode.strategies.distinct import count_keys

_BASE_BUDGET, _BUDGET_PER_KEY = 2000, 100


def stochastic_beam_search(model: SequenceModel, k: int, seed: Seed = None, repeats: int = 1) -> Samples:
    """Draw k sequences without replacement for each input, in order, `repeats` times independently."""
    check_count("repeats", repeats)
    return stochastic_beam(engine_of(model), root_keys(seed, model.batch_size, repeats), k)


def stochastic_beam(engine: Engine, noise_keys: Tensor, k: int) -> Samples:
    """One search for each of the root keys `[inputs, repeats]`."""
    check_k(k)
    if engine.prefers_frontier:
        return draw_rows(Tree(engine, noise_keys), [k] * noise_keys.numel())
    return Samples.from_tree(beam_search(engine, noise_keys, k), is_ordered=True)


def first_tree(engine: Engine, noise_keys: Tensor, k: int) -> Tree:
    """What the frontier starts from: the roots alone, or a beam of width k where that is faster."""
    return Tree(engine, noise_keys) if engine.prefers_frontier else beam_search(engine, noise_keys, k)


def draw_rows(tree: Tree, sizes: Sequence[int], tolerance: float = math.inf) -> Samples:
    """The first `sizes[s]` sequences of each search s."""
    frontier = Frontier(tree, sizes, tolerance=tolerance)
    while frontier.step():
        pass
    tree.drawn = frontier.leaves(frontier.wanted, max(sizes))
    return Samples.from_tree(tree, is_ordered=True)


def draw_keys(tree: Tree, tally: Tally, budget: int | None = None, tolerance: float = math.inf) -> Samples:
    """The draws that make up the tally's keys. A conditional search may expand `budget` prefixes."""
    engine, sizes = tree.engine, [count.k for count in tally.counts]
    wanted = [*map(tally.selection.first_round, sizes)]
    if engine.constraint is None:
        return count_keys(Frontier(tree, wanted, True, tolerance=tolerance), tally)

    budget = budget or _BASE_BUDGET + _BUDGET_PER_KEY * max(sizes)
    frontier = Frontier(tree, wanted, True, budget, tolerance)
    draws = count_keys(frontier, tally)
    expansions = draws.lengths.new_tensor(np.asarray(frontier.expansions))
    draws = replace(draws, expansions=expansions, settings=draws.settings | {"conditional": True})
    errors: dict[int, FailedInputError] = {}
    for search, index in enumerate(tree.prefixes[tree.roots].tolist()):
        if search in frontier.stuck:
            errors[index] = SearchBudgetError(
                index,
                f"needs more than the {budget} expanded prefixes that `max_expansions` allows, and was stuck "
                f"at {tally.shown(index, frontier.stuck[search])}: raise that budget, or use "
                "`conditional=False`, which masks each step and so samples another distribution",
            )
        elif not frontier.finals[search]:
            errors[index] = UndefinedDistributionError(
                index,
                f"has no valid output of up to {engine.max_length} tokens: the limit is too low, the model's "
                "tokens cannot spell one, or its settings rule them all out",
            )
    if not errors:
        return draws
    first = errors[min(errors)]
    first.failures, first.samples = {index: each.detail for index, each in errors.items()}, draws
    first.finished = [index for index in range(engine.batch_size) if index not in errors]
    raise first
