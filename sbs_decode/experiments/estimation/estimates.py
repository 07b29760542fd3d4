"""Every estimate that the raw results of one search and its repetitions allow."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from sbs_decode.estimators.weights import Method, beam_search_estimate, monte_carlo_estimate
from sbs_decode.experiments.store import Result
from sbs_decode.samples import Samples

QUANTITIES = ("bleu", "entropy")


class Estimates(NamedTuple):
    estimator: str
    k: int
    values: Tensor
    """`[repetitions, quantities]`, which may stop after BLEU."""


def estimates(
    series: Sequence[Result], bleu: Mapping[str, float], sizes: Sequence[int]
) -> Iterator[Estimates]:
    """`bleu` holds the score of each text, and `sizes` are the heads to take of a nested search."""
    method, k = series[0]["method"], series[0]["k"]
    samples = _restore(series, k)
    scores = _padded([[bleu[each["texts"][output]] for output in each["outputs"]] for each in series], k)
    values = torch.stack([scores, -samples.log_probs], -1)
    match method:
        case "sampling":
            for size in sizes:
                yield Estimates("monte_carlo", size, monte_carlo_estimate(values[:, :size]))
        case "stochastic_beam":
            for size in sizes:
                head = samples.head(size)
                found = {each: head.estimate(values[:, :size], each).value for each in get_args(Method)}
                yield from (Estimates(weights, size, value) for weights, value in found.items())
                if all(str(size) in each.get("bleu_corrections", ()) for each in series):  # 0.1.0 wrote none
                    corrections = values.new_tensor(
                        [[each["bleu_corrections"][str(size)]] for each in series]
                    )
                    yield Estimates("control_variate", size, found["unordered_set"][:, :1] - corrections)
        case "beam":
            yield Estimates("beam", k, beam_search_estimate(samples.log_probs, values))
            yield Estimates(
                "beam_normalized", k, beam_search_estimate(samples.log_probs, values, normalize=True)
            )
        case "reference":
            yield Estimates(method, k, samples.estimate(values).value)
        case _:
            yield Estimates(method, k, samples.estimate(values, "importance").value)
            yield Estimates(f"{method}_normalized", k, samples.estimate(values, "normalized").value)


def _restore(series: Sequence[Result], k: int) -> Samples:
    """The samples as far as estimators read them, which is without their tokens."""
    fields: dict[str, Any] = {}
    for name in series[0].keys() & {"log_probs", "gumbels", "log_weights"}:
        fields[name] = _padded([each[name] for each in series], k)
    for name in series[0].keys() & {"threshold", "log_unsampled_mass"}:
        fields[name] = _padded([[] if each[name] is None else [each[name]] for each in series], 1)[:, 0]
    valid = fields["log_probs"] > -math.inf
    tokens = torch.empty(*valid.shape, 0, dtype=torch.long)
    return Samples(
        tokens.flatten(0, 1), tokens=tokens, lengths=tokens.sum(2), valid=valid, settings={}, **fields
    )


def _padded(rows: Sequence[list[float]], width: int) -> Tensor:
    return torch.tensor([row + [-math.inf] * (width - len(row)) for row in rows], dtype=torch.float64)
