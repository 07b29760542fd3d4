"""Compare the design-based beams with stochastic beam search on t5-small: their time, or their error."""

import argparse
import statistics
import time
from itertools import product

import torch

from sbs_decode.estimators.metrics import expected_score
from sbs_decode.estimators.weights import Method
from sbs_decode.jobs.files import read_aligned
from sbs_decode.jobs.model import Prompt, TextModel
from sbs_decode.strategies import STRATEGIES

MODEL, PREFIX = "google-t5/t5-small", "translate English to French: "
SENTENCE = "The council said that the new bridge would open late next spring."
WORKLOADS = [
    (10, 1, 0.5, 7),
    (250, 1, 1.0, 1),
    (10, 100, 0.2, 3),
    (250, 100, 0.1, 1),
]  # k, repeats, T, rounds
TIMED_STEPS = 8
TEMPERATURES = [0.1, 0.2, 0.5]
ESTIMATORS: dict[str, list[Method | None]] = {
    "stochastic_beam": ["normalized", "unordered_set"],
    "systematic_beam": [None],
}


def compare_times(model: TextModel) -> None:
    prompts = model.encode([SENTENCE], PREFIX)
    model.sample(prompts, 10, 0, TIMED_STEPS)  # warms up
    print("| k | repeats | temperature |", " | ".join(STRATEGIES), "|")
    for k, repeats, temperature, rounds in WORKLOADS:
        times: dict[str, list[float]] = {name: [] for name in STRATEGIES}
        for seed, name in product(range(rounds), STRATEGIES):
            start = time.perf_counter()
            model.sample(
                prompts, k, seed, TIMED_STEPS, strategy=name, repeats=repeats, temperature=temperature
            )
            times[name].append(time.perf_counter() - start)
        base, *others = map(statistics.median, times.values())
        ratios = " | ".join(f"{seconds / base:.2f}x" for seconds in others)
        print(f"| {k} | {repeats} | {temperature} | {base:.2f} s | {ratios} |", flush=True)


def compare_errors(model: TextModel, args: argparse.Namespace) -> None:
    sources, references = read_aligned([args.source, args.reference])
    fitting = [line for line, text in enumerate(sources, 1) if 8 <= len(text.split()) <= 14]
    lines = fitting[:: max(1, len(fitting) // args.sentences)][: args.sentences]
    prompts = model.encode([sources[line - 1] for line in lines], PREFIX, lines=lines)
    print(
        "| temperature | normalized | unordered_set | systematic_beam | ratio | by sentence: median (range) |"
    )
    for temperature in TEMPERATURES:
        errors = torch.stack(
            [
                squared_errors(model, prompt, references[prompt.line - 1], temperature, args)
                for prompt in prompts
            ]
        )
        means, ratios = errors.mean(0), errors[:, 2] / errors[:, 0]
        spread = f"{ratios.nanquantile(0.5):.2f} ({ratios.nanquantile(0):.2f} to {ratios.nanquantile(1):.2f})"
        columns = [temperature, *(f"{mean:.3f}" for mean in means), f"{means[2] / means[0]:.2f}", spread]
        print("|", " | ".join(map(str, columns)), "|", flush=True)


def squared_errors(
    model: TextModel, prompt: Prompt, reference: str, temperature: float, args: argparse.Namespace
) -> torch.Tensor:
    """Of expected BLEU, for the normalised and unordered-set estimators and the systematic beam."""
    estimates = []
    for name, methods in ESTIMATORS.items():
        samples = model.sample(
            [prompt], args.k, args.seed, 48, strategy=name, repeats=args.repeats, temperature=temperature
        )
        texts = samples.texts(model.tokenizer)
        estimates += [expected_score(samples, texts, [reference], method=each).value for each in methods]
    stacked = torch.stack(estimates)
    truth = stacked[1:].mean()  # both are unbiased, and over all repeats far closer than one estimate
    return (stacked - truth).square().mean(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("time")
    error = commands.add_parser("error")
    error.add_argument("source", help="English sentences, one per line")
    error.add_argument("reference", help="their French translations")
    for name, default in {"sentences": 12, "k": 10, "repeats": 100, "seed": 0}.items():
        error.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    model = TextModel.load(MODEL)
    if args.command == "time":
        compare_times(model)
    else:
        compare_errors(model, args)


if __name__ == "__main__":
    main()
