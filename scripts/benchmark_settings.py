"""Time the batch workload under settings that change next to nothing, beside the plain search."""

import random
from collections import defaultdict
from functools import partial
from pathlib import Path

import measuring
from measuring import T5, print_table, seconds
from workloads import WORKLOADS, draw_inputs, load_tokenizer

import sbs_decode

PLAIN, ONE_MORE = "Plain", "One more distinct text, by `extend`"


def settings():
    grammar = sbs_decode.Grammar.regex("[^#]*")
    return {
        PLAIN: {},
        "Stop strings": {"stop_strings": ["\n\n", "###"]},
        "Repetition penalty": {"repetition_penalty": 1.01},
        "Top-p": {"top_p": 0.9999},
        "Distinct texts": {"distinct_by": "text"},
        "Masked by a grammar": {"grammar": grammar, "conditional": False},
        "Conditioned on it": {"grammar": grammar, "conditional": True},
    }


def calls(model, inputs, seed):
    workload, arguments = WORKLOADS["batch"], inputs.tensors | {"tokenizer": load_tokenizer(T5)}
    sizes = {"k": workload.k, "temperature": workload.temperature, "max_new_tokens": workload.max_new_tokens}
    sample = partial(sbs_decode.sample, model, **arguments, **sizes, seed=seed)
    extend = partial(sbs_decode.extend, model, sample(distinct_by="text"), **arguments, n=1)
    return {name: partial(sample, **own) for name, own in settings().items()} | {ONE_MORE: extend}


def main():
    parser, examples = measuring.parser(__doc__), Path(__file__).parents[1] / "examples"
    parser.add_argument("--source", type=Path, default=examples / "sentences.en", help="English sentences")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    print(measuring.describe(args), end="\n\n", flush=True)
    model = sbs_decode.optimize(measuring.load(T5, args.device, args.dtype, args.random_weights))
    draw = partial(draw_inputs, WORKLOADS["batch"], measuring.read_lines(args.source), device=args.device)
    for call in calls(model, draw(-1), -1).values():  # a tokenizer's tables are built once
        call()

    times = defaultdict(list)
    for seed in args.seeds:
        own = calls(model, draw(seed), seed)
        for name in random.Random(seed).sample([*own], len(own)):
            times[name].append(seconds(own[name], args.device))

    def row(name):
        ratios = [each / plain for each, plain in zip(times[name], times[PLAIN], strict=True)]
        total = sum(times[name])
        spread = f"{total / sum(times[PLAIN]):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        return name, f"{total / len(args.seeds):.2f}", spread

    print_table(["Setting", "seconds", "over the plain search"], map(row, own))


if __name__ == "__main__":
    main()
