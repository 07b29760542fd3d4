"""Run the CUDA tests, both experiments and the benchmark, and write their tables and figures to one folder.

It downloads nothing. Without --model, the experiments run on random weights and show only that they run.
Each part has a time limit, so the whole ends within eight minutes. The exit status is 1 if a part failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import yaml
from measuring import SHAPES, T5
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from workloads import COMPILED, DEFAULT, OPTIMIZED, STOCK

ROOT = Path(__file__).parents[1]
SECONDS_FOR_CHECKS, SECONDS_FOR_BENCHMARK = 150, 310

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
    seconds: float


def run(name, arguments, limit, args):
    """One part in a process of its own, with its output in the report's folder."""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": str(args.device == "cpu")}
    start = time.perf_counter()
    with (args.out / f"{name}.txt").open("wb") as output, (args.out / f"{name}.log").open("wb") as log:
        command = [sys.executable, *map(str, arguments)]
        process = subprocess.Popen(
            command, stdout=output, stderr=log, env=environment, start_new_session=True
        )
        try:
            verdict = "failed" if process.wait(limit) else "done"
        except subprocess.TimeoutExpired:
            verdict = "stopped at its time limit"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    print(f"{name}: {verdict}", flush=True)
    return Outcome(name, verdict, time.perf_counter() - start)


def random_translator(args):
    """A folder with a T5 of random weights, and a tokenizer of the files' own words."""
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    trainer = trainers.WordLevelTrainer(special_tokens=[*special.values()], show_progress=False)
    words.train([str(args.source), str(args.reference)], trainer)
    config = SHAPES["tiny" if args.tiny else "small"][T5]
    config.vocab_size = words.get_vocab_size()
    torch.manual_seed(0)
    folder = args.out / "random-model"
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def write_config(args):
    config = {
        "model": str((args.model or random_translator(args)).resolve()),
        "prefix": args.prefix,
        "out": "experiments",
        "data": {"source": str(args.source.resolve()), "reference": str(args.reference.resolve())},
    }
    path = args.out / "experiments.yaml"
    path.write_text(yaml.safe_dump(config | (TINY_GRIDS if args.tiny else GRIDS)), encoding="utf-8")
    return path


def write_report(outcomes, args):
    def output(name):
        return (args.out / f"{name}.txt").read_text(encoding="utf-8").strip()

    weights = (
        f"the model in `{args.model}`" if args.model else "random weights, so their figures mean nothing"
    )
    sections = [
        "# Report",
        "\n".join(f"- {name}: {verdict}, {seconds:.0f} s" for name, verdict, seconds in outcomes),
        f"## CUDA tests\n\n```text\n{output('tests')}\n```",
        f"## Benchmark\n\n{output('benchmark')}",
        f"## Experiments\n\nThey ran on {weights}. Their tables are in `experiments/`.",
        *(f"![{path.stem}](experiments/{path.name})" for path in sorted(args.out.glob("experiments/*.png"))),
    ]
    (args.out / "report.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    print(args.out / "report.md")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu-report")
    parser.add_argument("--model", type=Path, help="the folder of a translation model")
    parser.add_argument("--prefix", default="translate English to French: ")
    parser.add_argument("--source", type=Path, default=ROOT / "examples" / "sentences.en")
    parser.add_argument("--reference", type=Path, default=ROOT / "examples" / "sentences.fr")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small enough to try the report out on a CPU")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device: to try the report out, pass --device cpu --tiny")
    if missing := [path for path in (args.model, args.source, args.reference) if path and not path.exists()]:
        parser.error(f"{missing[0]} does not exist")
    transformers.logging.disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)

    config = write_config(args)
    checks = {name: ["-m", "sbs_decode", name, config] for name in GRIDS}
    checks["tests"] = ["-m", "pytest", "-q", ROOT / "tests" / "hf" / "test_cuda.py"]
    with ThreadPoolExecutor(len(checks)) as pool:  # nothing here is timed
        outcomes = [*pool.map(lambda name: run(name, checks[name], SECONDS_FOR_CHECKS, args), checks)]

    size = ["tiny", "--workloads", "single", "short-prompt", "--seeds", 0] if args.tiny else ["large"]
    benchmark = [ROOT / "scripts" / "benchmark.py", "--device", args.device, "--dtype", "bfloat16"]
    benchmark += ["--modes", *STOCK, COMPILED, DEFAULT, OPTIMIZED, "--together", "--random-weights", *size]
    outcomes.append(run("benchmark", benchmark, SECONDS_FOR_BENCHMARK, args))
    write_report(outcomes, args)
    return int(any(outcome.verdict != "done" for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
