"""Distinct against ordinary samples at equal time: the figures of docs/results/when-to-use.md.

python scripts/measure_equal_time.py newstest2014.en-fr.en newstest2014.en-fr.fr

Each batch is saved when it is done, and the same command goes on from there.
"""

import argparse
import gc
import json
import random
import sys
from functools import cache, partial
from pathlib import Path

import torch
from equal_time import answers, names, translation
from equal_time.questions import short_question, word_problem
from equal_time.report import report
from equal_time.trial import LOW, USUAL, Study, Trial
from measuring import SMOLLM, T5, load, read_lines
from transformers import AutoTokenizer

import sbs_decode

STUDIES = {
    "names": Study(
        names.run,
        SMOLLM,
        batches=len(names.SUBJECTS),
        batch_size=1,
        k=200,
        rounds=2,
        ladders={LOW: (200, 800, 2400, 7200), USUAL: (150, 400)},
    ),
    "short": Study(
        partial(answers.run, max_new_tokens=6, stop_strings=["\n"]),
        SMOLLM,
        batches=12,
        batch_size=8,
        ladders={LOW: (8, 32, 96, 256, 640), USUAL: (8, 20, 48, 112)},
        rounds=3,
        repeats=16,
    ),
    "reasoning": Study(
        partial(answers.run, max_new_tokens=256),
        "HuggingFaceTB/SmolLM2-360M-Instruct",  # the smaller model gets next to none right
        batches=3,
        batch_size=4,
        ladders={LOW: (6, 14)},
        repeats=3,
    ),
    "bleu": Study(
        translation.run_bleu,
        T5,
        batches=9,
        batch_size=4,
        ladders={LOW: (6, 14, 32), USUAL: (6, 14)},
        rounds=2,
        repeats=6,
    ),
    "gradient": Study(
        translation.run_gradient,
        T5,
        batches=4,
        batch_size=4,
        ladders={LOW: (8, 20), USUAL: (6, 11)},
        rounds=4,
    ),
}


def items_of(name, batch, pairs):
    size = STUDIES[name].batch_size
    item = {"names": names.SUBJECTS.__getitem__, "short": short_question, "reasoning": word_problem}
    return [*map(item.get(name, pairs.__getitem__), range(batch * size, (batch + 1) * size))]


@cache
def warm(name):
    model, tokenizer = sbs_decode.optimize(load(name, "cpu", "bfloat16")), AutoTokenizer.from_pretrained(name)
    sbs_decode.sample(model, ["A first call is slower."], tokenizer=tokenizer, k=8, max_new_tokens=4)
    gc.freeze()  # or each collection would go through all that was imported
    return model, tokenizer


def run(name, batch, temperature, pairs, folder):
    """Save one trial, unless the folder has it."""
    study, path = STUDIES[name], folder / f"{name}-{batch}-{temperature}.json"
    if path.exists():
        return
    trial = Trial(study, *warm(study.model), items_of(name, batch, pairs), temperature, path.stem)
    rows = [{"study": name, "batch": batch} | row for row in trial.rows()]
    (part := path.with_suffix(".part")).write_text(json.dumps(rows))
    part.replace(path)
    print("saved", path, file=sys.stderr)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--studies", nargs="*", choices=STUDIES, default=[*STUDIES], help="those to run")
    parser.add_argument("--output", type=Path, default=Path("runs/equal-time"))
    args = parser.parse_args()
    pairs = zip(read_lines(args.source), read_lines(args.reference), strict=True)
    pairs = [pair for pair in pairs if 10 <= len(pair[0].split()) <= 25]
    random.Random(0).shuffle(pairs)
    torch.set_num_threads(1)
    args.output.mkdir(parents=True, exist_ok=True)
    # The studies advance together, so that a part of the run already gives every figure.
    batches = [(name, batch) for name in args.studies for batch in range(STUDIES[name].batches)]
    for name, batch in sorted(batches, key=lambda each: each[1] / STUDIES[each[0]].batches):
        for temperature in STUDIES[name].ladders:
            run(name, batch, temperature, pairs, args.output)
    report([row for path in sorted(args.output.glob("*.json")) for row in json.loads(path.read_text())])


if __name__ == "__main__":
    main()
