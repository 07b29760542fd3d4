"""Coefficients that are learnt from a sample's other rows."""

from itertools import permutations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sbs_decode.estimators import left_out
from sbs_decode.estimators.left_out import causal_ridge, left_out_estimate, mean_of_others
from sbs_decode.estimators.thresholds import Thresholds


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.integers(2, 4), st.floats(0.1, 3))
def test_any_function_of_the_other_rows_leaves_the_mean_at_zero(seed, k, scale):
    logits, controls = torch.randn(2, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    probs = (scale * logits).softmax(0)
    orders = torch.tensor([*permutations(range(6), k)])
    drawn, controls = probs[orders], (controls - probs @ controls)[orders, None]
    chances = (drawn / (1 - drawn.cumsum(1) + drawn)).prod(1)
    thresholds = Thresholds.given_set(drawn.log(), (1 - drawn.sum(1)).log())
    estimates = left_out_estimate(thresholds, controls, (3 * mean_of_others(controls)).sin().exp())
    assert abs(chances @ estimates) < 1e-6 * (chances @ estimates.abs())


@pytest.mark.parametrize("elements_at_once", [1, 2**21])
def test_each_outcome_is_regressed_on_its_causes_over_the_other_rows(elements_at_once, monkeypatch):
    monkeypatch.setattr(left_out, "_ELEMENTS_AT_ONCE", elements_at_once)
    torch.manual_seed(0)
    causes, (outcomes, worth), penalty = torch.randn(2, 5, 4), torch.randn(2, 2, 5, 3), torch.rand(2, 5) + 0.5
    lasts, expected = [1, 3, 0], torch.zeros(2, 5, 4)
    for search, row, column in torch.cartesian_prod(*map(torch.arange, worth.shape)).tolist():
        others, count = torch.arange(5) != row, lasts[column] + 1
        inputs = causes[search, others, :count] - causes[search, others, :count].mean(0)
        gram = inputs.T @ inputs + penalty[search, row] * torch.eye(count)
        slopes = torch.linalg.solve(gram, inputs.T @ outcomes[search, others, column])
        expected[search, row, :count] += worth[search, row, column] * slopes
    torch.testing.assert_close(causal_ridge(causes, outcomes, worth, torch.tensor(lasts), penalty), expected)
