"""The difference between two systems' estimates on the same inputs."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate, Range, z_score

_RESAMPLES = 10_000
_PICKS_AT_ONCE = 2**22


@dataclass(frozen=True)
class Difference:
    """`first - second`, for each input. Their samples should come from different seeds."""

    first: Estimate
    second: Estimate

    def __post_init__(self) -> None:
        shapes = [list(each.value.shape) for each in (self.first, self.second)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"a difference needs the same inputs, and the shapes are {shapes[0]} and {shapes[1]}"
            )
        if self.first.level != self.second.level:
            raise InputError(f"a difference needs one level, got {self.first.level} and {self.second.level}")

    @property
    def value(self) -> Tensor:
        return self.first.value - self.second.value

    @property
    def stderr(self) -> Tensor | None:
        if self.first.stderr is None or self.second.stderr is None:
            return None
        return self.first.stderr.hypot(self.second.stderr)

    @property
    def interval(self) -> Range | None:
        """For the noise of sampling from the two models. The inputs count as fixed."""
        first, second = self.first.interval, self.second.interval
        if first is None or second is None:
            return None
        return difference_interval(self.first.value.detach(), first, self.second.value.detach(), second)

    def mean(self) -> Difference:
        return Difference(self.first.mean(), self.second.mean())

    def bootstrap(self, seed: int = 0) -> Range:
        """An interval for the mean difference on new inputs like these. It includes the noise of sampling."""
        if self.first.covered_mass.ndim == 0:
            raise InputError("the bootstrap resamples the inputs: call it on the difference, not on its mean")
        self.mean()  # refuses an input with no estimate
        repeats = max(self.first.repeats, self.second.repeats)  # which are not new inputs
        by_input = self.value.detach().unflatten(0, (-1, repeats)).mean(1)
        return paired_bootstrap(by_input, self.first.level, seed)


def difference_interval(first: Tensor, first_ends: Range, second: Tensor, second_ends: Range) -> Range:
    """Each side's margins add as standard errors do, which keeps their skew (Zou and Donner, 2008)."""
    below = (first - first_ends.low).clamp(min=0).hypot((second_ends.high - second).clamp(min=0))
    above = (first_ends.high - first).clamp(min=0).hypot((second - second_ends.low).clamp(min=0))
    return Range(first - second - below, first - second + above)


def paired_bootstrap(differences: Tensor, level: float, seed: int = 0) -> Range:
    """The bootstrap-t interval for the mean of `differences` `[B, ...]`. It is infinite if B is very small.

    Plain percentiles cover too seldom with few inputs, or when a few of them make most of the difference.
    """
    z_score(level)
    values, count = differences.cpu().reshape(len(differences), -1), len(differences)
    generator, mean = np.random.default_rng(seed), values.mean(0)
    if count == 1:
        return Range(*(torch.full_like(differences[0], end) for end in (-torch.inf, torch.inf)))
    pivots = []
    for chunk in torch.arange(_RESAMPLES).split(max(1, _PICKS_AT_ONCE // values.numel())):
        spreads, means = torch.std_mean(values[generator.integers(count, size=(len(chunk), count))], 1)
        pivots.append(((means - mean) / spreads).nan_to_num(0, torch.inf, -torch.inf))
    tail = int(_RESAMPLES * (1 - level) / 2)
    ends = mean - (torch.cat(pivots).sort(0).values[[-1 - tail, tail]] * values.std(0)).nan_to_num(
        0, torch.inf, -torch.inf
    )
    return Range(*ends.to(differences.device).reshape(2, *differences.shape[1:]))
