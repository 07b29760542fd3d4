"""What an engine must provide to be searched in rounds."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class Request(NamedTuple):
    """Continue this prefix to its end, with these first tokens banned."""

    input: int
    prefix: tuple[int, ...]
    """The tokens generated so far. They may already be a whole sequence."""
    banned: Mapping[int, float]
    """The tokens that may not come next, each with its log-probability there."""
    n: int
    """The number of independent draws. It is 1 if any token is banned."""
    seed: int
    """Below 2^62. A request that is tried again must keep it, or failures would favour short outputs."""


class Continuation(NamedTuple):
    """One draw. All log-probabilities are those of the distribution without the ban."""

    tokens: Sequence[int]
    """What follows the prefix: nothing, if that was a whole sequence."""
    log_probs: Sequence[float]
    top_log_probs: Sequence[Mapping[int, float]]
    """For each step, any number of the likeliest tokens that were not banned. An entry of -inf says that
    all tokens that are not listed are impossible. Longer lists save requests."""
    truncated: bool = False
    log_allowed_mass: float = 0.0
    """The log of the total probability of the first tokens that were not banned."""


Continue = Callable[[Request], Sequence[Continuation]]
"""Returns the n draws, or none if every possible token is banned. It is called from several threads."""
