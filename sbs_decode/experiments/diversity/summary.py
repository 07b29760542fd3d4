"""Means over sentences, and differences between methods, with bootstrap intervals."""

import numpy as np

from sbs_decode.experiments.decoders import Decoder
from sbs_decode.experiments.diversity.measures import MEASURES
from sbs_decode.experiments.reporting import Row, central_95

_RESAMPLES = 2000


class Bootstrap:
    """Every point shares the same resamples of the sentences, so that differences are paired."""

    def __init__(self, measures: dict[Decoder, np.ndarray]) -> None:
        count = len(next(iter(measures.values())))
        resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        shares = np.vstack([np.ones(count), resamples]) / count
        self.means = {
            point: dict(zip(MEASURES, (shares @ each).T, strict=True)) for point, each in measures.items()
        }
        """For each point and measure, the mean of the sentences themselves and then of each resample."""

    def summary(self) -> list[Row]:
        rows = []
        for point, means in self.means.items():
            row: Row = point._asdict()
            for name in MEASURES[:-1]:
                row |= _with_interval(name, means[name])
            rows.append(row | {"truncated": means["truncated"][0]})
        return rows

    def comparisons(self) -> list[Row]:
        """Stochastic beam search minus each baseline: in diversity at the baseline's temperature, and in
        BLEU at the baseline's diversity, where the temperatures tried reach it.
        """
        rows = []
        for point, means in self.means.items():
            if point.method == "stochastic_beam":
                continue
            differences = self._at_diversity(point.k, means)
            if point.method in ("beam", "sampling"):
                ours = self.means[point._replace(method="stochastic_beam")]
                differences["diversity"] = ours["diversity"] - means["diversity"]
            rows += [
                point._asdict() | {"measure": name} | _with_interval("difference", difference)
                for name, difference in differences.items()
            ]
        return rows

    def _at_diversity(self, k: int, baseline: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        curve = [means for point, means in self.means.items() if point[:2] == (k, "stochastic_beam")]
        diversities = np.stack([means["diversity"] for means in curve], 1)
        if not diversities[0].min() <= baseline["diversity"][0] <= diversities[0].max():
            return {}

        def along_curve(name: str) -> np.ndarray:
            scores = np.stack([means[name] for means in curve], 1)
            resamples = zip(baseline["diversity"], diversities, scores, strict=True)
            return np.array([np.interp(at, np.sort(xs), ys[xs.argsort()]) for at, xs, ys in resamples])

        return {name: along_curve(name) - baseline[name] for name in ("min_bleu", "mean_bleu", "max_bleu")}


def _with_interval(name: str, values: np.ndarray) -> Row:
    low, high = central_95(values[1:])
    return {name: values[0], f"{name}_low": low, f"{name}_high": high}
