"""BLEU against diversity, with a row of panels for each k."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from sbs_decode.experiments import reporting
from sbs_decode.experiments.reporting import Row, column, distinct, page_wide, where

_METHODS = {
    "beam": ("Beam search", "black", "D"),
    "sampling": ("Sampling", reporting.GREEN, "s"),
    "diverse_beam": ("Diverse Beam Search", reporting.BLUE, "^"),
    "top_p": ("Top-p sampling", reporting.PURPLE, "v"),
    "epsilon": ("Epsilon sampling", reporting.SKY, "x"),
    "stochastic_beam": ("Stochastic beam search", reporting.RED, "o"),
}
_SCORES = {"min_bleu": "Worst", "mean_bleu": "Mean", "max_bleu": "Best"}


def draw(summary: Sequence[Row]) -> Figure:
    sizes = distinct(summary, "k")
    panels = page_wide(len(sizes), len(_SCORES), sharex="row")
    for row_of_axes, k in zip(panels, sizes, strict=True):
        row_of_axes[0].set_ylabel("Sentence BLEU")
        for axes, (score, title) in zip(row_of_axes, _SCORES.items(), strict=True):
            axes.set_title(f"{title} of $k$ = {k}")
            for method, (label, color, marker) in _METHODS.items():
                if rows := where(summary, k=k, method=method):
                    points = column(rows, "diversity"), column(rows, score)
                    axes.plot(*points, color=color, marker=marker, label=label)
    panels[-1, 1].set_xlabel("Diversity: the share of n-grams that are distinct")
    return panels[0, 0].figure
