"""Estimates and their errors against the sample size."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sbs_decode.experiments.estimation.summary import SMALLEST_ERROR
from sbs_decode.experiments.reporting import COLORS, Row, column, distinct, where

_QUANTITIES = {"bleu": "expected BLEU", "entropy": "entropy in nats"}
_ESTIMATORS = {
    "monte_carlo": ("Monte Carlo", COLORS["green"], "-"),
    "importance": ("Stochastic beam, importance weights", COLORS["orange"], "-"),
    "normalized": ("Stochastic beam, normalised", COLORS["red"], "-"),
    "unordered_set": ("Stochastic beam, unordered set", COLORS["blue"], "--"),
    "control_variate": ("Unordered set with control variate", COLORS["blue"], "-"),
    "systematic_beam": ("Systematic beam", COLORS["sky"], "-"),
    "conditional_poisson_beam": ("Conditional Poisson beam", COLORS["purple"], "-"),
    "beam": ("Beam search", COLORS["black"], ":"),
    "beam_normalized": ("Beam search, normalised", COLORS["black"], "-."),
}
_WIDE_BANDS = ("importance", "conditional_poisson_beam")  # drawn faintly, or they would hide the rest


def draw_estimates(summary: Sequence[Row], quantity: str, note: str) -> Figure:
    """The mean and the central 95% of the repetitions, with a row of panels per sentence."""
    lines, temperatures = distinct(summary, "line"), distinct(summary, "temperature")
    figure, panels = _grid(len(lines), temperatures)
    for row_of_axes, line in zip(panels, lines, strict=True):
        row_of_axes[0].set_ylabel(f"line {line}: {_QUANTITIES[quantity]}")
        for axes, temperature in zip(row_of_axes, temperatures, strict=True):
            _draw_bands(axes, where(summary, quantity=quantity, line=line, temperature=temperature))
    return _finish(figure, summary, f"Lines are means, and bands hold 95% of the estimates, over {note}")


def draw_errors(summary: Sequence[Row], note: str) -> Figure:
    """Squared errors, with a row of panels per quantity."""
    temperatures = distinct(summary, "temperature")
    figure, panels = _grid(len(_QUANTITIES), temperatures, sharey="row")
    for row_of_axes, (quantity, name) in zip(panels, _QUANTITIES.items(), strict=True):
        row_of_axes[0].set(ylabel=f"squared error of {name}", yscale="log")
        for axes, temperature in zip(row_of_axes, temperatures, strict=True):
            for estimator, (label, color, line) in _ESTIMATORS.items():
                if rows := where(summary, quantity=quantity, temperature=temperature, estimator=estimator):
                    sizes = distinct(rows, "k")
                    errors = np.array([column(where(rows, k=k), "squared_error").mean() for k in sizes])
                    style: Any = {"color": color, "linestyle": line, "marker": ".", "label": label}
                    axes.plot(sizes, errors.clip(SMALLEST_ERROR), **style)
    floor = f"Errors below {SMALLEST_ERROR:g}, the model's rounding, are drawn at that level."
    return _finish(figure, summary, f"{floor}\nMeans over the sentences and {note}")


def _draw_bands(axes: Axes, case: Sequence[Row]) -> None:
    for estimator, (label, color, line) in _ESTIMATORS.items():
        if rows := where(case, estimator=estimator):
            sizes = column(rows, "k")
            axes.plot(sizes, column(rows, "mean"), color=color, linestyle=line, label=label)
            alpha = 0.07 if estimator in _WIDE_BANDS else 0.22
            low, high = column(rows, "low"), column(rows, "high")
            axes.fill_between(sizes, low, high, color=color, alpha=alpha, linewidth=0)
    reference = case[0]["reference"]
    axes.axhline(reference, color="gray", linewidth=0.8, zorder=0, label="Reference")
    # The unnormalised estimates stray so far at small k that they would flatten all the others.
    plain = where(case, estimator="monte_carlo")
    shown = [reference, *column(plain, "low"), *column(plain, "high")]
    margin = max(np.ptp(shown) / 10, 0.02)
    axes.set_ylim(min(shown) - margin, max(shown) + margin)
    axes.ticklabel_format(axis="y", useOffset=False)


def _grid(rows: int, temperatures: Sequence[float], sharey: Any = False) -> tuple[Figure, Any]:
    figure = Figure(figsize=(max(11, 3.3 * len(temperatures)), 2.9 * rows + 1.4), layout="constrained")
    panels = figure.subplots(rows, len(temperatures), sharex=True, sharey=sharey, squeeze=False)
    for top, bottom, temperature in zip(panels[0], panels[-1], temperatures, strict=True):
        top.set_title(f"temperature {temperature:g}")
        bottom.set(xlabel="sample size k", xscale="log")
    return figure, panels


def _finish(figure: Figure, summary: Sequence[Row], note: str) -> Figure:
    sizes = distinct(summary, "k")
    figure.axes[-1].set_xticks(sizes, map(str, sizes))
    figure.axes[-1].set_xticks([], minor=True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.supxlabel(note, fontsize="small", color="dimgray")
    return figure
