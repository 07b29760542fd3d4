"""One input's `Estimate` as JSON, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sbs_decode.cli.records import Record, finite
from sbs_decode.estimators.intervals import Distances, Estimate, Range

_SCALARS = ("value", "stderr", "covered_mass", "truncated_mass")


def figures(estimate: Estimate, row: int | tuple[()]) -> Record:
    """What a reader of the records sees."""
    assert estimate.stderr is not None
    assert estimate.interval is not None
    return {
        "value": float(estimate.value[row]),
        "stderr": finite(float(estimate.stderr[row])),
        "interval": [finite(float(end[row])) for end in estimate.interval],
        "bounds": [finite(float(end[row])) for end in estimate.bounds],
    }


def state(estimate: Estimate, row: int) -> Record:
    """All that `mean` needs of an input, with numbers as text, which can hold an infinity."""

    state: Record = {name: repr(float(getattr(estimate, name)[row])) for name in _SCALARS}
    assert estimate.distances is not None
    state["bounds"] = [repr(float(end[row])) for end in estimate.bounds]
    state["distances"] = [[*map(repr, each[row].tolist())] for each in estimate.distances]
    return state


def mean(states: Sequence[Record], level: float) -> Estimate:
    def column(name: str) -> Any:
        return torch.from_numpy(np.array([each[name] for each in states], dtype=np.float64))

    bounds, distances = Range(*column("bounds").unbind(1)), Distances(*column("distances").unbind(1))
    scalars = {name: column(name) for name in _SCALARS}
    return Estimate(**scalars, bounds=bounds, distances=distances, level=level).mean()
