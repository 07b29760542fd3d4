"""The Horvitz-Thompson estimate of a population total, and estimates of its variance."""

from typing import Any, Literal

import torch
from torch import Tensor

from sbs_decode.errors import InputError, UnsupportedError

from .base import Design
from .numerics import TINY, pick


def horvitz_thompson(design: Design, sample: Tensor, values: Any) -> Tensor:
    """Σ_{i∈S} y_i / π_i, [...], for k-hot samples and values y, both [..., n].

    It is unbiased for the total of y over the units with π_i > 0. Values outside the sample are never read.
    """
    _, _, expanded = _expand(design, sample, values)
    return expanded.sum(-1)


def horvitz_thompson_variance(
    design: Design,
    sample: Tensor,
    values: Any,
    method: Literal["sen_yates_grundy", "deville"] = "sen_yates_grundy",
) -> Tensor:
    """An estimate [...] of the variance of `horvitz_thompson`, from the same sample.

    `sen_yates_grundy` is ½ Σ_{i,j∈S} (π_i·π_j / π_ij - 1)(y_i/π_i - y_j/π_j)². It is unbiased and needs the
    joints. `deville` needs only the marginals, and is nearly unbiased for designs of high entropy.
    """
    if method not in ("sen_yates_grundy", "deville"):
        raise InputError(f"method must be 'sen_yates_grundy' or 'deville', got {method!r}")
    units, pi, expanded = _expand(design, sample, values)
    if method == "deville":
        return _deville(design, pi, expanded)

    weights = pi[..., :, None] * pi[..., None, :] / _sampled_joints(design, units) - 1
    return (weights * (expanded[..., :, None] - expanded[..., None, :]).square()).sum((-2, -1)) / 2


def _expand(design: Design, sample: Tensor, values: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The drawn units i, their π_i and y_i / π_i, each [..., k]."""
    values = torch.as_tensor(values, dtype=torch.float64, device=design.p.device)
    if values.shape[-1:] != design.event_shape:
        raise InputError(f"values must have shape [..., n={design.n}], got {list(values.shape)}")
    chosen, values, pi = torch.broadcast_tensors(design.as_mask(sample), values, design.marginals)
    units = chosen.nonzero()[:, -1].view(*chosen.shape[:-1], design.k)
    pi = pi.gather(-1, units)
    if (pi == 0).any():
        raise InputError("the sample holds a unit that this design never draws")
    return units, pi, values.gather(-1, units) / pi


def _sampled_joints(design: Design, units: Tensor) -> Tensor:
    """π_ij [..., k, k] of the drawn units, if every pair of possible units can be drawn together."""
    advice = "method='deville' gives an approximation"
    if not design._draws_every_pair():
        raise InputError(
            f"no variance estimate is unbiased, as some pairs are never drawn together; {advice}"
        )
    try:
        if units.numel() * design.k < design.p.numel() * design.n:
            return design._joints_among(units)
        joints = design.joint_marginals  # many samples have more pairs than the population
    except NotImplementedError as error:
        raise UnsupportedError(f"{error}; {advice}") from None
    return pick(pick(joints, units[..., None, :]).mT, units[..., None, :])


def _deville(design: Design, pi: Tensor, expanded: Tensor) -> Tensor:
    """Σ(1 - π_i)(y_i/π_i - Σ a_j·y_j/π_j)² / (1 - Σa_i²), with a_i ∝ 1 - π_i summing to 1."""
    if ((pi < 1).sum(-1) == 1).any():
        raise InputError(f"a variance estimate needs two drawn units that are not certain; k is {design.k}")
    shares = (1 - pi) / (1 - pi).sum(-1, keepdim=True).clamp(min=TINY)
    centre = (shares * expanded).sum(-1, keepdim=True)
    return ((1 - pi) * (expanded - centre).square()).sum(-1) / (1 - shares.square().sum(-1))
