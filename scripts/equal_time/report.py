"""Read ordinary sampling's result at the time of each distinct sample, and print the tables."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from measuring import print_table
from scipy import stats

from equal_time.trial import CONTROLLED, DISTINCT, ORDINARY, TEMPERATURES


class Line(NamedTuple):
    label: str
    study: str
    measure: str
    arm: str = DISTINCT


RATIOS = [
    Line("Different names found", "names", "names"),
    Line("Short answers: accuracy", "short", "accuracy error"),
    Line("Short answers: pass@4", "short", "pass error"),
    Line("Reasoning: accuracy", "reasoning", "accuracy error"),
    Line("Reasoning: pass@4", "reasoning", "pass error"),
    Line("Expected BLEU", "bleu", "bleu error"),
    Line("Expected BLEU, with `references`", "bleu", "bleu error", CONTROLLED),
    Line("Gradient of expected BLEU", "gradient", "gradient error"),
]
SHARES = [
    Line("Short answers: the vote", "short", "vote"),
    Line("Short answers: any candidate", "short", "any"),
    Line("Reasoning: the vote", "reasoning", "vote"),
    Line("Reasoning: any candidate", "reasoning", "any"),
]
# Both sides estimate the same numbers, so a difference in these would be a bias.
MEANS = [
    *(Line(f"Mean {name}", study, name) for study in ("short", "reasoning") for name in ("accuracy", "pass")),
    *(Line("Mean BLEU", "bleu", "bleu", arm) for arm in (DISTINCT, CONTROLLED)),
]


class Comparison:
    """One measure of a distinct sample of size k, and of each number of ordinary draws, batch by batch."""

    def __init__(self, rows, line):
        cases = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row["size"], row["batch"])):
            if row["arm"] in (ORDINARY, line.arm):
                cases[row["arm"], row["size"]].append((row["seconds"], row[line.measure]))
        self.is_ratio, self.is_error = line in RATIOS, line.measure.endswith("error")
        [self.k] = (size for arm, size in cases if arm == line.arm)
        own = cases.pop((line.arm, self.k))
        self.ladder = [size for _, size in cases]
        self.batches = np.array([own, *cases.values()]).swapaxes(0, 1)
        self.means = self.batches.mean(0)

    def equal_time(self, means):
        """The number of ordinary draws that takes as long. NaN if the ladder does not enclose it.

        Later draws repeat more and cost less, so a straight line errs in favour of ordinary sampling.
        """
        own, *others = means[:, 0]
        return np.interp(own, np.maximum.accumulate(others), self.ladder, np.nan, np.nan)

    def ordinary(self, means, n):
        scale, unscale = (np.log, np.exp) if self.is_ratio else (np.array, float)
        return unscale(np.interp(np.log(n), np.log(self.ladder), scale(means[1:, 1]), np.nan, np.nan))

    def gain(self, n=None):
        """`(value, low, high)` against n ordinary draws, or by default against those of equal time."""

        def statistic(means):
            own, other = means[0, 1], self.ordinary(means, n or self.equal_time(means))
            return np.log(other / own if self.is_error else own / other) if self.is_ratio else own - other

        found = jackknife(statistic, self.batches)
        return np.exp(found) if self.is_ratio else found


def jackknife(statistic, batches):
    """A function of the batches' mean, and its 95% interval. With so few, a bootstrap is too narrow."""
    count, value = len(batches), statistic(batches.mean(0))
    left_out = [statistic(np.delete(batches, index, 0).mean(0)) for index in range(count)]
    margin = stats.t.ppf(0.975, count - 1) * np.sqrt((count - 1) * np.var(left_out))
    return np.array([value, value - margin, value + margin])


def comparisons(rows, line):
    """One for each temperature that has several batches."""
    found = {}
    for temperature in TEMPERATURES:
        own = [row for row in rows if (row["study"], row["temperature"]) == (line.study, temperature)]
        if len({row["batch"] for row in own}) > 1:
            found[temperature] = Comparison(own, line)
    return found


def report(rows):
    found = {line: comparisons(rows, line) for line in RATIOS + SHARES + MEANS}
    header = ["Task", *(name for each in TEMPERATURES for name in (f"n at {each}", f"Gain at {each}"))]
    for lines in RATIOS, SHARES:
        table = [
            [line.label, *(cell for each in TEMPERATURES for cell in _cells(found[line].get(each)))]
            for line in lines
        ]
        print_table(header, table)

    header = ["Task", "Study", "Arm", "Temperature", "Batches", "Distinct", "Ordinary", "Gain at n = k"]
    table = [
        [line.label, line.study, line.arm, temperature, len(each.batches), *_details(each)]
        for line in found
        for temperature, each in found[line].items()
    ]
    print_table(header, table)

    cases, keys = defaultdict(list), ["study", "temperature", "arm", "size"]
    for row in rows:
        cases[tuple(row[key] for key in keys)].append(row)
    facts = ["seconds", "names", "covered", "tokens", "cut off"]
    table = [
        [*case, *(f"{np.mean([row[fact] for row in own]):.3g}" if fact in own[0] else "" for fact in facts)]
        for case, own in sorted(cases.items())
    ]
    print_table([name.capitalize() for name in keys + facts], table)


def _cells(comparison):
    if comparison is None:
        return "", ""
    return f"{comparison.equal_time(comparison.means):,.0f}", _gain(comparison)


def _details(comparison):
    means = comparison.means
    other = comparison.ordinary(means, comparison.equal_time(means))
    return f"{means[0, 1]:.3g}", f"{other:.3g}", _gain(comparison, comparison.k)


def _gain(comparison, n=None):
    if comparison.is_ratio:
        return "{:.2f}x ({:.2f} to {:.2f})".format(*comparison.gain(n))
    return "{:+.1f} ({:+.1f} to {:+.1f})".format(*100 * comparison.gain(n))
