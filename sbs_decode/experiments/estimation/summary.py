"""Each estimator's spread, bias and squared error, against a reference from separate, wider searches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from sbs_decode.estimators.metrics import sentence_scores
from sbs_decode.experiments.estimation.estimates import QUANTITIES, estimates
from sbs_decode.experiments.reporting import Row, central_95, distinct, where
from sbs_decode.experiments.store import Result

# Squared errors below this are lost in the rounding of a float32 model.
SMALLEST_ERROR = 1e-8


def summarize(results: Sequence[Result], sizes: Sequence[int], tokenize: str) -> list[Row]:
    rows = []
    for line in distinct(results, "line"):
        own = where(results, line=line)
        texts = list({text for result in own for text in result["texts"]})
        scores = sentence_scores([texts], [own[0]["reference"]], tokenize=tokenize).values[0]
        bleu = dict(zip(texts, scores.tolist(), strict=True))
        for temperature in distinct(own, "temperature"):
            case = _summarize_case(where(own, temperature=temperature), bleu, sizes)
            rows += [{"line": line, "temperature": temperature} | row for row in case]
    return rows


def mean_errors(summary: Sequence[Row]) -> list[Row]:
    """Means over the sentences. The reference's own variance is a part of each squared error."""
    names, groups = ("quantity", "temperature", "estimator", "k"), defaultdict(list)
    for row in summary:
        groups[*map(row.get, names)].append([row["squared_error"], row["reference_stderr"] ** 2])
    columns = (*names, "squared_error", "reference_variance")
    return [dict(zip(columns, (*key, *np.mean(each, 0)), strict=True)) for key, each in groups.items()]


def _summarize_case(results: Sequence[Result], bleu: dict[str, float], sizes: Sequence[int]) -> Iterator[Row]:
    """The rows of one sentence at one temperature."""
    by_search = defaultdict(list)
    for result in results:
        by_search[result["method"], result["k"]].append(result)
    found = {
        (estimator, k): (values.numpy(), _truncated_share(series))
        for series in by_search.values()
        for estimator, k, values in estimates(series, bleu, sizes)
    }
    references, _ = found.pop(next(key for key in found if key[0] == "reference"))
    for place, quantity in enumerate(QUANTITIES):
        errors = {
            key: _errors(values[:, place], references[:, place])
            for key, (values, _) in found.items()
            if place < values.shape[1]
        }
        for (estimator, k), row in sorted(errors.items()):
            paper = errors.get(("normalized", k), {}).get("squared_error", 0)
            ratio = row["squared_error"] / paper if paper > SMALLEST_ERROR else None
            yield (
                {"quantity": quantity, "estimator": estimator, "k": k}
                | row
                | {"squared_error_over_normalized": ratio, "truncated": found[estimator, k][1]}
            )


def _errors(values: np.ndarray, references: np.ndarray) -> Row:
    reference, reference_stderr = references.mean(), references.std(ddof=1) / math.sqrt(len(references))
    variance = values.var(ddof=1) if len(values) > 1 else 0.0  # beam search has no noise, and runs once
    low, high = central_95(values)
    return {
        "mean": values.mean(),
        "low": low,
        "high": high,
        "variance": variance,
        "reference": reference,
        "reference_stderr": reference_stderr,
        "bias": values.mean() - reference,
        "bias_stderr": math.sqrt(variance / len(values) + reference_stderr**2),
        "squared_error": np.square(values - reference).mean(),
    }


def _truncated_share(series: Sequence[Result]) -> float:
    return fmean(length == result["length_limit"] for result in series for length in result["lengths"])
