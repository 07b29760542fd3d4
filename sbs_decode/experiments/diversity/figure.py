"""BLEU against diversity, one panel per k."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from sbs_decode.experiments.reporting import COLORS, Row, column, distinct, where

_METHODS = {
    "beam": ("Beam search", COLORS["black"]),
    "sampling": ("Sampling", COLORS["green"]),
    "diverse_beam": ("Diverse Beam Search", COLORS["blue"]),
    "stochastic_beam": ("Stochastic beam search", COLORS["red"]),
}
_SCORES: dict[str, tuple[str, str, Any]] = {
    "max_bleu": ("best of k", "^", "--"),
    "mean_bleu": ("mean", "o", "-"),
    "min_bleu": ("worst", "v", ":"),
}


def draw(summary: Sequence[Row], note: str) -> Figure:
    sizes = distinct(summary, "k")
    figure = Figure(figsize=(max(11, 4 * len(sizes)), 5.4), layout="constrained")
    panels = figure.subplots(1, len(sizes), sharey=True, squeeze=False)[0]
    for axes, k in zip(panels, sizes, strict=True):
        for method, (_, color) in _METHODS.items():
            _draw_method(axes, where(summary, k=k, method=method), color)
        axes.set(title=f"k = {k}", xlabel="diversity: share of n-grams that are distinct")
    panels[0].set_ylabel("sentence BLEU")

    handles = [Line2D([], [], color=color, linewidth=3, label=label) for label, color in _METHODS.values()]
    handles += [
        Line2D([], [], color="gray", marker=marker, linestyle=line, label=label)
        for label, marker, line in _SCORES.values()
    ]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), columnspacing=1.2)
    temperatures = _span(distinct(where(summary, method="sampling"), "temperature"))
    penalties = _span(distinct(where(summary, method="diverse_beam"), "penalty"))
    curves = (
        f"Along each curve the temperature rises from {temperatures}, or Diverse Beam Search's penalty from"
    )
    figure.supxlabel(f"{curves} {penalties}.\n{note}", fontsize="small", color="dimgray")
    return figure


def _draw_method(axes: Axes, rows: Sequence[Row], color: str) -> None:
    x = column(rows, "diversity")
    for name, (_, marker, line) in _SCORES.items():
        y = column(rows, name)
        axes.plot(x, y, color=color, marker=marker, linestyle=line, markersize=4)
        axes.vlines(
            x, column(rows, f"{name}_low"), column(rows, f"{name}_high"), color, alpha=0.25, linewidth=1
        )
        axes.hlines(
            y, column(rows, "diversity_low"), column(rows, "diversity_high"), color, alpha=0.25, linewidth=1
        )


def _span(values: Sequence[float]) -> str:
    return f"{values[0]:g} to {values[-1]:g}"
