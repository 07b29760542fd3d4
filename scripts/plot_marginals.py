"""Plot desired against actual inclusion probabilities for every design."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.axes import Axes

from sbs_decode import designs

DESIRED = torch.tensor([0.07, 0.17, 0.41, 0.61, 0.83, 0.91], dtype=torch.float64)
DRAWS = 100_000
PANELS: dict[str, Callable[[torch.Tensor], designs.Design]] = {
    "GumbelTopK": designs.GumbelTopK,
    "DrawByDraw": designs.DrawByDraw,
    "ConditionalPoisson": designs.ConditionalPoisson,
    "Pareto": designs.Pareto,
    "Pareto, corrected": partial(designs.Pareto, corrected=True),
    "Brewer": designs.Brewer,
    "Sampford": designs.Sampford,
    "Systematic": designs.Systematic,
    "Pivotal": designs.Pivotal,
}


def plot_design(axes: Axes, design: designs.Design, label: str, color: str) -> None:
    axes.plot(DESIRED, design.marginals, color=color, label=f"{label}: computed")
    frequencies = design.sample([DRAWS]).mean(0)
    axes.plot(DESIRED, frequencies, "o", color=color, label=f"{label}: share of {DRAWS:,} draws")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs/figures/marginals.png"
    )
    output = parser.parse_args().output

    torch.manual_seed(0)
    figure, grid = plt.subplots(3, 3, figsize=(9, 9.6), sharex=True, sharey=True, layout="constrained")
    for axes, (name, kind) in zip(grid.flat, PANELS.items(), strict=True):
        design = kind(DESIRED)
        gap = (design.marginals - DESIRED).abs().max()
        axes.plot([0, 1], [0, 1], ":", color="gray", label="actual = desired")
        plot_design(axes, design, "Design(p)", "tab:blue")
        if gap > 1e-12:
            fitted = design.from_marginals(DESIRED).sample([DRAWS]).mean(0)
            axes.plot(DESIRED, fitted, "x", color="tab:red", label="Design.from_marginals(p): share of draws")
        axes.text(0.04, 0.92, f"Design(p) is up to {gap:.3f} off" if gap > 1e-12 else "Design(p) is exact")
        axes.set(title=name, xlim=(0, 1), ylim=(0, 1))
        axes.set_ylabel("actual probability")
        axes.set_xlabel("desired probability p")
        axes.label_outer()
    figure.suptitle("Inclusion probabilities when drawing 3 of 6 units")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=100)


if __name__ == "__main__":
    main()
