"""`sbs-decode compare`: the difference between two systems, from what `evaluate` wrote for each."""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from typing import NamedTuple

import torch
from torch import Tensor

from sbs_decode.cli import estimates, options
from sbs_decode.cli.records import METRICS, Record, finite
from sbs_decode.cli.tables import comparison_table
from sbs_decode.errors import InputError
from sbs_decode.estimators.comparison import difference_interval, paired_bootstrap
from sbs_decode.estimators.intervals import Range
from sbs_decode.jobs import journal
from sbs_decode.jobs.files import file_name, read_lines

_OF_EACH_RUN = ("model", "settings", "truncated_mass")


def run(args: Namespace) -> None:
    record = compare(Run.read(args.first, args.encoding), Run.read(args.second, args.encoding))
    render = comparison_table if options.output_format(args) == "table" else journal.dump
    sys.stdout.write(render(record))


class Run(NamedTuple):
    """What one finished `evaluate` wrote."""

    name: str
    sentences: dict[int, Record]
    mean: Record

    @classmethod
    def read(cls, path: str, encoding: str) -> Run:
        name, means = file_name(path), []
        sentences: dict[int, Record] = {}
        for number, line in enumerate(read_lines(path, encoding), 1):
            if not line:
                continue
            origin = f"line {number} of {name}"
            record = journal.parse(line.encode(), origin)
            if not _is_of_evaluate(record):
                raise InputError(f"{origin} is not a record of `sbs-decode evaluate`, or is damaged")
            if record["kind"] == "mean":
                means.append(record)
            elif sentences.setdefault(record["line"], record) is not record:
                raise InputError(f"{origin} repeats sentence {record['line']}: a file must hold one run")
        if len(means) != 1:
            raise InputError(
                f"{name} has {len(means)} records of means, and one finished run of evaluate has 1"
            )
        if len(sentences) != means[0]["sentences"]:
            raise InputError(
                f"{name} holds {len(sentences)} sentences, and its run had {means[0]['sentences']}"
            )
        return cls(name, dict(sorted(sentences.items())), means[0])

    def values(self, metric: str) -> Tensor:
        return _tensor([record[metric]["value"] for record in self.sentences.values()])

    def estimate(self, metric: str) -> tuple[Tensor, Range]:
        """The mean. Its interval comes from the states, if any, as an earlier release's may be too narrow."""
        figures = self.mean[metric]
        if all("state" in record for record in self.sentences.values()):
            try:
                states = [record["state"][metric] for record in self.sentences.values()]
                figures = estimates.figures(estimates.mean(states, self.mean["level"]), ())
            except (LookupError, TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"the `state` of a sentence in {self.name} is damaged") from error
        low, high = figures["interval"]
        ends = [-math.inf if low is None else low, math.inf if high is None else high]
        return _tensor(figures["value"]), Range(*_tensor(ends))


def compare(first: Run, second: Run) -> Record:
    _check_comparable(first, second)
    level = first.mean["level"]

    def figures(metric: str) -> Record:
        ours, theirs = (run.mean[metric] for run in (first, second))
        errors = [math.inf if each["stderr"] is None else each["stderr"] for each in (ours, theirs)]
        sampling = difference_interval(*first.estimate(metric), *second.estimate(metric))
        bootstrap = paired_bootstrap(first.values(metric) - second.values(metric), level)
        return {
            "first": ours["value"],
            "second": theirs["value"],
            "difference": ours["value"] - theirs["value"],
            "stderr": finite(math.hypot(*errors)),
            "sampling_interval": [finite(float(end)) for end in sampling],
            "bootstrap_interval": [finite(float(end)) for end in bootstrap],
        }

    systems = {
        side: {"file": run.name} | {name: run.mean.get(name) for name in _OF_EACH_RUN}
        for side, run in (("first", first), ("second", second))
    }
    about = {"kind": "comparison", "sentences": len(first.sentences), "level": level}
    return (
        about | {name: figures(name) for name in METRICS} | systems | {"signatures": first.mean["signatures"]}
    )


def _check_comparable(first: Run, second: Run) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(f"{first.name} and {second.name} cannot be compared: {difference}")

    if lines := first.sentences.keys() ^ second.sentences.keys():
        raise refuse(f"only one of them has line {min(lines)} of the test set")
    # With the same references, the systems may have had prompts of their own. Release 0.1.0 wrote no digest.
    digests = {run.mean.get("references_digest") for run in (first, second)}
    if None in digests:
        for line, record in first.sentences.items():
            if record["input"] != second.sentences[line]["input"]:
                raise refuse(f"their inputs differ on line {line} of the test set")
    elif len(digests) > 1:
        raise refuse("they were scored against different references")
    if (ours := first.mean["level"]) != (theirs := second.mean["level"]):
        raise refuse(f"their intervals have the levels {ours} and {theirs}")
    for metric, ours in first.mean["signatures"].items():
        if ours != (theirs := second.mean["signatures"].get(metric)):
            raise refuse(f"their scores have the signatures {ours} and {theirs}")


def _is_of_evaluate(record: Record) -> bool:
    match record:
        case {"kind": "sentence", "line": int(), "input": _}:
            pass
        case {"kind": "mean", "sentences": int(count), "level": float(), "signatures": dict()} if count > 0:
            if not isinstance(record.get("truncated_mass"), int | float):
                return False
        case _:
            return False
    return all(_is_estimate(record.get(metric)) for metric in METRICS)


def _is_estimate(figures: object) -> bool:
    match figures:
        case {"value": int() | float() as value, "stderr": stderr, "interval": [low, high]}:
            return math.isfinite(value) and all(
                isinstance(each, int | float | None) for each in (stderr, low, high)
            )
    return False


def _tensor(numbers: float | list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64)
