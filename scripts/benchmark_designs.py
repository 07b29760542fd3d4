"""Time the designs beside the `cps-sampling` package (pip install cps-sampling), interleaved in one run."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import torch

from sbs_decode.designs import ConditionalPoisson, GumbelTopK, Pareto, inclusion_probabilities

try:
    import cps_sampling
except ImportError:
    raise SystemExit("This benchmark needs its peer: pip install cps-sampling") from None

SIZES = [(1_000, 100, 21), (25_000, 1_000, 5)]  # n, k, rounds
BATCH = 1_000


def race(
    label: str, rounds: int, ours: Callable[[], object], other: Callable[[], object], per: int = 1
) -> None:
    """Print a table row of median times. The two take turns, after a round that warms them up."""
    times: dict[Callable[[], object], list[float]] = {ours: [], other: []}
    for _, run in itertools.product(range(rounds + 1), times):
        start = time.perf_counter()
        run()
        times[run].append((time.perf_counter() - start) / per)
    mine, theirs = (statistics.median(seconds[1:]) for seconds in times.values())
    print(f"| {label} | {readable(mine)} | {readable(theirs)} | {theirs / mine:.2f}x |", flush=True)


def readable(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.1f} ms"


def compare(n: int, k: int, rounds: int) -> None:
    p = inclusion_probabilities(torch.rand(n, dtype=torch.float64), k)

    def fit() -> ConditionalPoisson:
        design = ConditionalPoisson.from_marginals(p)
        design.sample_indices()  # builds the table for drawing, as the peer's constructor does
        return design

    def peer_fit() -> cps_sampling.ConditionalPoisson:
        return cps_sampling.ConditionalPoisson(pi=p.numpy(), n=k)

    design, peer = fit(), peer_fit()

    def peer_draws() -> object:
        return [peer.sample(seed) for seed in range(BATCH)]

    print(f"\n| n={n:,}, k={k:,} | Time | Against | Speed-up |\n|---|---|---|---|")
    race("fit, against the peer", rounds, fit, peer_fit)
    race(
        "draw as indices, against the peer", rounds, lambda: design.sample_indices([BATCH]), peer_draws, BATCH
    )
    race(
        "draw as k-hot, against the peer's indices", rounds, lambda: design.sample([BATCH]), peer_draws, BATCH
    )
    pareto, gumbel = Pareto(p), GumbelTopK(p)
    race(
        "Pareto draw, against Gumbel top-k",
        rounds,
        lambda: pareto.sample([BATCH]),
        lambda: gumbel.sample([BATCH]),
        BATCH,
    )
    print(f"\nLargest error of the fitted marginals: {(design.marginals - p).abs().max():.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1, help="torch threads; the peer uses one")
    torch.set_num_threads(parser.parse_args().threads)
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, threads: {torch.get_num_threads()}, draws in batches of {BATCH:,}")
    for size in SIZES:
        compare(*size)
