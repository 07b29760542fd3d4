"""Measure the control variates for BLEU and chrF on t5-small: their error, their intervals and their time.

python scripts/measure_variates.py {error,time} FOLDER

FOLDER holds newstest2014.en-fr.en, .en-fr.fr, .en-de.en and .en-de.de.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measuring import print_table
from scipy.stats import binom, t

from sbs_decode import Estimate, expected_score
from sbs_decode.estimators.intervals import Distances, Range
from sbs_decode.experiments.estimation.summary import SMALLEST_ERROR
from sbs_decode.samples import Samples
from sbs_decode.text.files import read_aligned
from sbs_decode.text.model import Prompt, TextModel

MODEL = "google-t5/t5-small"
LANGUAGES = {"fr": "French", "de": "German"}
DEVELOPMENT_LINES = 1000  # the constants of the estimator were chosen on sentences among these
WORDS = range(12, 29)
MOST_SENTENCES, RESAMPLES = 20, 2000


class Sentence(NamedTuple):
    language: str
    prompt: Prompt
    reference: str


def held_out(model: TextModel, folder: Path, language: str, count: int, start: int) -> list[Sentence]:
    """The first of 20 sentences at even steps through those of ordinary length."""
    paths = [str(folder / f"newstest2014.en-{language}.{side}") for side in ("en", language)]
    sources, references = read_aligned(paths)
    fitting = [row for row in range(DEVELOPMENT_LINES, len(sources)) if len(sources[row].split()) in WORDS]
    rows = fitting[start :: len(fitting) // MOST_SENTENCES][:count]
    prefix = f"translate English to {LANGUAGES[language]}: "
    prompts = model.encode([sources[row] for row in rows], prefix, lines=[row + 1 for row in rows])
    return [Sentence(language, prompt, references[prompt.line - 1]) for prompt in prompts]


def searches(model: TextModel, args: argparse.Namespace) -> Iterator[tuple[Sentence, float, Samples]]:
    """Independent samples of each sentence at each temperature, which are decoded once and then stored."""
    args.store.mkdir(parents=True, exist_ok=True)
    pairs = zip(
        *(held_out(model, args.folder, each, args.sentences, args.start) for each in LANGUAGES), strict=True
    )
    for sentence in chain.from_iterable(pairs):
        language, prompt, reference = sentence
        for temperature in args.temperatures:
            path = args.store / f"{language}-{prompt.line}-{temperature}-{args.k}.safetensors"
            if not path.exists():
                settings = {"temperature": temperature, "repeats": args.repeats, "tokenizer": model.tokenizer}
                limit = 2 * len(prompt.ids) + 10
                samples = model.sample([prompt], args.k, 0, limit, references=[reference], **settings)
                replace(samples, trail=None).save(path)
            yield sentence, temperature, Samples.load(path)


class Case(NamedTuple):
    """Estimates from independent samples of one sentence."""

    language: str
    ours: Estimate
    values: torch.Tensor
    """`[3, repeats]`: ours, the plain ones and the paper's."""


def squared_errors(values: torch.Tensor) -> torch.Tensor:
    """For our, the plain and the paper's estimates `[3, ..., repeats]`. Only the last has a bias."""
    gaps = values[2] - values[0]
    errors = values.var(-1)
    errors[2] += gaps.mean(-1).square() - gaps.var(-1) / values.shape[-1]
    return errors.clamp(min=0)


def error_cells(cases: list[Case]) -> dict[str, str]:
    values = torch.stack([case.values for case in cases], 1)
    ours, plain, paper = squared_errors(values)
    sentences, repeats = (torch.randint(size, (RESAMPLES, size)) for size in values.shape[1:])
    low, high = np.quantile(paper[sentences].sum(1) / ours[sentences].sum(1), [0.025, 0.975])
    is_noisy = ours > SMALLEST_ERROR
    gains, resampled = (paper / ours)[is_noisy], squared_errors(values[:, is_noisy][..., repeats])
    pairs = {name: [case.language == code for case in cases] for code, name in LANGUAGES.items()}
    shifts = values[1] - values[0]
    return {
        "`normalized`": f"{paper.mean():.3g}",
        "`unordered_set`": f"{plain.mean():.3g}",
        "Corrected": f"{ours.mean():.3g}",
        "Gain (95% interval)": f"{paper.sum() / ours.sum():.2f} ({low:.2f} to {high:.2f})",
        **{name: f"{paper[pair].sum() / ours[pair].sum():.2f}" for name, pair in pairs.items()},
        "Median": f"{np.median(gains):.2f}",
        "Lowest": f"{gains.min():.2f}",
        "Worse by 1.5x": str(int(((resampled[2] / resampled[0]).nanquantile(0.975, 1) < 1 / 1.5).sum())),
        "z of the shift": f"{shifts.sum() / (shifts.var(1).sum() * shifts.shape[1]).sqrt():.1f}",
    }


def covers(interval: Range, truth: torch.Tensor) -> torch.Tensor:
    return (interval.low - 1e-9 <= truth) & (truth <= interval.high + 1e-9)


def coverage_cells(estimates: list[Estimate], intervals: list[Range]) -> dict[str, str]:
    """For single sentences. A sample's truth is the mean of the other samples' estimates."""
    values = torch.stack([each.value for each in estimates])
    repeats, interval = values.shape[1], Range(*map(torch.stack, zip(*intervals, strict=True)))
    hits = covers(interval, (values.sum(1, keepdim=True) - values) / (repeats - 1)).sum(1)
    widths = (interval.high - interval.low).mean(1)
    return {
        "coverage": f"{hits.sum() / values.numel():.1%} ({hits.min() / repeats:.0%})",
        "below 90%": str((binom.cdf(hits, repeats, 0.9) < 0.05).sum()),
        "width": f"{np.median(widths):.3g} ({np.median(widths / (3.92 * values.std(1))):.2f}x)",
    }


def noisy(cases: Iterable[Case]) -> list[Estimate]:
    return [case.ours for case in cases if case.ours.value.var() > SMALLEST_ERROR]


def interval_cells(cases: list[Case], k: int) -> dict[str, str]:
    estimates, quantile = noisy(cases), t.ppf(0.975, k - 1)
    kinds = {
        "Default": [each.interval for each in estimates],
        "General": [replace(each, allowance=None).interval for each in estimates],
        "Student's": [
            Range(*(each.value + sign * quantile * each.stderr for sign in (-1, 1))) for each in estimates
        ],
    }
    ratio = sum(each.stderr.square().mean() for each in estimates) / sum(
        each.value.var() for each in estimates
    )
    return {"stderr² over the variance": f"{ratio:.2f}"} | {
        f"{kind} {name}": cell
        for kind, intervals in kinds.items()
        for name, cell in coverage_cells(estimates, intervals).items()
    }


def scaled_cells(estimates: list[Estimate], scale: float) -> dict[str, str]:
    scaled = [replace(each, allowance=Range(*(scale * end for end in each.allowance))) for each in estimates]
    return coverage_cells(estimates, [each.interval for each in scaled])


def resampled_means(cases: list[Case], sentences: torch.Tensor) -> tuple[Estimate, torch.Tensor]:
    """Means over each column of `sentences`, with a random sample of each sentence, and their truths."""
    joined, repeats = Estimate.cat([case.ours for case in cases]), len(cases[0].ours.value)
    picks = sentences * repeats + torch.randint(repeats, sentences.shape)
    kinds = {"bounds": Range, "distances": Distances, "allowance": Range}
    fields = {name: kind(*(each[picks] for each in getattr(joined, name))) for name, kind in kinds.items()}
    mean = replace(joined, value=joined.value[picks], stderr=joined.stderr[picks], **fields).mean()
    return mean, joined.value.view(-1, repeats).mean(1)[sentences].mean(0)


def mean_cells(cases: list[Case], rivals: list[Case]) -> dict[str, str]:
    """For means over some sentences, and for their difference from the means of `rivals`."""
    cells = {}
    for count in (4, len(cases)):
        sentences = torch.rand(len(cases), RESAMPLES).argsort(0)[:count]
        (mean, truth), (rival, rivals_truth) = (resampled_means(each, sentences) for each in (cases, rivals))
        for name, estimate, expected in [
            ("Mean", mean, truth),
            ("General mean", replace(mean, allowance=None), truth),
            ("Difference", mean - rival, truth - rivals_truth),
        ]:
            low, high = estimate.interval
            ratio = (high - low).square().mean().sqrt() / (3.92 * (estimate.value - expected).std())
            cells[f"{name} of {count}"] = (
                f"{covers(estimate.interval, expected).double().mean():.1%} ({ratio:.2f}x)"
            )
    return cells


def study_error(args: argparse.Namespace) -> None:
    model = TextModel.load(MODEL, dtype=torch.bfloat16)
    cases = defaultdict(list)
    for (language, _, reference), temperature, samples in searches(model, args):
        texts = samples.texts(model.tokenizer)
        for metric in ("bleu", "chrf"):
            found = [
                expected_score(samples, texts, [reference], metric, method=method)
                for method in (None, "unordered_set", "normalized")
            ]
            cases[metric, temperature].append(
                Case(language, found[0], torch.stack([each.value for each in found]))
            )

    torch.manual_seed(0)
    for cells in (
        lambda metric, temperature: error_cells(cases[metric, temperature]),
        lambda metric, temperature: interval_cells(cases[metric, temperature], args.k),
        lambda metric, temperature: mean_cells(
            cases[metric, temperature], cases[metric, args.temperatures[-2]]
        ),
    ):
        show([{"Metric": key[0], "Temperature": key[1]} | cells(*key) for key in sorted(cases)])
    rows = []
    for metric, scale in product(("bleu", "chrf"), (0, 0.25, 0.5, 0.75, 1)):
        estimates = noisy(chain.from_iterable(cases[metric, each] for each in args.temperatures))
        rows.append(
            {"Metric": metric, "Cases": len(estimates), "Allowance": scale} | scaled_cells(estimates, scale)
        )
    show(rows)


def show(rows: list[dict[str, object]]) -> None:
    print_table([*rows[0]], [row.values() for row in rows])


def study_time(args: argparse.Namespace) -> None:
    """One batch of `sbs-decode evaluate`, with and without the references, in turns."""
    torch.set_num_threads(1)
    model = TextModel.load(MODEL)
    _, prompts, references = zip(*held_out(model, args.folder, "fr", 8, args.start), strict=True)
    times = defaultdict(list)
    for _, followed in product(range(5), (None, references)):
        start = time.process_time()
        samples = model.sample(
            prompts, args.k, 0, temperature=0.5, references=followed, tokenizer=model.tokenizer
        )
        searched = time.process_time()
        texts = samples.texts(model.tokenizer)
        for metric in ("bleu", "chrf"):
            expected_score(samples, texts, references, metric)
        times[followed is not None].append((searched - start, time.process_time() - searched))
    (search, scoring), (recording, correcting) = (np.median(each, 0) for each in times.values())
    print(f"search {search:.2f} s, and {recording / search:.3f} times that with the references")
    print(f"both metrics {scoring / search:.1%} of the search, and {correcting / search:.1%} when corrected")


if __name__ == "__main__":
    studies = {"error": study_error, "time": study_time}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", type=Path, default=Path("runs/variates"), help="for the searches")
    parser.add_argument("--sentences", type=int, default=16, help="of each language pair, up to 20")
    parser.add_argument(
        "--start", type=int, default=8, help="among the fitting sentences, to get another set"
    )
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.1, 0.2, 0.5, 1.0])
    parser.add_argument("-k", type=int, default=10, help="at least 10")
    parser.add_argument("--repeats", type=int, default=64)
    arguments = parser.parse_args()
    studies[arguments.study](arguments)
