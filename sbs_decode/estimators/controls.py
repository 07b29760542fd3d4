"""Control variates: functions of the sequence whose mean is known, subtracted to cancel another's noise.

The estimate stays unbiased only if their coefficients are not fitted on the rows that they correct.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.arguments import Sample, as_values
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.estimators.keyed import check_is_plain
from sbs_decode.estimators.weights import Weighting, refuse_own_weights
from sbs_decode.text.references import EOS_END


def free_controls(sample: Sample) -> Tensor:
    """`[B, k, 1 or 2]`: sums over a row's steps of what happened less what the step predicted."""
    check_is_plain(sample, "`free_controls`")
    if sample.token_entropies is None or sample.token_entropies.isnan().any():
        raise InputError("`free_controls` needs each step's entropy, and this sample has none")
    controls = [-(sample.token_log_probs + sample.token_entropies).sum(-1)]
    if sample.reference_probs is not None:
        inputs = torch.arange(len(sample.valid), device=sample.valid.device)
        place = (sample["reference_ends"] == EOS_END).int().argmax(1)
        is_real = torch.arange(sample.tokens.shape[2], device=inputs.device) < sample.lengths[..., None]
        is_eos = is_real & (sample.tokens == sample["reference_tokens"][inputs, place, None, None])
        controls.append(is_eos.sum(-1) - sample.reference_probs[inputs, :, place].double().sum(-1))
    return torch.stack(controls, -1)


def with_controls(
    plain: Estimate, weighting: Weighting, values: Any, controls: Any, means: Any, coefficients: Any
) -> Estimate:
    """Nothing bounds a control on the sequences not drawn, so the interval stays that of `plain`."""
    valid = weighting.counted
    values, controls = as_values(values, valid), as_values(controls, valid, name="controls")
    columns, controls = values.reshape(*valid.shape, -1), controls.reshape(*valid.shape, -1).detach()
    shape = len(valid), controls.shape[2]
    controls = controls - _broadcast("control_means", means, shape, valid)[:, None]
    if coefficients is None:
        slopes = _fitted_on_others(weighting, columns.detach(), controls)
    else:
        slopes = _broadcast("coefficients", coefficients, (*shape, *values.shape[2:]), valid)
    corrected = weighting.estimate(values - (controls @ slopes.reshape(*shape, -1)).view_as(values))
    return replace(plain, value=corrected.value, stderr=corrected.stderr)


def _fitted_on_others(weighting: Weighting, values: Tensor, controls: Tensor) -> Tensor:
    """`[B, C, D]`: least squares on the input's other repeats or, if any input has none, on all others."""
    sample, count = weighting.sample, controls.shape[2]
    if sample.threshold is None:
        raise refuse_own_weights("fitting `coefficients`")
    weights, both = weighting.log_weights.exp(), torch.cat([controls, values], 2)
    both = both - (weights[..., None] * both).sum(1, keepdim=True) / weights.sum(1)[:, None, None]
    noise = weights * (weights - sample.log_probs.exp())  # what a row counts for in the variance
    moments = (noise[..., None] * both[..., :count]).mT @ both

    if len(values) == 1:
        raise InputError(
            "coefficients fitted on a sample's own rows would bias it, and there is no other sample: "
            "pass `coefficients`, or draw several inputs or `repeats`"
        )
    groups = torch.zeros_like(sample.threshold, dtype=torch.long)
    if sample.inputs_digest is not None:
        _, inputs, sizes = sample.inputs_digest.unique(return_inverse=True, return_counts=True)
        groups = inputs if sizes.min() > 1 else groups
    others = torch.empty_like(moments)
    for group in groups.unique():
        members = groups == group
        others[members] = _sum_of_others(moments[members], sample.threshold[members])
    # In units of each control's spread, so that the cut-off for collinear controls suits them all.
    spreads = others[..., :count].diagonal(dim1=1, dim2=2).sqrt().clamp(min=1e-150)[..., None]
    correlations = others[..., :count] / spreads / spreads.mT
    return (
        torch.linalg.pinv(correlations, rtol=1e-8, hermitian=True) @ (others[..., count:] / spreads) / spreads
    )


def _sum_of_others(moments: Tensor, thresholds: Tensor) -> Tensor:
    """Samples with the same threshold share their noise, as a repeated input does, and count as one.

    Taking a sample's own moments from the total could leave nothing but their rounding.
    """
    distinct, places = thresholds.unique(return_inverse=True)
    parts = moments.new_zeros(len(distinct), *moments.shape[1:]).index_add(0, places, moments)
    parts = F.pad(parts, (0, 0, 0, 0, 1, 1))
    return parts.cumsum(0)[places] + parts.flip(0).cumsum(0).flip(0)[places + 2]


def _broadcast(name: str, data: Any, shape: tuple[int, ...], valid: Tensor) -> Tensor:
    tensor = torch.as_tensor(data, dtype=torch.float64, device=valid.device)
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    fits = tensor.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
    if not fits or not tensor.isfinite().all():
        raise InputError(f"{name} must be finite and broadcast to {list(shape)}, got {list(tensor.shape)}")
    return tensor.expand(shape)
