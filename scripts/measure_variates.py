"""Measure the control variates for BLEU and chrF on t5-small: their error, their intervals and their time.

python scripts/measure_variates.py {error,intervals,time} FOLDER

FOLDER holds newstest2014.en-fr.en, .en-fr.fr, .en-de.en and .en-de.de.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from measuring import print_table

from sbs_decode import Estimate, expected_score
from sbs_decode.estimators.intervals import Distances, Range
from sbs_decode.experiments.estimation.summary import SMALLEST_ERROR
from sbs_decode.jobs.files import read_aligned
from sbs_decode.jobs.model import Prompt, TextModel
from sbs_decode.samples import Samples

MODEL = "google-t5/t5-small"
LANGUAGES = {"fr": "French", "de": "German"}
DEVELOPMENT_LINES = 1000  # the constants of the estimator were chosen on sentences among these
METRICS = ("bleu", "chrf")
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


def stored(model: TextModel, args: argparse.Namespace, sentence: Sentence, **settings: Any) -> Samples:
    """Independent samples of a sentence, which are decoded once and then read from the store."""
    language, prompt, reference = sentence
    name = "{}-{}-{temperature}-{k}x{repeats}.safetensors".format(language, prompt.line, **settings)
    path = args.store / args.study / name
    if not path.exists():
        settings = {"max_new_tokens": 2 * len(prompt.ids) + 10, "tokenizer": model.tokenizer} | settings
        path.parent.mkdir(parents=True, exist_ok=True)
        replace(model.sample([prompt], seed=0, references=[reference], **settings), trail=None).save(path)
    return Samples.load(path)


def searches(model: TextModel, args: argparse.Namespace) -> Iterator[tuple[Sentence, float, Samples]]:
    pairs = zip(
        *(held_out(model, args.folder, each, args.sentences, args.start) for each in LANGUAGES), strict=True
    )
    for sentence, temperature in product(chain.from_iterable(pairs), args.temperatures):
        settings = {"k": args.k, "temperature": temperature, "repeats": args.repeats or 64}
        yield sentence, temperature, stored(model, args, sentence, **settings)


class Case(NamedTuple):
    """Estimates from independent samples of one sentence."""

    language: str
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


def study_error(args: argparse.Namespace) -> None:
    model = TextModel.load(MODEL, dtype=torch.bfloat16)
    cases = defaultdict(list)
    for (language, _, reference), temperature, samples in searches(model, args):
        texts = samples.texts(model.tokenizer)
        for metric in METRICS:
            found = [
                expected_score(samples, texts, [reference], metric, method=method)
                for method in (None, "unordered_set", "normalized")
            ]
            cases[metric, temperature].append(Case(language, torch.stack([each.value for each in found])))

    torch.manual_seed(0)
    show([{"Metric": key[0], "Temperature": key[1]} | error_cells(cases[key]) for key in sorted(cases)])


def resampled_means(estimates: list[Estimate], sentences: torch.Tensor) -> tuple[Estimate, torch.Tensor]:
    """Means over each column of `sentences`, from one sample of each. The other samples give their truths."""
    joined, repeats = Estimate.cat(estimates), len(estimates[0].value)
    picks = sentences * repeats + torch.randint(repeats, sentences.shape)
    kinds = {"bounds": Range, "distances": Distances}
    fields = {name: kind(*(each[picks] for each in getattr(joined, name))) for name, kind in kinds.items()}
    mean = replace(joined, value=joined.value[picks], stderr=joined.stderr[picks], **fields).mean()
    totals = joined.value.view(-1, repeats).sum(1)[sentences].mean(0)
    return mean, (totals - mean.value) / (repeats - 1)


def interval_cell(estimates: list[Estimate], count: int) -> str:
    """Coverage, and the median width in points and over the ideal, of means over `count` sentences."""
    sentences = torch.rand(len(estimates), RESAMPLES).argsort(0)[:count]
    mean, truth = resampled_means(estimates, sentences)
    ideal = 3.92 * torch.stack([each.value.var() for each in estimates])[sentences].sum(0).sqrt() / count
    low, high = mean.interval
    coverage = ((low <= truth) & (truth <= high)).double().mean()
    return f"{coverage:.1%}, {(high - low).median():.2f} ({((high - low) / ideal).median():.2f}x)"


def study_intervals(args: argparse.Namespace) -> None:
    def scores(samples: Samples, reference: str) -> list[Estimate]:
        texts = samples.texts(model.tokenizer)
        return [expected_score(samples, texts, [reference], metric) for metric in METRICS]

    torch.manual_seed(0)
    model, rows = TextModel.load(MODEL), []
    sources, references = read_aligned([str(args.folder / f"newstest2014.en-fr.{x}") for x in ("en", "fr")])
    lines = range(args.first_line, len(sources) + 1, args.step)[:100]
    prompts = model.encode(
        [sources[line - 1] for line in lines], "translate English to French: ", lines=lines
    )
    sentences = [Sentence("fr", prompt, references[prompt.line - 1]) for prompt in prompts]
    for temperature in args.temperatures:
        settings = {"k": args.k, "temperature": temperature, "repeats": args.repeats or 8}
        found = [scores(stored(model, args, each, **settings), each.reference) for each in sentences]
        for metric, estimates in zip(METRICS, zip(*found, strict=True), strict=True):
            squares = sum(each.stderr.square().mean() for each in estimates)
            variance = sum(each.value.var() for each in estimates)
            rows.append(
                {"Metric": metric, "Temperature": temperature}
                | {f"Mean of {count}": interval_cell([*estimates], count) for count in (1, 10, 30, 100)}
                | {"stderr² over the variance": f"{squares / variance:.2f}"}
            )
    show(sorted(rows, key=lambda row: row["Metric"]))

    model = TextModel.load("google/flan-t5-small")
    [prompt] = model.encode(["Answer the question: How many legs does a dog have?"], "", lines=[1])
    settings = {"k": 20, "temperature": 1.0, "repeats": 200, "max_new_tokens": 8}
    found = scores(stored(model, args, Sentence("legs", prompt, "four"), **settings), "four")
    cells = [interval_cell([estimate], 1) for estimate in found]
    print_table(["Question", *METRICS], [["flan-t5-small", *cells]])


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
        for metric in METRICS:
            expected_score(samples, texts, references, metric)
        times[followed is not None].append((searched - start, time.process_time() - searched))
    (search, scoring), (recording, correcting) = (np.median(each, 0) for each in times.values())
    print(f"search {search:.2f} s, and {recording / search:.3f} times that with the references")
    print(f"both metrics {scoring / search:.1%} of the search, and {correcting / search:.1%} when corrected")


if __name__ == "__main__":
    studies = {"error": study_error, "intervals": study_intervals, "time": study_time}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--store", type=Path, default=Path("runs/variates"), help="for the searches")
    parser.add_argument("--sentences", type=int, default=16, help="of each language pair, up to 20")
    parser.add_argument(
        "--start", type=int, default=8, help="among the fitting sentences, to get another set"
    )
    parser.add_argument("--temperatures", type=float, nargs="+", default=[0.1, 0.2, 0.5, 1.0])
    parser.add_argument("-k", type=int, default=10)
    parser.add_argument("--repeats", type=int, help="by default 64, or 8 for the intervals")
    parser.add_argument("--first-line", type=int, default=1, help="of the 100 sentences for the intervals")
    parser.add_argument("--step", type=int, default=1, help="between those lines")
    arguments = parser.parse_args()
    studies[arguments.study](arguments)
