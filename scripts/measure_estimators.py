"""Measure the estimators on t5-small translations: interval coverage, squared error, and time.

python scripts/measure_estimators.py {coverage,speed,mbr} newstest2014.en-fr.en newstest2014.en-fr.fr
"""

import argparse
import time

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import sbs_decode
from sbs_decode.estimators.metrics import SCORE_RANGE, sentence_scores
from sbs_decode.jobs.files import read_aligned

MODEL = "google-t5/t5-small"
WORDS = range(10, 19)
TEMPERATURES = (0.1, 0.2, 0.5)
SIZES = (5, 20, 50)


def coverage(low: torch.Tensor, high: torch.Tensor, truth: torch.Tensor) -> float:
    slack = 1e-12 * truth  # at the lowest temperatures an interval can be narrower than float64's rounding
    return float(((low - slack <= truth) & (truth <= high + slack)).double().mean())


def measure(samples: sbs_decode.Samples, bleu: torch.Tensor) -> dict[int, dict[str, float]]:
    """Figures for each sample size, from many independent samples of one input.

    The truth is the mean of their unbiased estimates at the largest size.
    """
    truth, entropy = samples.estimate(bleu).mean(), samples.entropy().mean().value
    length = samples.estimate(samples.lengths).value.mean()
    variance = samples.estimate((bleu - truth.value).square()).value.mean()
    figures = {}
    for k in SIZES:
        head = samples.head(k)
        estimate, stepwise = head.estimate(bleu[:, :k], bounds=SCORE_RANGE), head.entropy()
        papers = head.entropy("normalized", estimator="surprisal")
        (low, high), margin = estimate.interval, 1.96 * estimate.stderr
        figures[k] = {
            "truth": truth.value,
            "truth's stderr": truth.stderr,
            "unsampled": head.log_unsampled_mass.exp().mean(),
            "coverage": coverage(low, high, truth.value),
            "width": (high - low).mean(),
            "width over ideal": (high - low).mean() / (3.92 * estimate.value.std()),
            "plain coverage": coverage(estimate.value - margin, estimate.value + margin, truth.value),
            "plain width": 2 * margin.mean(),
            "gain over Monte Carlo": variance / k / (estimate.value - truth.value).square().mean(),
            "entropy coverage": coverage(*stepwise.interval, entropy),
            "entropy width": (stepwise.interval.high - stepwise.interval.low).mean(),
            "length coverage": coverage(*head.estimate(head.lengths).interval, length),
            "entropy gain": (papers.value - entropy).square().mean()
            / (stepwise.value - entropy).square().mean(),
        }
    return {k: {name: float(value) for name, value in row.items()} for k, row in figures.items()}


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells), "|")


def study_coverage(args: argparse.Namespace) -> None:
    cases: dict[tuple[float, int], list[dict[str, float]]] = {}
    for line in lines[: args.sentences]:
        inputs = tokenizer(args.prefix + sources[line], return_tensors="pt")
        for temperature in TEMPERATURES:
            settings = {"seed": [line], "temperature": temperature, "max_new_tokens": 64}
            samples = sbs_decode.sample(model, **inputs, k=SIZES[-1], repeats=args.repeats, **settings)
            bleu = sentence_scores(samples.texts(tokenizer), [references[line]] * args.repeats).values
            for k, figures in measure(samples, bleu).items():
                if not cases:
                    print_row("line", "T", "k", *figures)
                print_row(line + 1, temperature, k, *figures.values())
                cases.setdefault((temperature, k), []).append(figures)

    print("\nLowest / median / highest over the sentences:")
    names = list(figures)[2:]
    print_row("T", "k", *names)
    for case, rows in cases.items():
        columns = torch.tensor([[row[name] for name in names] for row in rows])
        spreads = columns.quantile(torch.tensor([0, 0.5, 1]), 0).T.tolist()
        print_row(*case, *(" / ".join(f"{value:.3g}" for value in spread) for spread in spreads))


def time_weights(args: argparse.Namespace) -> None:
    inputs = tokenizer(
        [args.prefix + sources[line] for line in lines[:64]], return_tensors="pt", padding=True
    )
    start = time.perf_counter()
    samples = sbs_decode.sample(model, **inputs, k=64, seed=0, temperature=0.2, max_new_tokens=64)
    decoded = time.perf_counter()
    samples.weights()
    decoding, weighting = decoded - start, time.perf_counter() - decoded
    print(f"decoding {decoding:.1f} s, weights {weighting * 1e3:.1f} ms: {weighting / decoding:.3%}")


def time_minimum_bayes_risk(args: argparse.Namespace) -> None:
    inputs = tokenizer(args.prefix + sources[lines[0]], return_tensors="pt")
    start = time.perf_counter()
    samples = sbs_decode.sample(model, **inputs, k=1000, seed=[0], temperature=0.7, max_new_tokens=64)
    texts = samples.texts(tokenizer)
    decoded = time.perf_counter()
    sbs_decode.minimum_bayes_risk(samples, texts)
    decoding, choosing = decoded - start, time.perf_counter() - decoded
    print(f"decoding {decoding:.1f} s, choosing among {len(set(texts[0]))} texts {choosing:.2f} s")


if __name__ == "__main__":
    studies = {"coverage": study_coverage, "speed": time_weights, "mbr": time_minimum_bayes_risk}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("study", choices=studies)
    parser.add_argument("source")
    parser.add_argument("reference")
    parser.add_argument("--prefix", default="translate English to French: ")
    parser.add_argument("--sentences", type=int, default=3, help="the first so many with 10 to 18 words")
    parser.add_argument("--repeats", type=int, default=100)
    arguments = parser.parse_args()
    sources, references = read_aligned([arguments.source, arguments.reference])
    lines = [line for line, source in enumerate(sources) if len(source.split()) in WORDS]
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
    studies[arguments.study](arguments)
