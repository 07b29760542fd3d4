"""The error of expected BLEU, and the variance of its gradient."""

from collections import defaultdict

import numpy as np
import torch

import sbs_decode
from equal_time.trial import CONTROLLED, DISTINCT, ORDINARY, covered
from sbs_decode.estimators.metrics import sentence_scores


def _settings(trial):
    """The arguments of `sample`, and the references."""
    sources, references = zip(*trial.items, strict=True)
    prompts = [f"translate English to French: {source}" for source in sources]
    inputs = trial.tokenizer(prompts, padding=True, return_tensors="pt")
    return {**inputs, "max_new_tokens": 2 * inputs.input_ids.shape[1] + 10}, references


def run_bleu(trial):
    study, (settings, references) = trial.study, _settings(trial)

    def score(arm, size):
        followed = references if arm == CONTROLLED else None
        samples, texts = trial.draw(arm, size, references=followed, **settings)
        if arm == ORDINARY:
            return sentence_scores(texts, references).values
        return sbs_decode.expected_score(samples, texts, references).value[:, None]

    pool, estimates = [], defaultdict(list)
    for case, values in trial.take_turns(score, (DISTINCT, CONTROLLED)):
        (pool if case[0] == ORDINARY else estimates[case]).append(values)

    more = {"repeats": study.repeats, "references": references}
    (samples, texts), measures = trial.draw(CONTROLLED, study.k, **more, **settings), {}
    for (arm, size), timed in estimates.items():
        method = None if arm == CONTROLLED else "unordered_set"  # naming a method turns the correction off
        further = sbs_decode.expected_score(samples, texts, references, method=method).value
        values = torch.cat([*timed, further.view(len(references), -1)], 1)
        measures[arm, size] = {"bleu": values.mean().item() / 100, "bleu error": values.var(1).mean().item()}
        measures[arm, size]["covered"] = covered(samples)
    pool = torch.cat(pool, 1)
    for n in study.ladders[trial.temperature]:
        measures[ORDINARY, n] = {
            "bleu": pool.mean().item() / 100,
            "bleu error": pool.var(1).mean().item() / n,
        }
    return measures


def run_gradient(trial):
    model, rounds, (settings, references) = trial.model, trial.study.rounds, _settings(trial)

    def backward(arm, size):
        samples, texts = trial.draw(arm, size, **settings)
        rewards = sentence_scores(texts, references).values / 100
        if arm == ORDINARY:
            samples, coefficients = merged(samples, leave_one_out(rewards))
        else:
            coefficients = samples.reinforce_coefficients(rewards)
        (coefficients * sbs_decode.rescore(model, samples, **settings)).sum(1).mean().backward()

    sums, squares = defaultdict(float), defaultdict(float)
    for case, _ in trial.take_turns(backward):
        gradient = torch.cat([weight.grad.flatten() for weight in model.parameters()]).float()
        model.zero_grad()
        squares[case] += _squared_norm(gradient)
        sums[case] += gradient
    measures = {}
    for case, total in sums.items():
        squared_mean = (_squared_norm(total) - squares[case]) / (rounds * (rounds - 1))
        measures[case] = {"gradient error": squares[case] / rounds - squared_mean, "signal": squared_mean}
    return measures


def leave_one_out(rewards):
    """The coefficients of REINFORCE for independent draws, each with the others' mean as its baseline."""
    return (rewards - rewards.mean(1, keepdim=True)) / (rewards.shape[1] - 1)


def merged(samples, coefficients):
    """Equal rows as one with the sum of their coefficients, so that no gradient is computed twice."""
    rows, sums = np.full(coefficients.shape, -1), torch.zeros_like(coefficients)
    for index, tokens in enumerate(samples.tokens.numpy()):
        _, firsts, places = np.unique(tokens, axis=0, return_index=True, return_inverse=True)
        rows[index, : len(firsts)] = firsts
        sums[index].index_add_(0, torch.from_numpy(places), coefficients[index])
    width = (rows >= 0).sum(1).max()
    return samples.take(torch.from_numpy(rows[:, :width])), sums[:, :width]


def _squared_norm(vector):
    # One float32 sum over millions of terms would lose digits.
    return sum(part.square().sum().item() for part in vector.split(2**16))
