"""Order designs on populations so large that their units are pooled."""

import math

import pytest
import torch
from design_distributions import assert_near, seeded

from sbs_decode import designs
from sbs_decode.designs import order

order_designs = pytest.mark.parametrize("kind", [designs.GumbelTopK, designs.Pareto])


def marginals_and_gradient(kind, logits, k):
    logits = logits.clone().requires_grad_()
    marginals = kind.from_logits(logits, k).marginals
    return marginals.detach(), *torch.autograd.grad(marginals[..., ::7].sum(), logits)


@order_designs
@pytest.mark.parametrize("k", [3, 300, 597])
def test_pooling_changes_neither_marginals_nor_gradients(kind, k, monkeypatch):
    logits = torch.randn(2, 600, generator=seeded(), dtype=torch.float64) * torch.tensor([[0.1], [0.6]])
    logits[0, :3] = torch.tensor([-math.inf, 9, -300])
    plain = marginals_and_gradient(kind, logits, k)
    monkeypatch.setattr(order, "_POOL_FROM", 0)
    for pooled, expected in zip(marginals_and_gradient(kind, logits, k), plain, strict=True):
        assert_near(pooled, expected, 1e-10)


def test_pareto_has_marginals_for_a_million_units():
    p = designs.inclusion_probabilities(torch.rand(1_000_000, generator=seeded()), 1000)
    marginals = designs.Pareto(p).marginals
    assert marginals.sum().item() == pytest.approx(1000, rel=1e-10)
    torch.testing.assert_close(marginals, p, rtol=1e-5, atol=0)


@order_designs
def test_a_large_population_is_fitted(kind):
    p = designs.inclusion_probabilities(torch.rand(5000, generator=seeded()) + 0.1, 500)
    assert_near(kind.from_marginals(p).marginals, p, 1e-10)
