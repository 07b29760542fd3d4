"""The error of accuracy and pass@4, and how often a vote or any candidate is right."""

from collections import Counter, defaultdict
from functools import cache
from math import comb

import numpy as np

from equal_time.questions import last_number
from equal_time.trial import DISTINCT, ORDINARY, covered

PASS_AT, VOTES = 4, 200


def run(trial, **settings):
    study, (prompts, truths) = trial.study, zip(*trial.items, strict=True)

    def read(texts):
        number = cache(last_number)
        return [[*map(number, row)] for row in texts]

    def answer(arm, size):
        samples, texts = trial.draw(arm, size, [*prompts], **settings)
        answers = read(texts)
        return samples, answers, None if arm == ORDINARY else weighted_results(samples, answers, truths)

    pools, results, facts = [[] for _ in prompts], [], defaultdict(list)
    for (arm, size), (samples, answers, found) in trial.take_turns(answer):
        facts[arm, size].append([samples.lengths.double().mean(), samples.truncated.double().mean()])
        if arm == ORDINARY:
            for pool, row in zip(pools, answers, strict=True):
                pool += row
        else:
            results.append(found[:, :, None])

    samples, texts = trial.draw(DISTINCT, study.k, [*prompts], repeats=study.repeats, **settings)
    further = weighted_results(samples, read(texts), np.repeat(truths, study.repeats))
    found = np.concatenate([*results, further.reshape(len(further), len(prompts), -1)], 2)
    own = _named(*found.mean((1, 2)), *found[:2].var(2, ddof=1).mean(1))
    measures = {(DISTINCT, study.k): own | {"covered": covered(samples)}}
    rng = np.random.default_rng(trial.rng.getrandbits(63))
    for size in study.ladders[trial.temperature]:
        found = [pooled_results(*each, size, rng) for each in zip(pools, truths, strict=True)]
        measures[ORDINARY, size] = _named(*np.mean(found, 0))
    for case, rounds in facts.items():
        measures[case] |= dict(zip(["tokens", "cut off"], np.mean(rounds, 0), strict=True))
    return measures


def weighted_results(samples, answers, truths):
    """`[4, B]`: the estimates of accuracy and pass@4, and whether the vote and any row are right."""
    correct = [[answer == truth for answer in row] for row, truth in zip(answers, truths, strict=True)]
    votes = [vote == truth for vote, truth in zip(samples.vote(answers), truths, strict=True)]
    estimates = samples.estimate(correct), samples.pass_at(correct, PASS_AT)
    return np.array([*(each.value.numpy() for each in estimates), votes, [*map(any, correct)]])


def pooled_results(pool, truth, n, rng):
    """The means of those four for n ordinary draws and the variances of the first two, from n or more."""
    total, wrong = len(pool), sum(answer != truth for answer in pool)
    orders = (rng.choice(total, n, replace=False) for _ in range(VOTES))
    tallies = (Counter(pool[i] for i in order if pool[i] is not None) for order in orders)
    vote = np.mean([max(tally, key=tally.get, default=None) == truth for tally in tallies])
    passes = [1 - _all_wrong(wrong, total, m) for m in (1, PASS_AT, n)]
    return *passes[:2], vote, passes[2], *(pass_variance(wrong, total, n, m) for m in (1, PASS_AT))


def pass_variance(wrong, total, n, m):
    """An unbiased estimate of the variance of the usual pass@m from n draws, given `total` of them.

    The mean square is that over the pool's n-subsets. The squared mean is the chance that 2m draws are wrong.
    """
    subsets = comb(total, n)
    chances = (comb(wrong, some) * comb(total - wrong, n - some) / subsets for some in range(n + 1))
    mean_square = sum(chance * _all_wrong(some, n, m) ** 2 for some, chance in enumerate(chances))
    return mean_square - _all_wrong(wrong, total, 2 * m)


def _all_wrong(wrong, total, m):
    return comb(wrong, m) / comb(total, m)


def _named(*values):
    names = ["accuracy", "pass", "vote", "any", "accuracy error", "pass error"]
    return dict(zip(names, values, strict=True))
