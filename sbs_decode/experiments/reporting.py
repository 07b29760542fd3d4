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
BLUE, GREEN, ORANGE, PURPLE, RED, SKY = "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#D55E00", "#56B4E9"
_PAGE_INCHES = 6.75
_STYLE: Any = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": "medium",
    "font.size": 7.5,
    "grid.alpha": 0.25,
    "lines.linewidth": 1,
    "lines.markersize": 2.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "savefig.dpi": 200,
}


def where(rows: Sequence[Row], **values: Any) -> list[Row]:
    return [row for row in rows if values.items() <= row.items()]


def column(rows: Sequence[Row], name: str) -> np.ndarray:
    return np.array([row[name] for row in rows])


def distinct(rows: Sequence[Row], name: str) -> list[Any]:
    return sorted({row[name] for row in rows})


def central_95(values: np.ndarray) -> np.ndarray:
    return np.percentile(values, [2.5, 97.5])


def page_wide(rows: int, columns: int, **sharing: Any) -> Any:
    """Panels `[rows, columns]` whose text is of a paper's size at the full width of its page."""
    figure = Figure(figsize=(max(_PAGE_INCHES, 1.5 * columns), 1.55 * rows + 0.8), layout="constrained")
    return figure.subplots(rows, columns, squeeze=False, **sharing)


def save_caption(text: str, record: Record, tokenize: str, summary: Sequence[Row], folder: Path) -> Path:
    """What a caption needs: `text`, the model, how BLEU was computed, and how many outputs were cut off."""
    signature = sentence_scores([[""]], [""], tokenize=tokenize).signature
    text += f"\nModel: {record['config']['model']}. BLEU: {signature}\n"
    text += f"At most {column(summary, 'truncated').max():.1%} of a method's outputs were cut off.\n"
    (path := folder / f"{record['experiment']}.caption").write_text(text, encoding="utf-8")
    return path


def save_table(rows: Sequence[Row], path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(rows[0])
        writer.writerows(
            [f"{cell:.8g}" if isinstance(cell, float) else cell for cell in row.values()] for row in rows
        )
    return path


def save_figure(draw: Callable[[], Figure], stem: Path) -> list[Path]:
    """Draw in the common style, with the legend of the first panel above them all."""
    png, pdf = stem.with_suffix(".png"), stem.with_suffix(".pdf")
    with matplotlib.rc_context(_STYLE):
        figure = draw()
        handles, labels = figure.axes[0].get_legend_handles_labels()
        columns = 4 if len(labels) == 4 else 3
        figure.legend(handles, labels, loc="outside upper center", ncols=columns, frameon=False)
        figure.align_ylabels()
        figure.savefig(png)
        figure.savefig(pdf, metadata={"CreationDate": None})  # the same results give the same bytes
    return [png, pdf]
