import sys
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import stats
from toys import assert_follows, drawn, model_distribution, tiny_llama, tiny_t5

import sbs_decode

sys.path.append(str(Path(__file__).parents[1] / "scripts"))
import measure_equal_time
from equal_time.answers import pass_variance
from equal_time.report import RATIOS, SHARES, Comparison, jackknife
from equal_time.translation import leave_one_out, merged
from equal_time.trial import LOW, ordinary_search
from measuring import SMOLLM, T5


def ordinary(model, inputs, n):
    prompts = torch.full((inputs, 1), 2)
    return sbs_decode.sample(
        model, prompts, k=n, seed=[*range(inputs)], strategy=ordinary_search, max_new_tokens=2
    )


def test_ordinary_draws_are_independent_and_follow_the_model():
    model = tiny_llama(3)
    log_probs = model_distribution(model, [2], 2)
    pairs = {(a, b): np.exp(log_probs[a] + log_probs[b]) for a, b in product(log_probs, repeat=2)}
    assert_follows([*map(tuple, drawn(ordinary(model, 3000, 2)))], pairs)


def test_merging_equal_rows_keeps_the_loss():
    samples = ordinary(tiny_llama(3), 4, 12)
    coefficients = torch.linspace(-1, 2, 48, dtype=torch.float64).view(4, 12)
    fewer, sums = merged(samples, coefficients)
    assert fewer.valid.sum(1).tolist() == [len(set(rows)) for rows in drawn(samples)]
    expected = (coefficients * samples.log_probs).sum(1)
    torch.testing.assert_close((sums * fewer.log_probs.where(fewer.valid, 0)).sum(1), expected)


def test_the_baseline_leaves_the_gradient_unbiased():
    # The reward is a coin's toss, whose expectation has the slope p(1 - p) in the logit.
    p, tosses = 0.3, torch.tensor([*product([0.0, 1.0], repeat=3)])
    chances = (p * tosses + (1 - p) * (1 - tosses)).prod(1)
    assert chances @ (leave_one_out(tosses) * (tosses - p)).sum(1) == pytest.approx(p * (1 - p))


def test_the_variance_of_pass_at_is_estimated_without_bias():
    found = stats.binom(9, 0.7).pmf(range(10)) @ [pass_variance(wrong, 9, 3, 2) for wrong in range(10)]
    chances, failures = stats.binom(3, 0.7).pmf(range(4)), np.array([0, 0, 1 / 3, 1])
    assert found == pytest.approx(chances @ failures**2 - (chances @ failures) ** 2)


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.array([1.0, 4, 2, 8])
    assert jackknife(float, values)[1:] == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


@pytest.mark.parametrize(("seconds", "at_equal_time"), [(3, 5), (9, np.nan)])
def test_the_gain_is_read_at_equal_time_and_never_beyond_the_ladder(seconds, at_equal_time):
    cases = [("distinct", 8, seconds, 0.01), *(("ordinary", n, 1 + n / 10, 1 / n) for n in (4, 16, 64))]
    keys = "batch", "arm", "size", "seconds", "accuracy error"
    rows = [dict(zip(keys, (batch, *case), strict=True)) for batch in range(3) for case in cases]
    comparison = Comparison(rows, RATIOS[1])
    assert comparison.gain()[0] == pytest.approx(at_equal_time, nan_ok=True)
    assert comparison.gain(8)[0] == pytest.approx(12.5)


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # so few draws may have no variance
def test_the_script_prints_every_task_and_resumes(tmp_path, monkeypatch, capsys):
    small = {
        "batches": 2,
        "batch_size": 1,
        "k": 4,
        "ladders": {LOW: (4, 5)},
        "rounds": 2,
        "repeats": 2,
    }
    studies = {name: replace(study, **small) for name, study in measure_equal_time.STUDIES.items()}
    studies["reasoning"] = studies["short"]  # without the long outputs
    monkeypatch.setattr(measure_equal_time, "STUDIES", studies)
    models = {T5: tiny_t5(32100), SMOLLM: tiny_llama(49152)}
    monkeypatch.setattr(measure_equal_time, "load", lambda name, *_: models[name])
    monkeypatch.setattr("equal_time.names.MAX_DRAWS", 8)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr("measure_equal_time.gc", Mock())
    monkeypatch.setattr("equal_time.trial.gc", Mock())
    (text := tmp_path / "text").write_text("It is a very good day for a walk today.\n" * 2)
    monkeypatch.setattr(sys, "argv", ["script", str(text), str(text), "--output", str(tmp_path)])
    measure_equal_time.main()
    first = capsys.readouterr().out
    assert all(f"| {line.label} | {line.study} |" in first for line in RATIOS + SHARES)
    measure_equal_time.main()
    assert capsys.readouterr() == (first, "")
    measure_equal_time.warm.cache_clear()
