"""Which sentences the figures show, and that their legends fit."""

from itertools import product

import pytest

from sbs_decode.experiments.config import Estimation
from sbs_decode.experiments.diversity.figure import draw
from sbs_decode.experiments.estimation.figures import draw_estimates, most_varied
from sbs_decode.experiments.reporting import save_figure

METHODS = ["beam", "sampling", "diverse_beam", "top_p", "epsilon", "stochastic_beam"]


def diversity_figure():
    scores = {"diversity": 0.5, "min_bleu": 1, "mean_bleu": 2, "max_bleu": 3}
    return draw([{"k": 5, "method": method} | scores for method in METHODS])


def estimation_figure():
    case = {"line": 1, "temperature": 1, "k": 5, "quantity": "bleu"}
    case |= {"low": 1, "mean": 2, "high": 3, "reference": 2, "variance": 1}
    shown = [*Estimation().estimators, "unordered_set", "conditional_poisson_beam_normalized"]
    return draw_estimates([case | {"estimator": name} for name in shown], shown, "bleu")


@pytest.mark.parametrize(("figure_of", "entries"), [(diversity_figure, 6), (estimation_figure, 8)])
def test_the_legend_fits_with_one_value_of_k(tmp_path, figure_of, entries):
    figures = []
    save_figure(lambda: figures.append(figure_of()) or figures[0], tmp_path / "figure")
    (figure,) = figures
    (legend,) = figure.legends
    figure.draw_without_rendering()
    assert len(legend.get_texts()) == entries
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())


def test_the_sentences_shown_vary_most_at_the_lowest_temperature():
    variances = {0.1: {1: 0, 2: 9, 3: 1, 4: 5, 5: 7}, 0.5: {1: 99, 2: 0, 3: 98, 4: 0, 5: 0}}
    common = {"quantity": "bleu", "estimator": "monte_carlo", "k": 10}
    summary = [
        common | {"temperature": temperature, "line": line, "variance": variances[temperature][line]}
        for temperature, line in product(variances, range(1, 6))
    ]
    assert most_varied(summary) == [2, 4, 5]
