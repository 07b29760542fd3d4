"""Measure the control variates for BLEU and chrF on t5-small: their error, their intervals and their time.

python scripts/measure_variates.py {error,time} FOLDER

FOLDER holds newstest2014.en-fr.en, .en-fr.fr, .en-de.en and .en-de.de.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from measuring import print_table
from scipy.stats import t

from sbs_decode import expected_score
from sbs_decode.experiments.data import spread
from sbs_decode.experiments.estimation.summary import SMALLEST_ERROR
from sbs_decode.samples import Samples
from sbs_decode.text.files import read_aligned
from sbs_decode.text.model import Prompt, TextModel

MODEL = "google-t5/t5-small"
LANGUAGES = {"fr": "French", "de": "German"}
DEVELOPMENT_LINES = 1000  # the constants of the estimator were chosen on sentences among these
WORDS = range(12, 29)
TEMPERATURES = (0.1, 0.2, 0.5, 1.0)
K, REPEATS, MOST_SENTENCES = 10, 32, 30


class Sentence(NamedTuple):
    language: str
    prompt: Prompt
    reference: str


def held_out(model: TextModel, folder: Path, language: str, count: int) -> list[Sentence]:
    """The first of 30 sentences at even steps through those of ordinary length."""
    paths = [str(folder / f"newstest2014.en-{language}.{side}") for side in ("en", language)]
    sources, references = read_aligned(paths)
    fitting = [row for row in range(DEVELOPMENT_LINES, len(sources)) if len(sources[row].split()) in WORDS]
    rows, prefix = spread(fitting, MOST_SENTENCES)[:count], f"translate English to {LANGUAGES[language]}: "
    prompts = model.encode([sources[row] for row in rows], prefix, lines=[row + 1 for row in rows])
    return [Sentence(language, prompt, references[prompt.line - 1]) for prompt in prompts]


def searches(model: TextModel, args: argparse.Namespace) -> Iterator[tuple[Sentence, float, Samples]]:
    """Independent samples of each sentence at each temperature, which are decoded once and then stored."""
    args.store.mkdir(parents=True, exist_ok=True)
    pairs = zip(*(held_out(model, args.folder, each, args.sentences) for each in LANGUAGES), strict=True)
    for sentence in chain.from_iterable(pairs):
        language, prompt, reference = sentence
        for temperature in TEMPERATURES:
            path = args.store / f"{language}-{prompt.line}-{temperature}.safetensors"
            if not path.exists():
                settings = {"temperature": temperature, "repeats": REPEATS, "tokenizer": model.tokenizer}
                limit = 2 * len(prompt.ids) + 10
                samples = model.sample([prompt], K, 0, limit, references=[reference], **settings)
                replace(samples, trail=None).save(path)
            yield sentence, temperature, Samples.load(path)


def measure(samples: Samples, texts: list[list[str]], reference: str, metric: str) -> dict[str, float]:
    """From independent samples of one sentence. The truth is the mean of their corrected estimates."""
    ours, plain, papers = (
        expected_score(samples, texts, [reference], metric, method=method)
        for method in (None, "unordered_set", "normalized")
    )
    truth = ours.value.mean()
    estimates = torch.stack([each.value for each in (ours, plain, papers)])
    errors = squared_errors(estimates)
    picks = torch.randint(REPEATS, (2000, REPEATS), generator=torch.Generator().manual_seed(0))
    resampled = squared_errors(estimates[:, picks])
    figures = dict(zip(("ours", "plain", "paper"), errors, strict=True)) | {
        "best gain": (resampled[2] / resampled[0]).nanquantile(0.975),
        "variance estimate": ours.stderr.square().mean(),
        "shift": (ours.value - plain.value).mean(),
        "shift variance": (ours.value - plain.value).var() / REPEATS,
    }
    margin = t.ppf(0.975, K - 1) * ours.stderr
    for name, (low, high) in {
        "": ours.interval,
        "plain ": plain.interval,
        "t ": (ours.value - margin, ours.value + margin),
    }.items():
        figures[f"{name}coverage"] = ((low - 1e-9 <= truth) & (truth <= high + 1e-9)).double().mean()
        figures[f"{name}width"] = (high - low).mean()
    return {name: float(value) for name, value in figures.items()}


def squared_errors(estimates: torch.Tensor) -> torch.Tensor:
    """For our, the plain and the paper's estimates `[3, ..., repeats]`. Only the last has a bias."""
    gaps = estimates[2] - estimates[0]
    errors = estimates.var(-1)
    errors[2] += gaps.mean(-1).square() - gaps.var(-1) / REPEATS
    return errors.clamp(min=0)


def study_error(args: argparse.Namespace) -> None:
    model = TextModel.load(MODEL, dtype=torch.bfloat16)
    cases = defaultdict(list)
    for (language, _, reference), temperature, samples in searches(model, args):
        texts = samples.texts(model.tokenizer)
        for metric in ("bleu", "chrf"):
            cases[metric, temperature].append((language, measure(samples, texts, reference, metric)))

    errors, intervals = [], []
    for (metric, temperature), rows in sorted(cases.items()):
        table = {name: np.array([row[name] for _, row in rows]) for name in rows[0][1]}
        ours, plain, paper = (table[name] for name in ("ours", "plain", "paper"))
        picks = np.random.default_rng(0).integers(len(rows), size=(10_000, len(rows)))
        low, high = np.quantile(paper[picks].sum(1) / ours[picks].sum(1), [0.025, 0.975])
        pairs = [np.array([each == language for each, _ in rows]) for language in LANGUAGES]
        is_noisy = ours > SMALLEST_ERROR
        gains, ideal = paper[is_noisy] / ours[is_noisy], 3.92 * np.sqrt(ours[is_noisy])
        errors.append(
            [metric, temperature, *(f"{each.mean():.3g}" for each in (paper, plain, ours))]
            + [f"{paper.sum() / ours.sum():.2f} ({low:.2f} to {high:.2f})"]
            + [f"{paper[pair].sum() / ours[pair].sum():.2f}" for pair in pairs]
            + [
                f"{np.median(gains):.2f}",
                f"{gains.min():.2f}",
                (table["best gain"][is_noisy] < 1 / 1.5).sum(),
            ]
            + [f"{table['shift'].sum() / np.sqrt(table['shift variance'].sum()):.1f}"]
        )
        intervals.append([metric, temperature, f"{table['variance estimate'].sum() / ours.sum():.2f}"])
        for name in ("", "plain ", "t "):
            coverages, widths = table[f"{name}coverage"][is_noisy], table[f"{name}width"][is_noisy]
            intervals[-1] += [
                f"{coverages.mean():.1%} ({coverages.min():.0%})",
                f"{np.median(widths):.3g} ({np.median(widths / ideal):.1f}x)",
            ]
    gains = [
        "Gain (95% interval)",
        *LANGUAGES.values(),
        "Median",
        "Lowest",
        "Worse by 1.5x",
        "z of the shift",
    ]
    print_table(["Metric", "Temperature", "`normalized`", "`unordered_set`", "Corrected", *gains], errors)
    kinds = [f"{kind} {what}" for kind in ("Corrected", "Plain", "t") for what in ("coverage", "width")]
    print_table(["Metric", "Temperature", "stderr² over the variance", *kinds], intervals)


def study_time(args: argparse.Namespace) -> None:
    """One batch of `sbs-decode evaluate`, with and without the references, in turns."""
    torch.set_num_threads(1)
    model = TextModel.load(MODEL)
    _, prompts, references = zip(*held_out(model, args.folder, "fr", 8), strict=True)
    times = defaultdict(list)
    for _, followed in product(range(5), (None, references)):
        start = time.process_time()
        samples = model.sample(prompts, K, 0, temperature=0.5, references=followed, tokenizer=model.tokenizer)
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
    parser.add_argument("--sentences", type=int, default=20, help="of each language pair, up to 30")
    arguments = parser.parse_args()
    studies[arguments.study](arguments)
