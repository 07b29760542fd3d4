"""The searches that `strategy` can name."""

from collections.abc import Callable

from sbs_decode.core.beam import Draw
from sbs_decode.core.noise import Seed
from sbs_decode.core.prefixes import SequenceModel
from sbs_decode.errors import InputError
from sbs_decode.strategies.design_beams import conditional_poisson_beam_search, systematic_beam_search
from sbs_decode.strategies.look_ahead import lazy_beam_search

Strategy = Callable[[SequenceModel, int, Seed, int], Draw]
"""Called with the model, k, the seed and the number of repeats."""

STRATEGIES: dict[str, Strategy] = {
    "stochastic_beam": lazy_beam_search,
    "conditional_poisson_beam": conditional_poisson_beam_search,
    "systematic_beam": systematic_beam_search,
}


def find_strategy(strategy: str | Strategy) -> Strategy:
    if callable(strategy):
        return strategy
    if strategy not in STRATEGIES:
        raise InputError(f"unknown strategy {strategy!r}: choose from {', '.join(map(repr, STRATEGIES))}")
    return STRATEGIES[strategy]
