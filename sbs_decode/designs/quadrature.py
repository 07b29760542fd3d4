"""The trapezoid rule, for batches of smooth functions that vanish at both ends of their interval.

An interval is `low` and `high`, both [..., 1]. A function maps nodes [nodes, ..., 1] to values
[nodes, ..., m], and holds `cost` elements in memory for each node.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .numerics import NEGLIGIBLE

Function = Callable[[Tensor], Tensor]

_FIRST_NODES = 32
_MOST_NODES = 2**16
_CHUNK_ELEMENTS = 2**18


def integrate(integrand: Function, low: Tensor, high: Tensor, cost: int) -> Tensor:
    """∫ integrand, [..., m].

    The error squares when the step is halved, so a change of 1e-8 means the result is good to rounding.
    """

    def rectangle_rule(count: int, shift: float) -> Tensor:
        nodes = _grid(low, high, count, shift)
        return sum(integrand(chunk).sum(0) for chunk in chunks(nodes, cost)) * (high - low) / count

    count = _FIRST_NODES
    estimate = rectangle_rule(count, 0)
    while count < _MOST_NODES:
        previous, estimate = estimate, (estimate + rectangle_rule(count, 0.5)) / 2
        if (estimate - previous).abs().max() < 1e-8:
            return estimate
        count *= 2
    raise RuntimeError(f"the integral has not converged on {count} nodes: the logits lie too far apart")


def log_integrate(log_integrand: Function, low: Tensor, high: Tensor, cost: int) -> Tensor:
    """log ∫ exp(log_integrand), [..., 1], for one with a single peak."""
    low, high, peak = _close_in(log_integrand, low, high, cost, rounds=4)
    return peak + integrate(lambda t: (log_integrand(t) - peak).exp(), low, high, cost).log()


def discretize(
    log_density: Function, low: Tensor, high: Tensor, cost: int, count: int
) -> tuple[Tensor, Tensor]:
    """Nodes and probabilities, both [count, ..., 1], that stand for a density with a single peak."""
    low, high, _ = _close_in(log_density, low, high, cost, rounds=2)
    nodes = _grid(low, high, count)
    return nodes, torch.cat([*map(log_density, chunks(nodes, cost))]).softmax(0)


def chunks(nodes: Tensor, cost: int, dim: int = 0) -> tuple[Tensor, ...]:
    """A few nodes at a time, which bounds the memory."""
    return nodes.split(max(1, _CHUNK_ELEMENTS // cost), dim)


@torch.no_grad()
def _close_in(
    log_function: Function, low: Tensor, high: Tensor, cost: int, rounds: int
) -> tuple[Tensor, ...]:
    """The part of the interval where a function with a single peak matters, and about its largest value."""
    for _ in range(rounds):
        nodes, step = _grid(low, high, _FIRST_NODES, 0.5), (high - low) / _FIRST_NODES
        values = torch.cat([*map(log_function, chunks(nodes, cost))])
        peak = values.amax(0)
        matters = values >= peak - NEGLIGIBLE
        low, high = nodes.where(matters, high).amin(0) - step, nodes.where(matters, low).amax(0) + step
    return low, high, peak


def _grid(low: Tensor, high: Tensor, count: int, shift: float = 0) -> Tensor:
    """One node in each of `count` equal steps, at the share `shift` of the step."""
    shares = (torch.arange(count, dtype=low.dtype, device=low.device) + shift) / count
    return low + (high - low) * shares.view(-1, *[1] * low.ndim)
