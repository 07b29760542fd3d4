"""The search in rounds, against enumeration."""

import math
import random
import threading
import time
from collections import defaultdict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest
from toy_engine import ToyEngine
from toys import (
    SIGNIFICANCE,
    assert_follows,
    drawn,
    markov_distribution,
    ordered_pair_distribution,
    random_logits,
)

from sbs_decode import Samples
from sbs_decode.errors import EngineError, UnfinishedError
from sbs_decode.search.distinct import Selection
from sbs_decode.strategies.rounds import sample_in_rounds, trie
from sbs_decode.strategies.rounds.batch import Batch
from sbs_decode.strategies.rounds.rows import as_samples
from sbs_decode.strategies.rounds.search import MASS_TOLERANCE, Search

LOGITS = random_logits(4, seed=3)
LENGTH = 3


def searched(engine, k, count, earlier=None):
    """`count` independent samples, without the threads."""
    searches = [Search(0, key, earlier and earlier.select(key)) for key in range(count)]
    for search in searches:
        engine.run(search.grow(k))
    return Samples.cat([as_samples(search, k) for search in searches])


def assert_pairs_follow(samples, distribution):
    assert_follows([tuple(rows[:2]) for rows in drawn(samples)], ordered_pair_distribution(distribution))


def assert_unbiased(samples, distribution):
    """Each sequence's weight has its probability as its mean."""
    for method in ("unordered_set", "importance"):
        weights = defaultdict(lambda: torch.zeros(len(samples.valid), dtype=torch.float64))
        for search, (rows, own) in enumerate(
            zip(drawn(samples), samples.weights(method).tolist(), strict=True)
        ):
            for row, weight in zip(rows, own, strict=False):
                weights[row][search] = weight
        common = [row for row in distribution if weights[row].count_nonzero() >= 50]
        assert len(common) > 3
        for row in common:
            error = weights[row].mean() - math.exp(distribution[row])
            assert abs(error) <= 4 * weights[row].std() / len(samples.valid) ** 0.5 + 1e-5 * math.exp(
                distribution[row]
            )


def assert_each_draw_is_from_what_was_left(samples, distribution):
    """At every place, a draw's randomised quantile among the sequences left is uniform, and the wait for it
    is exponential at the rate of their mass. So is the wait for the threshold."""
    generator, ranked = random.Random(0), sorted(distribution, key=distribution.get)
    times = torch.cat([samples.gumbels, samples.threshold[:, None]], 1).neg().exp()
    waits = times.diff(prepend=torch.zeros_like(times[:, :1])).tolist()
    quantiles, scaled = defaultdict(list), defaultdict(list)
    for rows, own_waits in zip(drawn(samples), waits, strict=True):
        left = {row: math.exp(distribution[row]) for row in ranked}
        for place, wait in enumerate(own_waits):
            total = sum(left.values())
            scaled[place].append(wait * total)
            if place < len(rows):
                below = sum([*left.values()][: [*left].index(rows[place])])
                quantiles[place].append((below + generator.random() * left.pop(rows[place])) / total)
    pvalues = [kstest(each, "uniform").pvalue for each in quantiles.values()]
    pvalues += [kstest(each, "expon").pvalue for each in scaled.values()]
    assert min(pvalues) > SIGNIFICANCE / len(pvalues)


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "listed"), [(1.0, 2), (0.3, 0), (0.3, 1), (0.4, 4)])
def test_samples_follow_the_distribution(temperature, listed):
    distribution = markov_distribution(LOGITS, LENGTH, temperature)
    samples = searched(ToyEngine(LOGITS, LENGTH, temperature, listed), 5, 2000)
    assert_pairs_follow(samples, distribution)
    assert_each_draw_is_from_what_was_left(samples, distribution)
    assert_unbiased(samples, distribution)


def test_what_is_left_may_be_far_below_the_rounding_of_float32():
    distribution = markov_distribution(4 * LOGITS, LENGTH, 0.1)
    samples = searched(ToyEngine(4 * LOGITS, LENGTH, 0.1, listed=1, dtype=torch.float32), 8, 1000)
    assert samples.log_unsampled_mass.max() < math.log(1e-10)
    assert_each_draw_is_from_what_was_left(samples, distribution)


def test_loose_bounds_on_a_mass_leave_the_draws_exact(monkeypatch):
    monkeypatch.setattr(trie, "_LOG_ROUNDING", math.log(0.2))
    samples = searched(ToyEngine(LOGITS, LENGTH, 0.3, listed=1), 4, 1500)
    assert_each_draw_is_from_what_was_left(samples, markov_distribution(LOGITS, LENGTH, 0.3))


def test_a_head_can_be_extended():
    engine, distribution = ToyEngine(LOGITS, LENGTH, 0.4), markov_distribution(LOGITS, LENGTH, 0.4)
    head = searched(engine, 3, 1500).head(1)
    used = {request.seed for request in engine.requests}
    engine.requests.clear()
    longer = searched(engine, 5, 1500, earlier=head)
    assert used.isdisjoint(request.seed for request in engine.requests)
    assert [rows[:1] for rows in drawn(longer)] == drawn(head)
    assert torch.allclose(longer.head(1).log_unsampled_mass, head.log_unsampled_mass, 0, MASS_TOLERANCE)
    assert_pairs_follow(longer, distribution)
    assert_each_draw_is_from_what_was_left(longer, distribution)
    assert_unbiased(longer, distribution)


@given(
    st.integers(0, 1000),
    st.integers(1, 45),
    st.sampled_from([0.02, 0.2, 1, 5]),
    st.integers(0, 5),
    st.booleans(),
)
def test_a_sample_accounts_for_every_sequence(seed, k, temperature, listed, is_masked):
    logits = random_logits(4, seed)
    if is_masked:
        logits[logits < logits.median(1, keepdim=True).values] = -math.inf
    distribution = markov_distribution(logits, LENGTH, temperature)
    engine = ToyEngine(logits, LENGTH, temperature, listed, torch.float32)
    first = sample_in_rounds(engine, k, seed=seed)
    for samples in (first, Batch(engine, [seed], [k + 3], earlier=first).run()):
        [rows] = drawn(samples)
        assert len(set(rows)) == len(rows) == min(samples.valid.shape[1], len(distribution))
        assert samples.log_probs[samples.valid].tolist() == pytest.approx(
            [distribution[row] for row in rows], abs=1e-3
        )
        assert samples.truncated[samples.valid].tolist() == [row[-1] != 1 for row in rows]
        left = trie.log_sum([distribution[row] for row in distribution.keys() - set(rows)])
        assert samples.log_unsampled_mass.item() == pytest.approx(left, abs=2 * MASS_TOLERANCE)
        gumbels = [*samples.gumbels[0].tolist(), samples.threshold.item()]
        assert gumbels == sorted(gumbels, reverse=True)
        assert (gumbels[-1] == -math.inf) == (len(rows) == len(distribution))


def test_without_repeats_one_plain_request_is_all():
    engine = ToyEngine(torch.zeros(51, 50).index_fill(1, torch.tensor(1), -math.inf), 8)
    sample_in_rounds(engine, 16, seed=0)
    assert [(each.prefix, each.banned, each.n) for each in engine.requests] == [((), {}, 16)]


def test_a_flat_distribution_is_extended_in_few_rounds():
    engine = ToyEngine(torch.zeros(51, 50).index_fill(1, torch.tensor(1), -math.inf), 8)
    first = searched(engine, 2, 1)
    search = Search(0, 0, first)
    rounds = engine.run(search.grow(100))
    assert len(rounds) <= 2
    assert sum(rounds) <= 100


def assert_same(samples, expected):
    assert all(torch.equal(samples[name], expected[name]) for name in ("tokens", "gumbels", "threshold"))


def test_late_replies_and_failures_change_nothing():
    engine, chance = ToyEngine(LOGITS, LENGTH, 0.4), random.Random(0)
    expected = sample_in_rounds(engine, 4, 600, seed=0, concurrency=1)

    def unreliable(request):
        """Long outputs come back later, and fail more often."""
        draws = engine(request)
        length = max((len(draw.tokens) for draw in draws), default=0)
        time.sleep(1e-3 * chance.random() * length)
        if chance.random() < 0.01 * length:
            raise EngineError("lost")
        return draws

    def run():
        return sample_in_rounds(unreliable, 4, 600, seed=0, concurrency=16)

    failures, samples = 0, None
    while samples is None:
        try:
            samples = run()
        except UnfinishedError as error:
            if error.finished:
                assert_same(error.samples, expected.select(error.finished))
            failures, run = failures + 1, error.resume
    assert failures > 5
    assert_same(samples, expected)
    assert_pairs_follow(samples, markov_distribution(LOGITS, LENGTH, 0.4))
    assert_unbiased(samples, markov_distribution(LOGITS, LENGTH, 0.4))


def test_a_slow_input_holds_up_nobody_and_requests_are_bounded():
    engine, others_done = ToyEngine(LOGITS, LENGTH, 0.2), threading.Event()
    sample_in_rounds(engine, 6, 30, seed=0)
    expected = sum(request.input > 0 for request in engine.requests)
    in_flight, peaks, answered = [], [], []

    def slow_for_the_first(request):
        in_flight.append(request)
        peaks.append(len(in_flight))
        assert request.input > 0 or others_done.wait(20)
        time.sleep(1e-4)
        answered.append(request)
        if len(answered) >= expected:
            others_done.set()
        in_flight.remove(request)
        return engine(request)

    assert sample_in_rounds(slow_for_the_first, 6, 30, seed=0, concurrency=4).valid.all()
    assert 1 < max(peaks) <= 4


def test_a_fault_of_the_engine_is_raised_as_it_is():
    with pytest.raises(ZeroDivisionError):
        sample_in_rounds(lambda request: 1 / 0, 2, 3)


def spelled(index, tokens):
    return "".join(map(str, tokens))


def by_first_token(engine, k, count, earlier=None):
    selection = Selection(lambda text: text[0], lambda index, text: text[-1] != "3")
    batch = Batch(engine, range(count), [k] * count, 4, earlier=earlier, selection=selection, text=spelled)
    return batch.run()


@pytest.mark.slow
@pytest.mark.parametrize("is_extended", [False, True])
def test_keys_follow_their_distribution(is_extended):
    logits = random_logits(4, seed=1, scale=0.5)
    logits[-1, 0] += 2
    engine, distribution, count = ToyEngine(logits, 2), markov_distribution(logits, 2), 500
    draws = by_first_token(engine, 2, count, by_first_token(engine, 1, count) if is_extended else None)
    masses = defaultdict(float)
    for row, log_prob in distribution.items():
        masses[row[0]] += math.exp(log_prob) * (row[-1] != 3)
    key_distribution = {key: math.log(mass / sum(masses.values())) for key, mass in masses.items()}
    assert_follows(
        [(a[0], b[0]) for a, b in drawn(draws.by_key())], ordered_pair_distribution(key_distribution)
    )
    # The order of the draws shows whether the first key got a second chance.
    assert_pairs_follow(draws, distribution)
    assert_unbiased(draws, distribution)


def test_a_verifier_runs_in_the_callers_thread_once_per_text_and_input():
    calls = []

    def accept(index, text):
        calls.append((index, text, threading.current_thread()))
        return len(text) % 2 == index

    selection = Selection(accept=accept)
    draws = Batch(
        ToyEngine(LOGITS, LENGTH), range(4), [2] * 4, repeats=2, selection=selection, text=spelled
    ).run()
    assert len(set(calls)) == len(calls)
    assert {thread for *_, thread in calls} == {threading.current_thread()}
    assert (draws.by_key().lengths % 2).tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
