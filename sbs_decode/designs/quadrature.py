"""Batched integrals of smooth functions that vanish at both ends of their interval."""

from collections.abc import Callable

import torch
from torch import Tensor

from .numerics import NEGLIGIBLE

_FIRST_NODES = 32
_MOST_NODES = 2**16
_CHUNK = 2**13  # nodes times units evaluated at once, to bound memory


def integrate(integrand: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, cost: int) -> Tensor:
    """∫ integrand over [low, high], both [..., 1], by the trapezoid rule.

    `integrand` maps nodes [nodes, ..., 1] to values [nodes, ..., m] at a `cost` of that many elements a node.
    The error squares when the step is halved, so a change of 1e-8 means the result is good to rounding.
    """

    def rectangle_rule(nodes: int, shift: float) -> Tensor:
        chunks = _grid(low, high, (torch.arange(nodes).to(low) + shift) / nodes).split(max(1, _CHUNK // cost))
        return sum(integrand(chunk).sum(0) for chunk in chunks) * (high - low) / nodes

    nodes = _FIRST_NODES
    estimate = rectangle_rule(nodes, 0)
    while nodes < _MOST_NODES:
        previous, estimate = estimate, (estimate + rectangle_rule(nodes, 0.5)) / 2
        if (estimate - previous).abs().max() < 1e-8:
            return estimate
        nodes *= 2
    raise RuntimeError(f"the integral has not converged on {nodes} nodes: the logits lie too far apart")


def log_integrate(log_integrand: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, cost: int) -> Tensor:
    """log ∫ exp(log_integrand), for one with a single peak. Shapes as in `integrate`, with m = 1."""
    shares = torch.linspace(0, 1, _FIRST_NODES + 1).to(low)
    with torch.no_grad():
        for _ in range(4):  # close in on the nodes that matter
            nodes, step = _grid(low, high, shares), (high - low) / _FIRST_NODES
            values = torch.cat([log_integrand(chunk) for chunk in nodes.split(max(1, _CHUNK // cost))])
            peak = values.amax(0)
            matters = values >= peak - NEGLIGIBLE
            low, high = nodes.where(matters, high).amin(0) - step, nodes.where(matters, low).amax(0) + step
    return peak + integrate(lambda t: (log_integrand(t) - peak).exp(), low, high, cost).log()


def _grid(low: Tensor, high: Tensor, shares: Tensor) -> Tensor:
    return low + (high - low) * shares.view(-1, *[1] * low.ndim)
