"""Values known from elsewhere."""

import json
from pathlib import Path

import pytest
import torch
from design_distributions import TILLE, assert_near

from sbs_decode.designs import (
    ConditionalPoisson,
    GumbelTopK,
    Pareto,
    Sampford,
    Systematic,
    inclusion_probabilities,
)

R_CASES = json.loads((Path(__file__).parent / "r_sampling.json").read_text(encoding="utf-8"))["cases"]


@pytest.mark.parametrize("case", R_CASES, ids=lambda case: f"k={case['k']}")
def test_agreement_with_r_sampling(case):
    p = inclusion_probabilities(case["weights"], case["k"])
    assert_near(p, case["inclusionprobabilities"])
    assert_near(
        ConditionalPoisson.from_marginals(p).p, ConditionalPoisson(case["UPMEpiktildefrompik"]).p, 1e-9
    )
    upper = tuple(torch.triu_indices(len(p), len(p), 1))
    assert_near(ConditionalPoisson.from_marginals(p).joint_marginals[upper], case["UPmaxentropypi2"], 1e-9)
    assert_near(Sampford(p).joint_marginals[upper], case["UPsampfordpi2"])
    assert_near(Systematic(p).joint_marginals[upper], case["UPsystematicpi2"])


@pytest.mark.parametrize(
    ("kind", "marginals"),
    [
        (GumbelTopK, [0.096028, 0.224843, 0.487548, 0.647426, 0.757624, 0.786531]),
        (Pareto, [0.065889, 0.159070, 0.396996, 0.622282, 0.840448, 0.915315]),
    ],
)
def test_marginals_of_order_designs(kind, marginals):
    assert_near(kind(TILLE).marginals, marginals, 5e-7)


def test_conditional_poisson_joints_survive_a_near_tie():
    near = ConditionalPoisson.from_marginals([0.3, 0.3 + 1e-15, 0.6, 0.8 - 1e-15]).joint_marginals
    assert_near(near, ConditionalPoisson.from_marginals([0.3, 0.3, 0.6, 0.8]).joint_marginals)
    assert_near(near[0, 1], 0.03472, 5e-6)


def test_pareto_correction_brings_the_marginals_nearer():
    p = torch.tensor(TILLE, dtype=torch.float64)
    plain, corrected = Pareto(p), Pareto(p, corrected=True)
    d = (p * (1 - p)).sum()
    assert_near(plain.logits - corrected.logits, p * (1 - p) * (p - 0.5) / d**2)
    assert (corrected.marginals - p).abs().max() < (plain.marginals - p).abs().max() / 2
