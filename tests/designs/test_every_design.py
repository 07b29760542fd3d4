"""One suite that every design passes."""

import math

import pytest
import torch
from design_distributions import (
    DISTRIBUTIONS,
    TILLE,
    assert_drawn_from,
    assert_frequencies,
    assert_near,
    enumerate_distribution,
    seeded,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode

from sbs_decode import designs
from sbs_decode.designs import inclusion_probabilities

POPULATIONS = {
    "spread": TILLE,
    "zeros_and_ones": [0, 0.35, 1, 0.8, 0, 0.25, 0.6, 1],
    "ties_on_stratum_ends": [0.5, 0.5, 0.25, 0.75, 0.5, 0.5],
    "one_draw": [0.2, 0.7, 0.1],
    "one_left_out": [0.9, 0.6, 0.8, 0.7],
}
WITH_ENTROPY = {designs.ConditionalPoisson, designs.Pivotal, designs.Systematic}
populations = pytest.mark.parametrize("p", POPULATIONS.values(), ids=POPULATIONS)


@pytest.fixture(params=DISTRIBUTIONS, ids=lambda kind: kind.__name__, scope="module")
def kind(request):
    return request.param


@populations
def test_draws_follow_the_enumerated_distribution(kind, p):
    assert_drawn_from(kind(p).sample([30_000], seeded()), *enumerate_distribution(kind, p))


@populations
def test_reported_probabilities_equal_enumeration(kind, p):
    design, (vectors, chances) = kind(p), enumerate_distribution(kind, p)
    assert_near(design.marginals, chances @ vectors)
    if kind is not designs.Brewer:
        assert_near(design.joint_marginals, vectors.T * chances @ vectors)
        assert_near(design.log_prob(vectors).exp(), chances)
    if kind in WITH_ENTROPY:
        assert_near(design.entropy(), torch.special.entr(chances).sum())


def test_frequencies_equal_reported_marginals_and_joints(kind):
    design = kind(inclusion_probabilities(torch.rand(2, 40, generator=seeded()) ** 2, 14))
    samples = design.sample([4_000], seeded()).movedim(0, -1)
    assert (samples.sum(-2) == 14).all()
    assert_frequencies(samples.mean(-1), design.marginals, 4_000)
    if kind is not designs.Brewer:
        assert_frequencies(samples @ samples.mT / 4_000, design.joint_marginals, 4_000)


@pytest.mark.parametrize(
    "p",
    [
        *POPULATIONS.values(),
        [0.3, 0.7],
        [1 - 1e-9, 1e-9, 1 - 1e-5, 1e-5],
        [0.999, *[0.0001] * 10],
        [[1, 0, 1, 0], [0.9, 0.2, 0.3, 0.6]],
        inclusion_probabilities(range(1, 101), 60),
    ],
)
def test_fitted_marginals_equal_the_target(kind, p):
    assert_near(kind.from_marginals(p).marginals, p, 1e-9)


def test_fitted_design_draws_with_the_target_frequencies(kind):
    p = torch.tensor(POPULATIONS["zeros_and_ones"], dtype=torch.float64)
    assert_frequencies(kind.from_marginals(p).sample([20_000], seeded()).mean(0), p, 20_000)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.floats(-30, 30) | st.just(-math.inf), min_size=2, max_size=9), st.data())
def test_any_population_is_fitted_and_drawn_consistently(kind, log_weights, data):
    k = data.draw(st.integers(0, sum(map(math.isfinite, log_weights))))
    p = designs.log_inclusion_probabilities(log_weights, k).exp()
    design = kind.from_marginals(p)
    samples = design.sample([20], seeded())
    assert_near(design.marginals, p, 1e-9)
    assert (samples.sum(-1) == k).all()
    assert (samples[:, p == 0] == 0).all()
    assert (samples[:, p == 1] == 1).all()
    if kind is not designs.Brewer:
        assert_near(design.joint_marginals.sum(-1), k * p, 1e-8)
        assert (design.log_prob(samples) > -30).all()


@pytest.mark.parametrize("p", [[0.0, 0, 0], [1.0, 1, 1], [0.0, 1, 0, 1], [1.0], [0.0]])
def test_a_population_without_choice_has_one_sample(kind, p):
    p = torch.tensor(p)
    for design in kind(p), kind.from_marginals(p):
        assert torch.equal(design.sample([5]), p.expand(5, -1))
        assert_near(design.marginals, p)
        if kind is not designs.Brewer:
            assert_near(design.joint_marginals, p.outer(p))
            assert_near(design.log_prob(p), 0)
        if kind in WITH_ENTROPY:
            assert_near(design.entropy(), 0)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_a_sum_that_is_off_by_rounding_is_repaired(kind, dtype, rounding):
    p = torch.tensor([0.1] * 10 + [1, 0, 0.7, 0.3], dtype=dtype)
    assert p.double().sum() != 3
    design = kind.from_marginals(p)
    samples = design.sample([500], seeded())
    assert samples.dtype == dtype
    assert (samples.sum(-1) == 3).all()
    assert_near(samples[:, 10:12], [1, 0])
    assert_near(design.marginals, p, rounding)
    assert_near(design.marginals.sum(), 3)


def test_rows_of_a_batch_are_separate_designs(kind):
    p = inclusion_probabilities(torch.rand(2, 3, 7, generator=seeded()), 3)
    batch, row = kind(p), kind(p[1, 2])
    samples = batch.sample([4, 5], seeded())
    assert samples.shape == (4, 5, 2, 3, 7)
    assert batch.sample().shape == (2, 3, 7)
    assert batch.sample_indices([0]).shape == (0, 2, 3, 3)
    assert batch.support.check(samples).all()
    assert_near(batch.mean[1, 2], row.marginals)
    if kind is not designs.Brewer:
        assert_near(batch.log_prob(samples)[..., 1, 2], row.log_prob(samples[..., 1, 2, :]))


class LargestTensor(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_nothing_but_joints_needs_quadratic_memory(kind):
    n = 2_000
    with LargestTensor() as largest, torch.inference_mode():
        design = kind(inclusion_probabilities(range(n), 200))
        assert_near(design.marginals[design.sample().bool()].count_nonzero(), 200)
    assert n <= largest.elements < n**2 / 8


def test_a_generator_repeats_draws_and_spares_the_global_one(kind):
    design, state = kind(TILLE), torch.get_rng_state()
    assert torch.equal(design.sample([50], seeded(1)), design.sample([50], seeded(1)))
    assert not torch.equal(design.sample([50], seeded(1)), design.sample([50], seeded(2)))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("p", "cause"),
    [
        ([0.5, 0.7], "sum to an integer"),
        ([1.2, 0.8], r"\[0, 1\], got 1.2"),
        ([-0.1, 0.6, 0.5], r"\[0, 1\], got -0.1"),
        ([0.5, math.nan], "NaN"),
        ([[0.5, 0.5], [1, 1]], "same k"),
        ([], "empty"),
        (1.0, "shape"),
    ],
)
def test_bad_parameters_are_named(kind, p, cause):
    for build in kind, kind.from_marginals:
        with pytest.raises(ValueError, match=cause):
            build(p)


@pytest.mark.parametrize("value", [[1, 1, 0, 0, 0, 0], [1, 1, 0.5, 0.5, 0, 0], [1, 1, 1]])
def test_log_prob_refuses_what_is_not_k_hot(kind, value):
    with pytest.raises(ValueError, match="k=3 ones"):
        kind(TILLE).log_prob(torch.tensor(value))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_draws_follow_the_enumerated_distribution(kind):
    design = kind(torch.tensor(TILLE, dtype=torch.float64, device="cuda"))
    samples = design.sample([30_000], torch.Generator("cuda").manual_seed(0))
    vectors, chances = enumerate_distribution(kind, TILLE)
    assert samples.is_cuda
    assert_drawn_from(samples.cpu(), vectors, chances)
    assert_near(design.marginals.cpu(), chances @ vectors)
