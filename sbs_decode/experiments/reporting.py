"""Tables and figures. A table is a list of rows, and holds numbers and fixed names, never a user's text."""

import csv
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from sbs_decode.estimators.metrics import sentence_scores
from sbs_decode.experiments.store import Record

Row = dict[str, Any]

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLORS = {
    "black": "#000000",
    "blue": "#0072B2",
    "green": "#009E73",
    "orange": "#E69F00",
    "purple": "#CC79A7",
    "red": "#D55E00",
    "sky": "#56B4E9",
}
_STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "savefig.dpi": 120,
}


def where(rows: Sequence[Row], **values: Any) -> list[Row]:
    return [row for row in rows if values.items() <= row.items()]


def column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def distinct(rows: Sequence[Row], name: str) -> list[Any]:
    return sorted({row[name] for row in rows})


def central_95(values: np.ndarray) -> np.ndarray:
    return np.percentile(values, [2.5, 97.5])


def caption(record: Record, tokenize: str, summary: Sequence[Row]) -> str:
    """The model, how BLEU was computed, and how many outputs were cut off."""
    signature = sentence_scores([[""]], [""], tokenize=tokenize).signature
    model = record["config"]["model"].replace("$", r"\$")  # matplotlib reads $...$ as mathematics
    cut = column(summary, "truncated").max()
    return f"Model: {model}. BLEU: {signature}\nAt most {cut:.1%} of a method's outputs were cut off."


def save_table(rows: Sequence[Row], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows(
            [f"{cell:.8g}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows
        )
    return path


def save_figure(draw: Callable[[], Figure], stem: Path) -> list[Path]:
    png, pdf = stem.with_suffix(".png"), stem.with_suffix(".pdf")
    with matplotlib.rc_context(_STYLE):
        figure = draw()
        figure.savefig(png)
        figure.savefig(pdf, metadata={"CreationDate": None})  # the same results give the same bytes
    return [png, pdf]
