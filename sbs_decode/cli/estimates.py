"""Estimates as the fields of records, and back."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sbs_decode.cli.records import CORPUS, MASSES, Record
from sbs_decode.estimators.arguments import UNBOUNDED
from sbs_decode.estimators.corpus import CorpusMetric
from sbs_decode.estimators.intervals import Distances, Estimate, Range
from sbs_decode.estimators.metrics import SCORE_RANGE
from sbs_decode.samples.lines import finite


def of_estimate(estimate: Estimate) -> list[tuple[Record, Record]]:
    """For each input, its figures and its state. That has numbers as text, which can hold an infinity."""
    assert estimate.stderr is not None
    assert estimate.interval is not None
    assert estimate.distances is not None
    fields = estimate.interval, estimate.bounds, estimate.distances
    columns = estimate.value, estimate.stderr, *(torch.stack(field, 1) for field in fields)
    return [
        (
            _figures(value, stderr, interval, bounds),
            {"value": repr(value), "stderr": repr(stderr), "bounds": [*map(repr, bounds)]}
            | {
                "distances": [[*map(repr, each)] for each in distances],
                "limits": [*map(repr, estimate.limits)],
            },
        )
        for value, stderr, interval, bounds, distances in zip(
            *(each.tolist() for each in columns), strict=True
        )
    ]


def of_counts(
    metric: CorpusMetric, texts: list[str], weights: Tensor, references: list[str]
) -> tuple[Record, Record]:
    """The same for a corpus metric, whose figure for one input is that of a corpus of one."""
    counts = metric.expected_counts(texts, weights[: len(texts)], references)
    return _figures(metric.score(counts), math.inf, SCORE_RANGE, SCORE_RANGE), {"counts": counts.tolist()}


def of_mean(estimate: Estimate) -> Record:
    mean, over_inputs = estimate.mean(), estimate.bootstrap()
    stderr = spread(estimate.value) if mean.stderr is None else float(mean.stderr)
    figures = _figures(float(mean.value), stderr, mean.interval or over_inputs, mean.bounds)
    return figures | {"bootstrap_interval": ends(over_inputs)}


def spread(values: Tensor) -> float:
    """The standard error over inputs, which is an upper bound on that of sampling alone."""
    return float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else math.inf


def ends(interval: Sequence[float | Tensor]) -> list[float | None]:
    return [finite(float(end)) for end in interval]


def corpus_metric(name: str, settings: Record) -> CorpusMetric:
    options = {"tokenize": settings["tokenize"]} if name == "corpus-bleu" else {}
    return CorpusMetric(name.removeprefix("corpus-"), **options)


class Table:
    """The few numbers of each record that the means need."""

    def __init__(self, metrics: Sequence[str]) -> None:
        self.lines = array("q")
        self._numbers = {name: array("d") for name in (*metrics, *MASSES)}

    def add(self, record: Record) -> None:
        self.lines.append(record["line"])
        for name, numbers in self._numbers.items():
            if name in MASSES:
                numbers.append(record[name])
            elif "state" not in record:  # as release 0.1.0 wrote it
                numbers.append(record[name]["value"])
            elif "counts" in (state := record["state"][name]):
                numbers.extend(state["counts"])
            else:
                pairs = [
                    [record[name]["value"], state["stderr"]],
                    state["bounds"],
                    state.get("limits", UNBOUNDED),
                ]
                numbers.extend(np.array(pairs + state["distances"], dtype=float).reshape(14))

    def column(self, name: str) -> Tensor:
        """`[B, ...]`, in line order, so that sums round alike however the run was split."""
        return torch.from_numpy(
            np.reshape(self._numbers[name], (len(self.lines), -1))[np.argsort(self.lines)]
        )

    def estimate(self, name: str, level: float, settings: Record) -> Estimate:
        numbers, (covered, truncated) = self.column(name), (self.column(each)[:, 0] for each in MASSES)
        seed = settings.get("seed")
        value, limits = numbers[:, 0], UNBOUNDED
        if name in CORPUS:
            value, limits = corpus_metric(name, settings).linearized(numbers), SCORE_RANGE
        plain = Estimate(
            value=value,
            stderr=None,
            covered_mass=covered,
            truncated_mass=truncated,
            bounds=Range(*(torch.full_like(value, end) for end in limits)),
            distances=None,
            level=level,
            is_conditional=bool(settings.get("conditional")),
            limits=limits,
            root_keys=None if seed is None else torch.tensor([hash(seed)]),
        )
        if name in CORPUS or numbers.shape[1] == 1:
            if (covered < 1).any():
                return plain
            zeros, ones = (value.new_full((len(value), 2), each) for each in (0, 1))
            distances = Distances(zeros, zeros, ones, ones)
            return replace(plain, stderr=zeros[:, 0], bounds=Range(value, value), distances=distances)
        return replace(
            plain,
            stderr=numbers[:, 1],
            bounds=Range(numbers[:, 2], numbers[:, 3]),
            limits=(float(numbers[:, 4].min()), float(numbers[:, 5].max())),
            distances=Distances(*numbers[:, 6:].split(2, 1)),
        )


def _figures(
    value: float, stderr: float, interval: Sequence[float | Tensor], bounds: Sequence[float | Tensor]
) -> Record:
    return {"value": value, "stderr": finite(stderr), "interval": ends(interval), "bounds": ends(bounds)}
