"""The difference between two systems' estimates on the same inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Distances, Estimate, Range


@dataclass(frozen=True)
class Difference:
    """`first - second`, for each input. Draw both with the same seed, and much of their noise cancels."""

    first: Estimate
    second: Estimate
    joint: Estimate | None = None
    """The difference as one estimate, if the two share noise."""

    @classmethod
    def of(cls, first: Estimate, second: Estimate) -> Difference:
        shapes = [list(each.value.shape) for each in (first, second)]
        if shapes[0] != shapes[1]:
            raise InputError(
                f"a difference needs the same inputs, and the shapes are {shapes[0]} and {shapes[1]}"
            )
        if first.level != second.level:
            raise InputError(f"a difference needs one level, got {first.level} and {second.level}")
        return cls(first, second, _under_shared_noise(first, second))

    @property
    def value(self) -> Tensor:
        return self.first.value - self.second.value

    @property
    def stderr(self) -> Tensor | None:
        """Under shared noise it is an upper bound."""
        if self.joint is not None:
            return self.joint.stderr
        if self.first.stderr is None or self.second.stderr is None:
            return None
        return self.first.stderr.hypot(self.second.stderr)

    @property
    def interval(self) -> Range | None:
        """For the noise of sampling from the two models. The inputs count as fixed."""
        if self.joint is not None:
            return self.joint.interval
        ours, theirs = self.first.interval, self.second.interval
        if ours is None or theirs is None:
            return None
        # Each side's margins add as standard errors do, which keeps their skew (Zou and Donner, 2008).
        first, second = self.first.value.detach(), self.second.value.detach()
        below = (first - ours.low).clamp(min=0).hypot((theirs.high - second).clamp(min=0))
        above = (ours.high - first).clamp(min=0).hypot((second - theirs.low).clamp(min=0))
        return Range(first - second - below, first - second + above)

    def mean(self) -> Difference:
        return Difference(self.first.mean(), self.second.mean(), self.joint and _tightened(self.joint).mean())

    def bootstrap(self, seed: int = 0) -> Range:
        """An interval for the mean difference on new inputs like these. It includes the noise of sampling."""
        return _subtracted(self.first, self.second).bootstrap(seed)


def _subtracted(first: Estimate, second: Estimate) -> Estimate:
    has_repeats = first.input_keys is not None and first.input_keys.any()
    return replace(
        first,
        value=first.value - second.value,
        bounds=Range(first.bounds.low - second.bounds.high, first.bounds.high - second.bounds.low),
        limits=(first.limits[0] - second.limits[1], first.limits[1] - second.limits[0]),
        input_keys=(first if has_repeats else second).input_keys,
        is_conditional=first.is_conditional or second.is_conditional,
    )


def _under_shared_noise(first: Estimate, second: Estimate) -> Estimate | None:
    """Shared noise can also push two estimates apart. At worst, their errors add."""
    if first.root_keys is None or second.root_keys is None or first.stderr is None or second.stderr is None:
        return None
    assert first.distances is not None
    assert second.distances is not None
    ours, theirs = first.distances, Distances(*(field.flip(-1) for field in second.distances))
    if ours.value.shape != theirs.value.shape or not torch.isin(first.root_keys, second.root_keys).any():
        return None
    value = ours.value + theirs.value
    draws, exclusion_prob = (
        (value / (ours.value / own + theirs.value / other))
        .nan_to_num(1)
        .clamp(own.minimum(other), own.maximum(other))
        for own, other in zip(ours[2:], theirs[2:], strict=True)
    )
    variance = (ours.variance.sqrt() + theirs.variance.sqrt()).square()
    return replace(
        _subtracted(first, second),
        stderr=first.stderr + second.stderr,
        distances=Distances(value, variance, draws, exclusion_prob),
    )


def _tightened(joint: Estimate) -> Estimate:
    """The spread between inputs holds all of their noise, so it is a second upper bound on that."""
    assert joint.stderr is not None
    assert joint.distances is not None
    if (count := len(joint.value)) <= 3:
        return joint
    # A spread is itself uncertain. This divisor widens the interval about as Student's t does.
    squares = (joint.value - joint.value.mean(0)).detach().square() * count / (count - 3)
    is_tighter = squares.sum(0) < joint.stderr.square().sum(0)
    variance = squares[..., None].where(is_tighter[..., None], joint.distances.variance)
    stderr = squares.sqrt().where(is_tighter, joint.stderr)
    return replace(joint, stderr=stderr, distances=joint.distances._replace(variance=variance))
