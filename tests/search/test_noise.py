import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from toys import SIGNIFICANCE

from sbs_decode.search.gumbel import condition_on_maximum, perturb
from sbs_decode.search.noise import child_keys, root_keys, uniform

N = 100_000
COUNT = torch.arange(N)
ROOTS = root_keys(0, N).flatten()


def gumbel_noise(keys):
    return perturb(torch.zeros((), dtype=torch.float64), keys)


def child(keys, number):
    return child_keys(keys, torch.tensor(number))


def test_keys_are_the_splitmix64_stream():
    published = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [key % 2**64 for key in child_keys(torch.tensor(1234567), COUNT[:3]).tolist()] == published


def test_extreme_keys_give_finite_noise():
    assert gumbel_noise(torch.tensor([0, -1, 2**63 - 1, -(2**63)])).isfinite().all()


@pytest.mark.parametrize(
    "keys",
    [ROOTS, root_keys(COUNT, N).flatten(), child_keys(ROOTS[0], COUNT), child(child(ROOTS, 0), 0)],
    ids=["rows of a batch", "consecutive seeds", "siblings", "grandchildren"],
)
def test_noise_is_gumbel(keys):
    assert len(keys.unique()) == N
    assert stats.kstest(gumbel_noise(keys), "gumbel_r").pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(ROOTS, child(ROOTS, 0), id="parent and child"),
        pytest.param(child(ROOTS, 0), child(ROOTS, 1), id="siblings"),
        pytest.param(child(child(ROOTS, 0), 1), child(child(ROOTS, 1), 0), id="swapped paths"),
        pytest.param(ROOTS, root_keys(1, N).flatten(), id="neighbouring seeds"),
        pytest.param(
            *(root_keys(0, N, digests=range(i, i + N)).flatten() for i in (0, N)), id="other inputs"
        ),
        pytest.param(*root_keys(0, 2 * N, digests=[*range(N)] * 2).view(2, N), id="equal inputs"),
        pytest.param(ROOTS[::2], ROOTS[1::2], id="neighbouring rows"),
    ],
)
def test_noise_is_independent(first, second):
    counts, _, _ = np.histogram2d(uniform(first), uniform(second), bins=20, range=[(0, 1), (0, 1)])
    assert stats.chisquare(counts.ravel()).pvalue > SIGNIFICANCE


def test_conditioned_children_are_independent_gumbels():
    log_probs = torch.tensor([0.6, 0.3, 0.1], dtype=torch.float64).log()
    independent = log_probs + gumbel_noise(child_keys(ROOTS[:, None], COUNT[:3]))
    noise = condition_on_maximum(independent, gumbel_noise(ROOTS)) - log_probs
    counts, _ = np.histogramdd(stats.gumbel_r.cdf(noise), bins=6, range=[(0, 1)] * 3)
    assert stats.chisquare(counts.ravel()).pvalue > SIGNIFICANCE


@given(st.lists(st.floats(-1e5, 50), min_size=1, max_size=8), st.floats(-1e5, 50))
def test_conditioning_keeps_the_order_and_meets_the_maximum(values, maximum):
    gumbels = torch.tensor([*sorted(values, reverse=True), -torch.inf], dtype=torch.float64)
    shifted = condition_on_maximum(gumbels, torch.tensor(maximum, dtype=torch.float64))
    assert shifted[0] == maximum
    assert shifted[:-1].isfinite().all()
    assert (shifted.diff() <= 0).all()
    assert shifted[-1] == -torch.inf


@pytest.mark.parametrize(
    ("seed", "message"), [([1, 2, 3], "3 seeds for 2"), (0.5, "integer"), ("7", "integer")]
)
def test_bad_seeds_are_named(seed, message):
    with pytest.raises((ValueError, TypeError), match=message):
        root_keys(seed, 2)
