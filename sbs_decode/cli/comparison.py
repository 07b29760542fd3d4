"""`sbs-decode compare`: the difference between two systems, from what `score` or `evaluate` wrote."""

from __future__ import annotations

import sys
from argparse import Namespace

from sbs_decode.cli import estimates, options
from sbs_decode.cli.errors import note
from sbs_decode.cli.records import MASSES, Record
from sbs_decode.cli.tables import comparison_table
from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate
from sbs_decode.jobs import journal
from sbs_decode.jobs.files import bare, file_name, stream_text
from sbs_decode.samples.lines import DAMAGE, finite

_OF_EACH_RUN = ("model", "settings", "truncated_mass")


def run(args: Namespace) -> None:
    record = compare(Run(args.first, args.encoding), Run(args.second, args.encoding))
    render = comparison_table if options.output_format(args) == "table" else journal.dump
    sys.stdout.write(render(record))


class Run:
    """What one finished `score` or `evaluate` wrote."""

    def __init__(self, path: str, encoding: str) -> None:
        self.name, self.metrics, means = file_name(path), list[str](), list[Record]()
        self.inputs: dict[int, int] = {}
        for number, line in enumerate(map(bare, stream_text(path, encoding)), 1):
            origin = f"line {number} of {self.name}"
            try:
                match record := journal.parse(line.encode(), origin) if line else {}:
                    case {"kind": "sentence", "line": int(place), "input": content}:
                        if place in self.inputs:
                            raise InputError(f"{origin} repeats sentence {place}: a file must hold one run")
                        self.inputs[place] = hash(repr(content))
                        self._add(record)
                    case {"kind": "mean", "sentences": int(), "level": float(), "signatures": dict()}:
                        means.append(record | {name: float(record[name]) for name in MASSES})
                    case _ if line:
                        raise ValueError
            except InputError:
                raise
            except DAMAGE:
                raise InputError(
                    f"{origin} is not a record of `score` or `evaluate`, or is damaged"
                ) from None
        if len(means) != 1:
            raise InputError(f"{self.name} has {len(means)} records of means, and one finished run has 1")
        [self.mean] = means
        if not 0 < len(self.inputs) == self.mean["sentences"]:
            raise InputError(
                f"{self.name} holds {len(self.inputs)} sentences, and its run had {self.mean['sentences']}"
            )

    def estimate(self, metric: str) -> Estimate:
        """It comes from the sentences' records, since an earlier release's interval may be too narrow."""
        try:
            estimate = self._table.estimate(metric, self.mean["level"], self.mean["settings"])
            if estimate.value.isfinite().all():
                return estimate
        except DAMAGE:
            pass
        raise InputError(f"the figures for {metric} in {self.name} are damaged")

    def _add(self, record: Record) -> None:
        if not self.metrics:
            self.metrics = [*record.get("settings", {}).get("metrics", ["bleu", "chrf", "entropy"])]
            self._table = estimates.Table(self.metrics)
        self._table.add(record)


def compare(first: Run, second: Run) -> Record:
    metrics = [name for name in first.metrics if name in second.metrics]
    _check_comparable(first, second, metrics)

    def figures(metric: str) -> Record:
        difference = first.estimate(metric) - second.estimate(metric)
        mean, over_inputs = difference.mean(), difference.bootstrap()
        stderr = estimates.spread(difference.value) if mean.stderr is None else float(mean.stderr)
        return {
            "first": float(mean.first.value),
            "second": float(mean.second.value),
            "difference": float(mean.value),
            "stderr": finite(stderr),
            "sampling_interval": estimates.ends(mean.interval or over_inputs),
            "bootstrap_interval": estimates.ends(over_inputs),
        }

    systems = {
        side: {"file": run.name} | {name: run.mean.get(name) for name in _OF_EACH_RUN}
        for side, run in (("first", first), ("second", second))
    }
    about = {
        "kind": "comparison",
        "sentences": len(first.inputs),
        "level": first.mean["level"],
        "metrics": metrics,
    }
    signatures = {name: text for name, text in first.mean["signatures"].items() if name in metrics}
    return about | {name: figures(name) for name in metrics} | systems | {"signatures": signatures}


def _check_comparable(first: Run, second: Run, metrics: list[str]) -> None:
    def refuse(difference: str) -> InputError:
        return InputError(f"{first.name} and {second.name} cannot be compared: {difference}")

    if not metrics:
        raise refuse(f"one has {', '.join(first.metrics)}, and the other {', '.join(second.metrics)}")
    if lines := first.inputs.keys() ^ second.inputs.keys():
        raise refuse(f"only one of them has line {min(lines)} of the test set")
    # With the same references, the systems may have had prompts of their own. Release 0.1.0 wrote no digest.
    digests = {run.mean.get("references_digest") for run in (first, second)}
    if None in digests:
        for line, content in sorted(first.inputs.items()):
            if content != second.inputs[line]:
                raise refuse(f"their inputs differ on line {line} of the test set")
    elif len(digests) > 1:
        raise refuse("they were scored against different references")
    if (ours := first.mean["level"]) != (theirs := second.mean["level"]):
        raise refuse(f"their intervals have the levels {ours} and {theirs}")
    for metric in metrics:
        ours, theirs = (run.mean["signatures"].get(metric) for run in (first, second))
        if ours != theirs and ":" in metric:  # the edit may have been to another function
            note(f"the file that defines {metric} was edited between the two runs")
        elif ours != theirs:
            raise refuse(f"their scores for {metric} have the signatures {ours} and {theirs}")
