"""Run the CUDA tests, both experiments and the benchmark, and write their tables and figures to one folder.

It downloads nothing. Without --model, the experiments run on random weights and show only that they run.
Each part is a process with a time limit, so that a failure costs that part alone. A part is skipped if it
needs a package that is not installed. The exit status is 1 if a part failed.
"""

import argparse
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import yaml
from measuring import SHAPES, T5
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from workloads import COMPILED, DEFAULT, OPTIMIZED, STOCK, WORKLOADS

ROOT = Path(__file__).parents[1]
# Shares of the time limit. The checks come first, and the benchmark's workloads then compile and are timed.
CHECKS, COMPILING, TIMING = 0.35, 0.4, 0.25
_FOR_EXPERIMENTS = ("accelerate", "matplotlib", "pydantic", "sacrebleu")
NEEDS = {"tests": ("pytest",), "diversity": _FOR_EXPERIMENTS, "estimation": _FOR_EXPERIMENTS}
_PREPARING = threading.Lock()  # transformers patches torch while it builds a model

GRIDS = {
    "diversity": {"sentences": 48, "batch_size": 8},
    "estimation": {
        "sentences": 1,
        "min_words": 5,
        "max_words": 12,
        "sizes": [1, 2, 5, 10, 20, 50],
        "repetitions": 50,
        "reference_size": 250,
    },
}
TINY_GRIDS = {
    "diversity": {"sentences": 2, "sizes": [2], "temperatures": [0.2, 0.8], "penalties": [0.5]},
    "estimation": GRIDS["estimation"]
    | {
        "temperatures": [0.5],
        "sizes": [1, 2],
        "repetitions": 2,
        "reference_size": 3,
        "reference_repetitions": 2,
    },
}


class Outcome(NamedTuple):
    name: str
    verdict: str
    seconds: float = 0.0
    output: str = ""


def run(name, arguments, limit, args):
    """One part in a process of its own, given a function that prepares its arguments."""
    if missing := [package for package in NEEDS.get(name, ()) if find_spec(package) is None]:
        outcome = Outcome(name, f"skipped, since it needs {', '.join(missing)}")
    else:
        try:
            outcome = _run(name, arguments(name, args), limit, args)
        except Exception as error:
            outcome = Outcome(name, f"failed to start ({error!r})")
    print(f"{name}: {outcome.verdict}", flush=True)
    return outcome


def _run(name, arguments, limit, args):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": str(args.device == "cpu")}
    start = time.perf_counter()
    output_path, log_path = args.out / f"{name}.txt", args.out / f"{name}.log"
    with output_path.open("wb") as output, log_path.open("wb") as log:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdout=output, stderr=log, env=environment, start_new_session=True
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = -signal.SIGALRM
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    failure = "failed at its time limit" if status == -signal.SIGALRM else f"failed, see `{log_path.name}`"
    text = output_path.read_text(encoding="utf-8", errors="replace").strip()
    return Outcome(name, failure if status else "done", time.perf_counter() - start, text)


def random_translator(folder, args):
    """A folder with a T5 of random weights, and a tokenizer of the files' own words."""
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    trainer = trainers.WordLevelTrainer(special_tokens=[*special.values()], show_progress=False)
    words.train([str(args.source), str(args.reference)], trainer)
    config = SHAPES["tiny" if args.tiny else "small"][T5]
    config.vocab_size = words.get_vocab_size()
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def experiment(name, args):
    with _PREPARING:
        model = args.model or random_translator(args.out / f"{name}-model", args)
    config = {
        "model": str(model.resolve()),
        "prefix": args.prefix,
        "out": "experiments",
        "data": {"source": str(args.source.resolve()), "reference": str(args.reference.resolve())},
    }
    path = args.out / f"{name}.yaml"
    path.write_text(yaml.safe_dump(config | (TINY_GRIDS if args.tiny else GRIDS)), encoding="utf-8")
    return ["-m", "sbs_decode", name, path]


def cuda_tests(name, args):
    """Without the fixtures of the other tests, which need more packages."""
    return ["-m", "pytest", "-q", "--noconftest", ROOT / "tests" / "hf" / "test_cuda.py"]


def benchmark(name, args):
    """A step that falls back to running uncompiled is a failure here, and not a timing."""
    return [
        *("-W", "error:the step could not be compiled", ROOT / "scripts" / "benchmark.py"),
        *("--workloads", name, "--device", args.device, "--dtype", "bfloat16"),
        *("--modes", *STOCK, COMPILED, DEFAULT, OPTIMIZED),
        *("--lock", args.out / "benchmark.lock", "--patience", math.ceil(COMPILING * args.seconds)),
        *("--random-weights", *(("tiny", "--seeds", 0) if args.tiny else ("large",))),
    ]


def joined_tables(outputs):
    """Paragraphs with the same first lines as one, so that each table has a row for each workload."""
    rows = defaultdict(list)
    for paragraph in (each for output in outputs for each in output.split("\n\n") if each):
        lines = paragraph.splitlines()
        rows[tuple(lines[:2])] += lines[2:]
    return ["\n".join([*header, *own]) for header, own in rows.items()]


def write_report(outcomes, args):
    outputs = {outcome.name: outcome.output for outcome in outcomes}
    weights = (
        f"the model in `{args.model}`" if args.model else "random weights, so their figures mean nothing"
    )
    figures = [
        f"![{path.stem}](experiments/{path.name})"
        for name, verdict, *_ in outcomes
        if name in GRIDS and verdict == "done"
        for path in sorted(args.out.glob(f"experiments/{name}*.png"))
    ]
    sections = [
        "# Report",
        "\n".join(f"- {name}: {verdict}, {seconds:.0f} s" for name, verdict, seconds, _ in outcomes),
        f"## CUDA tests\n\n```text\n{outputs.get('tests', '')}\n```",
        "## Benchmark",
        *joined_tables(output for name, output in outputs.items() if name in WORKLOADS),
        *(
            [f"## Experiments\n\nThey ran on {weights}. Their tables are in `experiments/`."]
            if figures
            else []
        ),
        *figures,
    ]
    (args.out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-report")
    parser.add_argument("--model", type=Path, help="the folder of a translation model")
    parser.add_argument("--prefix", default="translate English to French: ")
    parser.add_argument("--source", type=Path, default=ROOT / "examples" / "sentences.en")
    parser.add_argument("--reference", type=Path, default=ROOT / "examples" / "sentences.fr")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small enough to try the report out on a CPU")
    parser.add_argument("--seconds", type=int, default=480, help="the time limit of the whole")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: to try the report out, pass --device cpu --tiny")
    if missing := [path for path in (args.model, args.source, args.reference) if path and not path.exists()]:
        parser.error(f"{missing[0]} does not exist")
    transformers.logging.disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)

    workloads = (
        ["single", "short-prompt"] if args.tiny else [n for n, w in WORKLOADS.items() if not w.is_file]
    )
    stages = [
        ({"tests": cuda_tests} | dict.fromkeys(GRIDS, experiment), CHECKS),
        (dict.fromkeys(workloads, benchmark), COMPILING + TIMING),
    ]
    outcomes = []
    for parts, share in stages:
        with ThreadPoolExecutor(len(parts)) as pool:
            outcomes += pool.map(partial(run, limit=share * args.seconds, args=args), parts, parts.values())
        write_report(outcomes, args)
    print(args.out / "report.md")
    return int(any(outcome.verdict.startswith("failed") for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
