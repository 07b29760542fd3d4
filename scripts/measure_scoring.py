"""Measure the gain from shared noise, and the memory that `score` takes."""

import argparse
import copy
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def shared_noise(args):
    """Compare t5-small with a copy whose linear layers are rounded, under equal and under different seeds."""
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    import sbs_decode

    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    tokenizer, rounded = AutoTokenizer.from_pretrained("google-t5/t5-small"), copy.deepcopy(model)
    for weight in (
        each.data for name, each in rounded.named_parameters() if re.search(r"\.([qkvo]|wi|wo)\.", name)
    ):
        step = weight.abs().amax(1, keepdim=True) / (2 ** (args.bits - 1) - 1)
        weight.copy_((weight / step).round() * step)
    files = (path.read_text(encoding="utf-8").split("\n") for path in (args.source, args.reference))
    pairs = [*zip(*files, strict=True)][: args.sentences]
    prompts, references = (
        [f"translate English to French: {each}" for each, _ in pairs],
        [each for _, each in pairs],
    )

    def bleu(system, seed):
        settings = {"k": 4, "temperature": 0.5, "max_new_tokens": 96, "seed": seed, "tokenizer": tokenizer}
        samples = sbs_decode.sample(system, prompts, references=references, **settings)
        return sbs_decode.expected_score(samples, samples.texts(tokenizer), references)

    ours, theirs = ([bleu(system, seed) for seed in range(args.seeds)] for system in (model, rounded))
    print("| Seeds | Error of the mean difference | Width for sampling noise | Width of the bootstrap |")
    variances = []
    for name, others in (("Different", theirs[1:] + theirs[:1]), ("Equal", theirs)):
        differences = [first - second for first, second in zip(ours, others, strict=True)]
        # The sentences have independent noise, so their variances add.
        variances.append(torch.stack([each.value for each in differences]).var(0).sum() / len(pairs) ** 2)
        ends = torch.tensor([[each.mean().interval, each.bootstrap()] for each in differences])
        noise, bootstrap = ends.diff().mean(0).flatten()
        print(f"| {name} | {variances[-1].sqrt():.2f} | {noise:.2f} | {bootstrap:.2f} |")
    print(f"Equal seeds divide the variance by {variances[0] / variances[1]:.1f}.")


def memory(args):
    """Score made-up records with k outputs of 400 characters, each size in a process of its own."""
    print("| Lines | File, MB | Peak memory, MB | Seconds |")
    for count in args.lines:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "samples.jsonl")
            with path.open("w") as file:
                file.writelines(json.dumps(made_up_record(line)) + "\n" for line in range(1, count + 1))
            options = ["--reference-field", "answer", "--extract", r"\d+$", "--pass-at", "4"]
            command = [sys.executable, "-m", "sbs_decode", "score", path, *options, "-o", Path(folder, "out")]
            start = time.monotonic()
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
            assert status == 0
            seconds, size = time.monotonic() - start, path.stat().st_size / 1e6
        print(f"| {count:,} | {size:.0f} | {usage.ru_maxrss / 1024:.0f} | {seconds:.0f} |", flush=True)


def made_up_record(line, k=4):
    draw = random.Random(line)
    outputs = [
        {"text": f"{draw.randbytes(199).hex()} {draw.randrange(3)}", "log_prob": -40.0, "truncated": False}
        | {"gumbel": -float(row), "tokens": [row, 1]}
        for row in range(k)
    ]
    search = {"samples": outputs, "threshold": -float(k), "log_unsampled_mass": 0.0, "root_key": str(line)}
    origin = {"settings": {"k": k, "seed": 0, "temperature": 1.0}, "versions": {}}
    return {"format_version": 1, "line": line, "input": f"Question {line}", **search, **origin, "answer": 1}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    noise = commands.add_parser("shared-noise")
    noise.add_argument("source", type=Path)
    noise.add_argument("reference", type=Path)
    for option, default in {"--sentences": 50, "--seeds": 5, "--bits": 8}.items():
        noise.add_argument(option, type=int, default=default)
    noise.set_defaults(run=shared_noise)
    sizes = commands.add_parser("memory")
    sizes.add_argument("--lines", type=int, nargs="+", default=[10_000, 100_000])
    sizes.set_defaults(run=memory)
    arguments = parser.parse_args()
    arguments.run(arguments)
