"""Control variates whose coefficients are learnt from the other rows of the same sample, without bias.

Suppose that row i was drawn last. Given the others, it is a single draw from what they left. With m the mass
that is unsampled, Σ_j p_j·c_j + m·c_i is then unbiased for the mean of c (Des Raj, 1956), so the others may
choose c in any way. Given the set, the chance that i was last is its weight's surplus over p_i, divided by m.
"""

import torch
from torch import Tensor

from sbs_decode.estimators.thresholds import Thresholds

_ELEMENTS_AT_ONCE = 2**21


def left_out_estimate(thresholds: Thresholds, controls: Tensor, coefficients: Tensor) -> Tensor:
    """`[B]`, with mean 0 if `controls` `[B, k, C]` have it and no row affects its own `coefficients`."""
    covered = thresholds.log_probs.exp()[:, None] @ controls
    if_last = (coefficients * (covered + thresholds.anchor.exp()[:, None, None] * controls)).sum(2)
    return (thresholds.average(lambda surpluses: surpluses) * if_last).sum(1)


def mean_of_others(values: Tensor) -> Tensor:
    """For each row of `values` `[B, k, ...]`."""
    return (values.sum(1, keepdim=True) - values) / (values.shape[1] - 1)


def causal_ridge(
    causes: Tensor, outcomes: Tensor, worth: Tensor, last_causes: Tensor, penalty: Tensor
) -> Tensor:
    """`[B, k, M]`: for each row, the effects of `causes` `[B, k, M]` as the other rows show them.

    The effects are on the sum of `outcomes` `[B, k, C]`, each times the `worth` `[B, k, C]` that it has for
    that row. Each outcome has its own ridge regression, with an intercept and the row's `penalty` `[B, k]`,
    on the causes up to its entry in `last_causes` `[C]`. So the noise of an early outcome is never put down
    to a late cause. The regressions are nested, and one Cholesky factor solves them all.
    """
    _, k, count = causes.shape
    causes = causes - causes.mean(1, keepdim=True)
    both = torch.cat([causes, outcomes - outcomes.mean(1, keepdim=True)], 2)
    moments, effects = causes.mT @ both, []
    for rows in torch.arange(k).split(max(1, _ELEMENTS_AT_ONCE // moments.numel())):
        # The factor moves the centre to the mean of the others.
        others = moments[:, None].addcmul(causes[:, rows, :, None], both[:, rows, None], value=-k / (k - 1))
        root = torch.linalg.cholesky(others[..., :count] + penalty[:, rows, None, None] * torch.eye(count))
        by_last = torch.zeros_like(root).index_add_(
            3, last_causes, others[..., count:] * worth[:, rows, None]
        )
        whitened = torch.linalg.solve_triangular(root, by_last, upper=False).triu().sum(3, keepdim=True)
        effects.append(torch.linalg.solve_triangular(root.mT, whitened, upper=True)[..., 0])
    return torch.cat(effects, 1)
