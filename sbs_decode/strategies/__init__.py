"""The searches that `strategy` can name."""

from collections.abc import Callable

from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.samples import Samples
from sbs_decode.search.engine import Engine
from sbs_decode.strategies.design_beams.conditional_poisson import ConditionalPoissonPolicy
from sbs_decode.strategies.design_beams.systematic import SystematicPolicy
from sbs_decode.strategies.stochastic_beam import stochastic_beam as _stochastic_beam

Strategy = Callable[[Engine, Tensor, int], Samples]
"""Called with the engine, the root key of each search `[inputs, repeats]`, and k."""

STRATEGIES: dict[str, Strategy] = {
    "stochastic_beam": _stochastic_beam,
    "conditional_poisson_beam": ConditionalPoissonPolicy.run,
    "systematic_beam": SystematicPolicy.run,
}


def find_strategy(strategy: str | Strategy) -> Strategy:
    if callable(strategy):
        return strategy
    if strategy not in STRATEGIES:
        raise InputError(f"unknown strategy {strategy!r}: choose from {', '.join(map(repr, STRATEGIES))}")
    return STRATEGIES[strategy]
