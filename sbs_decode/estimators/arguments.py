"""What the estimators are given: a sample, values on its rows, their range, and a target distribution."""

import math
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import InputError

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

Sample: TypeAlias = "Samples"  # which builds on the estimators
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)
# How far the log of a target's total may stray from 0 by rounding, at full and at half precision.
_ROUNDING, _HALF_ROUNDING = 1e-3, 0.1


class OutOfReach(Tensor):
    """What `rescore` returns for a distribution that is no valid target. Tensors made from it are too."""

    reason = "`rescore` found that its settings keep tokens which the sample's rule out"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and args and isinstance(args[0], cls):
            result.reason = args[0].reason
        return result


def holds_whole_support(sample: Sample) -> Tensor:
    """`[B]`: whether it is certain that no sequence is left."""
    if sample.log_unsampled_mass is None:
        return ~sample.valid.all(1)
    return sample.log_unsampled_mass == -math.inf


def log_mass_left(sample: Sample) -> Tensor:
    """`[B]`: the log of the probability that was not drawn."""
    if sample.log_unsampled_mass is not None:
        return sample.log_unsampled_mass
    return mass_left_by(sample.log_probs).masked_fill(holds_whole_support(sample), 0).log()


def mass_left_by(log_probs: Tensor) -> Tensor:
    return log_probs.logsumexp(1).clamp(max=0).expm1().neg()


def input_keys(sample: Sample) -> Tensor:
    """`[B]`: a key that the repeats of an input share, or 0 for an input that has none."""
    if sample.input_keys is not None:
        return sample.input_keys
    repeats, searches = sample.settings.get("repeats", 1), torch.arange(len(sample.valid))
    places = (searches // repeats + 1).to(sample.valid.device)
    # With the digest, they also differ from those of another batch.
    return (places ^ sample.get("inputs_digest", 0)) * (repeats > 1)


def known_bounds(values: Any, sample: Sample) -> Bounds:
    """The range of booleans and of the sample's own lengths. No other can be told from the values seen."""
    if values is sample.lengths:
        return 1, math.inf if sample.max_length is None else int(sample.max_length.max())
    return (0, 1) if _is_boolean(values) else UNBOUNDED


def as_values(values: Any, valid: Tensor, bounds: Bounds = UNBOUNDED, name: str = "values") -> Tensor:
    """One value or vector per row as float64 `[B, k, ...]`, with 0 for fillers whatever they held."""
    values = _per_row(values, valid, name)
    real = values[valid].detach()
    if not real.isfinite().all():
        raise InputError(f"{name} must be finite, but those of drawn sequences hold NaN or infinity")
    low, high = bounds
    if not low <= high:
        raise InputError(f"bounds must be (lowest, highest), got {bounds!r}")
    if ((real < low) | (real > high)).any():
        raise InputError(f"values run from {float(real.min())} to {float(real.max())}, outside {bounds=}")
    return values.masked_fill(~valid.reshape(*valid.shape, *[1] * (values.ndim - 2)), 0)


def as_target(target: Any, sample: Sample) -> Tensor:
    """The rows' log-probabilities `[B, k]` under another distribution, unless it is out of reach."""
    if isinstance(target, OutOfReach):
        raise _uncovered(target.reason)
    log_probs = _per_row(target, sample.valid, "target").detach()
    if log_probs.ndim != 2:
        raise InputError(f"target must hold one log-probability per sequence, got {list(log_probs.shape)}")
    log_probs = log_probs.masked_fill(~sample.valid, -math.inf)
    log_totals = log_probs.logsumexp(1)
    if not (log_totals < _HALF_ROUNDING).all():
        raise InputError("target must hold log-probabilities, but these hold NaN or add up to more than 1")
    is_half = getattr(target, "dtype", None) in (torch.float16, torch.bfloat16)
    falls_short = holds_whole_support(sample) & (log_totals < -(_HALF_ROUNDING if is_half else _ROUNDING))
    if falls_short.any():
        index = int(falls_short.int().argmax())
        raise _uncovered(
            f"the rows of input {index} are all that could be drawn, and the target gives them a total "
            f"probability of only {log_totals[index].exp():.3g}"
        )
    return log_probs - log_totals.clamp(min=0)[:, None]


def _uncovered(reason: str) -> InputError:
    return InputError(
        f"the target has mass where the sampled distribution has none, so no weights can reach it: {reason}. "
        "Sample from the wider of the two distributions"
    )


def _is_boolean(values: Any) -> bool:
    if isinstance(values, list | tuple):
        return all(map(_is_boolean, values))
    return isinstance(values, bool) or getattr(values, "dtype", None) in (torch.bool, np.bool_)


def _per_row(data: Any, valid: Tensor, name: str) -> Tensor:
    if isinstance(data, Tensor):
        data = data.to(valid.device)  # before the cast, since the source device may lack float64
    tensor = torch.as_tensor(data, dtype=torch.float64, device=valid.device)
    if tensor.shape == (valid.numel(),):
        return tensor.reshape(valid.shape)
    if tensor.shape[:2] != valid.shape:
        raise InputError(
            f"{name} must have one entry per row, as {list(valid.shape)} or flat, got {list(tensor.shape)}"
        )
    return tensor
