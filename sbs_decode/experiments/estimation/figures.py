"""Estimates and their errors against the sample size."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from sbs_decode.experiments import reporting
from sbs_decode.experiments.estimation.summary import SMALLEST_ERROR
from sbs_decode.experiments.reporting import Row, column, distinct, page_wide, where

_QUANTITIES = {"bleu": "Expected BLEU", "entropy": "Entropy (nats)"}
_ESTIMATORS = {
    "monte_carlo": ("Monte Carlo", reporting.GREEN, "s-"),
    "importance": ("Stochastic beam, unnormalised", reporting.ORANGE, "v-"),
    "normalized": ("Stochastic beam, normalised", reporting.RED, "^-"),
    "default": ("Stochastic beam, our default", reporting.BLUE, "o-"),
    "unordered_set": ("Stochastic beam, unordered set", reporting.BLUE, "x--"),
    "systematic_beam": ("Systematic beam", reporting.SKY, "D-"),
    "systematic_beam_normalized": ("Systematic beam, normalised", reporting.SKY, "x--"),
    "conditional_poisson_beam": ("Conditional Poisson beam", reporting.PURPLE, "P-"),
    "conditional_poisson_beam_normalized": ("Conditional Poisson, normalised", reporting.PURPLE, "x--"),
    "beam": ("Beam search, lower bound", "gray", "x:"),
    "beam_normalized": ("Beam search, normalised", "black", ".--"),
}


def most_varied(summary: Sequence[Row]) -> list[int]:
    """The three lines whose BLEU varies most between ordinary draws at the lowest temperature."""
    coldest = distinct(summary, "temperature")[0]
    rows = where(summary, quantity="bleu", estimator="monte_carlo", temperature=coldest)
    widest = sorted(where(rows, k=distinct(rows, "k")[-1]), key=lambda row: -row["variance"])
    return distinct(widest[:3], "line")


def draw_estimates(summary: Sequence[Row], shown: Sequence[str], quantity: str) -> Figure:
    """The mean and the central 95% of the repetitions, with a row of panels per sentence."""
    lines = {line: f"Line {line}\n{_QUANTITIES[quantity]}" for line in most_varied(summary)}
    # The bars stand side by side, so that none hides another.
    step = min([1.2, *np.diff(np.log(distinct(summary, "k")))]) / max(6, len(shown))
    for axes, case in _panels(where(summary, quantity=quantity), "line", lines):
        axes.axhline(reference := case[0]["reference"], color="gray", linewidth=0.6)
        for place, (rows, line, style) in enumerate(_series(case, shown)):
            sizes = column(rows, "k") * np.exp(step * (place - 1.5) * column(rows, "variance").any())
            axes.plot(sizes, column(rows, "mean"), line, linewidth=0.7, **style)
            axes.vlines(sizes, column(rows, "low"), column(rows, "high"), style["color"], linewidth=1)
        # The unnormalised estimates stray so far at small k that they would flatten all the others.
        plain = where(case, estimator="monte_carlo")
        ends = [reference, *column(plain, "low"), *column(plain, "high")]
        margin = max(np.ptp(ends) / 10, 0.02)
        axes.set_ylim(min(ends) - margin, max(ends) + margin)
        axes.ticklabel_format(axis="y", useOffset=False)
    return axes.figure


def draw_errors(errors: Sequence[Row], shown: Sequence[str]) -> Figure:
    """Squared errors as means over the sentences, with a row of panels per quantity."""
    labels = {quantity: f"{name}\nmean squared error" for quantity, name in _QUANTITIES.items()}
    for axes, case in _panels(errors, "quantity", labels):
        for rows, line, style in _series(case, shown):
            axes.semilogy(
                column(rows, "k"), column(rows, "squared_error").clip(SMALLEST_ERROR), line, **style
            )
    return axes.figure


def _series(case: Sequence[Row], shown: Sequence[str]) -> Iterator[tuple[list[Row], str, dict[str, Any]]]:
    """Each estimator's rows and look. The default has a control variate wherever there is one."""
    default = "control_variate" if where(case, estimator="control_variate") else "unordered_set"
    for name in shown:
        label, color, line = _ESTIMATORS[name]
        if rows := where(case, estimator=default if name == "default" else name):
            yield rows, line, {"label": label, "color": color}


def _panels(rows: Sequence[Row], name: str, labels: dict[Any, str]) -> list[tuple[Any, list[Row]]]:
    """A row of panels for each labelled value of the column `name`, and a column for each temperature."""
    temperatures, sizes = distinct(rows, "temperature"), distinct(rows, "k")
    panels = page_wide(len(labels), len(temperatures), sharex=True)
    for left, label in zip(panels[:, 0], labels.values(), strict=True):
        left.set_ylabel(label)
    for top, bottom, temperature in zip(panels[0], panels[-1], temperatures, strict=True):
        top.set_title(f"Temperature {temperature:g}")
        bottom.set(xlabel="Sample size $k$", xscale="log", xlim=(sizes[0] / 1.6, sizes[-1] * 1.6))
        bottom.set_xticks(ticks := sizes[:: 1 + len(sizes) // 8], map(str, ticks))
        bottom.set_xticks([], minor=True)
    cases = [where(rows, temperature=each, **{name: value}) for value in labels for each in temperatures]
    return list(zip(panels.flat, cases, strict=True))
