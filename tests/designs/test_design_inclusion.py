"""From weights and logits to probabilities that sum to k."""

import math

import pytest
import torch
from design_distributions import assert_near, seeded
from hypothesis import given, settings
from hypothesis import strategies as st

from sbs_decode.designs import inclusion_probabilities, log_inclusion_probabilities, sigmoid_topk

INF = math.inf


@pytest.mark.parametrize(
    ("weights", "k", "expected"),
    [
        ([1, 2, 3, 4], 2, [0.2, 0.4, 0.6, 0.8]),
        ([100, 10, 1, 3, 0], 3, [1, 1, 0.25, 0.75, 0]),
        ([5, 0, 1], 2, [1, 0, 1]),
        ([5, 1], 0, [0, 0]),
        ([INF, 1, 3], 2, [1, 0.25, 0.75]),
    ],
)
def test_inclusion_probabilities(weights, k, expected):
    assert_near(inclusion_probabilities(weights, k), expected)


def test_log_inclusion_probabilities_survive_underflow():
    log_p = log_inclusion_probabilities([-1_200, -5_000, -5_000, -9_000, -INF], 2)
    assert_near(log_p, [0, -math.log(2), -math.log(2), -4_000 - math.log(2), -INF])


def test_a_floor_fills_a_short_row_without_changing_its_real_units():
    log_weights = torch.tensor([-1_200, -INF, -5_000, -INF], dtype=torch.float64)
    assert_near(log_inclusion_probabilities(log_weights.clamp(min=-1e30), 3).exp(), [1, 0.5, 1, 0.5])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-20, 20) | st.floats(-3_000, 3_000), min_size=1, max_size=12), st.data())
def test_both_maps_sum_to_k_with_one_constant(logits, data):
    k = data.draw(st.integers(0, len(logits)))
    x = torch.tensor(logits, dtype=torch.float64)
    for p, link in (log_inclusion_probabilities(x, k).exp(), torch.log), (sigmoid_topk(x, k), torch.logit):
        assert_near(p.sum(), k, 1e-11)
        assert (p[x.argsort()].diff() >= -1e-15).all()
        shifts = (link(p) - x)[(p > 1e-200) & (p < 1 - 1e-6)]
        assert_near(shifts, shifts[:1], 1e-8)


@pytest.mark.parametrize(
    ("logits", "k", "expected"),
    [([INF, 0, 0, -INF], 2, [1, 0.5, 0.5, 0]), ([INF, 3, -INF], 1, [1, 0, 0]), ([INF, -INF], 1, [1, 0])],
)
def test_sigmoid_topk_with_infinite_logits(logits, k, expected):
    logits = torch.tensor(logits, requires_grad=True)
    p = sigmoid_topk(logits, k)
    assert p.dtype == torch.float32
    assert_near(p, expected)
    assert torch.autograd.grad(p[1], logits)[0].isfinite().all()


def test_gradients_equal_finite_differences():
    logits = torch.randn(2, 6, dtype=torch.float64, generator=seeded()).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: sigmoid_topk(x, 2), logits)
    assert torch.autograd.gradgradcheck(lambda x: sigmoid_topk(x, 2), logits)
    assert torch.autograd.gradcheck(lambda x: log_inclusion_probabilities(x, 4), logits)


@pytest.mark.parametrize(
    ("weights", "k", "error", "cause"),
    [
        ([1, -1], 1, ValueError, "negative"),
        ([1, math.nan], 1, ValueError, "NaN"),
        ([1, 0, 0], 2, ValueError, "1 have a positive weight"),
        ([1, 1], 1.5, TypeError, "integer"),
    ],
)
def test_bad_weights_are_named(weights, k, error, cause):
    with pytest.raises(error, match=cause):
        inclusion_probabilities(weights, k)
