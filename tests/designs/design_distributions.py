"""Each design's distribution by enumeration, written from its textbook definition in plain Python."""

import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import torch
from scipy import integrate, special, stats

from sbs_decode import designs

TILLE = [0.07, 0.17, 0.41, 0.61, 0.83, 0.91]


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_near(actual, expected, tolerance=1e-12):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.double(), expected.expand_as(actual), atol=tolerance, rtol=0)


def subsets(n, k):
    return [frozenset(s) for s in itertools.combinations(range(n), k)]


def normalized(weights):
    total = sum(weights.values())
    return {s: w / total for s, w in weights.items()}


def conditional_poisson(p, k):
    return normalized(
        {s: math.prod(x if i in s else 1 - x for i, x in enumerate(p)) for s in subsets(len(p), k)}
    )


def sampford(p, k):
    return normalized({s: w * sum(1 - p[i] for i in s) for s, w in conditional_poisson(p, k).items()})


def one_at_a_time(p, k, weight):
    distribution = {frozenset(): 1.0}
    for _ in range(k):
        grown = Counter()
        for s, chance in distribution.items():
            for i, share in normalized({i: weight(i, s) for i in range(len(p)) if i not in s}).items():
                if share:
                    grown[s | {i}] += chance * share
        distribution = grown
    return distribution


def successive(p, k):
    return one_at_a_time(p, k, lambda i, drawn: p[i])


def brewer(p, k):
    def weight(i, drawn):
        certain = [j for j, x in enumerate(p) if x == 1 and j not in drawn]
        if certain:
            return float(i == certain[0])
        left = k - sum(p[j] for j in drawn)
        return p[i] * (left - p[i]) / (left - p[i] * (k - len(drawn)))

    return one_at_a_time(p, k, weight)


def pareto(p, k):
    p = np.array(p)
    sets = subsets(len(p), k)
    inside = np.array([[i in s for i in range(len(p))] for s in sets])

    def density(t):
        above = special.expit(special.logit(p) - t)
        return np.where(inside, above, 1 - above).prod(-1) * (above * ~inside).sum(-1)

    return dict(zip(sets, integrate.quad_vec(density, -60, 60, epsabs=1e-14, epsrel=1e-14)[0], strict=True))


def exact(p):
    return [Fraction(x).limit_denominator(10**6) for x in p]


def systematic(p, k):
    ends = list(itertools.accumulate(exact(p)))
    distribution = Counter()
    for u, next_u in itertools.pairwise(sorted({0, 1, *(end % 1 for end in ends)})):
        distribution[frozenset(sum(end <= u + r for end in ends) for r in range(k))] += float(next_u - u)
    return distribution


def pivotal(p, k):
    def duel(state):
        undecided = [i for i, x in enumerate(state) if 0 < x < 1]
        if not undecided:
            return Counter({frozenset(i for i, x in enumerate(state) if x == 1): 1.0})
        i, j = undecided[:2]
        high = min(1, state[i] + state[j])
        low = state[i] + state[j] - high
        i_wins = (state[i] - low) / (high - low)
        distribution = Counter()
        for chance, outcome in [(i_wins, {i: high, j: low}), (1 - i_wins, {i: low, j: high})]:
            for s, rest in duel([outcome.get(m, x) for m, x in enumerate(state)]).items():
                distribution[s] += float(chance) * rest
        return distribution

    return duel(exact(p))


DISTRIBUTIONS = {
    designs.Brewer: brewer,
    designs.ConditionalPoisson: conditional_poisson,
    designs.DrawByDraw: successive,
    designs.GumbelTopK: successive,
    designs.Pareto: pareto,
    designs.Pivotal: pivotal,
    designs.Sampford: sampford,
    designs.Systematic: systematic,
}


def enumerate_distribution(kind, p):
    """All k-hot vectors [sets, n] and their probabilities [sets]."""
    k = round(sum(p))
    distribution, sets = DISTRIBUTIONS[kind](p, k), subsets(len(p), k)
    vectors = torch.tensor([[i in s for i in range(len(p))] for s in sets], dtype=torch.float64)
    return vectors, torch.tensor([distribution.get(s, 0) for s in sets], dtype=torch.float64)


def assert_drawn_from(samples, vectors, chances):
    """A chi-squared test on whole sets."""
    counts = (samples.double() @ vectors.T == vectors[0].sum()).sum(0)
    possible = chances > 0
    assert counts[possible].sum() == len(samples)
    expected = chances[possible] * len(samples)
    statistic = ((counts[possible] - expected) ** 2 / expected).sum()
    assert stats.chi2.sf(statistic, max(1, len(expected) - 1)) > 1e-4


def assert_frequencies(frequencies, chances, draws):
    """Every count lies in its binomial range, at a level that allows for how many there are."""
    low, high = stats.binom.interval(1 - 1e-4 / chances.numel(), draws, chances.numpy())
    counts = (frequencies * draws).round().numpy()
    assert ((low <= counts) & (counts <= high)).all()
