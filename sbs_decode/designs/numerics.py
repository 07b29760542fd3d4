"""Small tensor functions that the designs share."""

import torch
from torch import Generator, Tensor

FLOOR = -1e30  # stands in for log 0 where -inf would make a gradient NaN
TINY = 1e-100  # a denominator that turns 0/0 into 0
NEGLIGIBLE = 46.0  # sums and integrals may leave out a mass of e^-46 = 1e-20


def safe_log(x: Tensor) -> Tensor:
    """log x, with gradient 0 at x = 0."""
    return x.where(x > 0, 1).log().where(x > 0, -torch.inf)


def log_odds(p: Tensor) -> Tensor:
    """log(p / (1 - p)), with finite gradients at 0 and 1."""
    return safe_log(p) - safe_log(1 - p)


def relative_to_rank(logits: Tensor, rank: int) -> Tensor:
    """Finite logits [..., n], shifted so that the `rank`-th largest is 0, even if it was infinite."""
    anchor = logits.detach().topk(rank).values[..., -1:]
    return (logits - anchor).nan_to_num(0.0).clamp(FLOOR, -FLOOR)


def k_hot(indices: Tensor, n: int, dtype: torch.dtype = torch.bool) -> Tensor:
    """Indices [..., k] to indicators [..., n]."""
    return indices.new_zeros((*indices.shape[:-1], n), dtype=dtype).scatter_(-1, indices, 1)


def pick(values: Tensor, units: Tensor) -> Tensor:
    """The entries [..., m] of values [..., n] at units [..., m]. The leading dimensions broadcast."""
    batch = torch.broadcast_shapes(values.shape[:-1], units.shape[:-1])
    return values.expand(*batch, -1).gather(-1, units.expand(*batch, -1))


def uniform(shape: tuple[int, ...], device: torch.device, generator: Generator | None) -> Tensor:
    """Float64 noise in [0, 1), made on the generator's device."""
    source = device if generator is None else generator.device
    return torch.rand(shape, dtype=torch.float64, device=source, generator=generator).to(device)


def categorical(weights: Tensor, count: int, generator: Generator | None) -> Tensor:
    """Independent indices [..., count], drawn in proportion to weights [..., n]."""
    totals = weights.cumsum(-1)
    shares = 1 - uniform((*weights.shape[:-1], count), weights.device, generator)
    return torch.searchsorted(totals, shares * totals[..., -1:])


def bernstein_reach(variance: Tensor) -> Tensor:
    """The distance from its mean past which a sum of independent indicators has negligible mass."""
    return NEGLIGIBLE / 3 + (NEGLIGIBLE**2 / 9 + 2 * NEGLIGIBLE * variance).sqrt()
