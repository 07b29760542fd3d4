"""Time `sbs-decode sample` on a file of sentences, less its start-up, with new lines for each seed."""

import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import mean

import ctranslate2_peer
import measuring
from measuring import T5, print_table
from transformers import AutoTokenizer

from sbs_decode import cli
from sbs_decode.text.files import read_lines

PREFIX = "translate English to French: "
K, MAX_NEW_TOKENS, BATCH_SIZE = 10, 512, 16


def command_seconds(args, lines, seed, max_new_tokens=MAX_NEW_TOKENS):
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.en")
        source.write_text("\n".join(lines), encoding="utf-8")
        options = {"file": source, "output": source.with_suffix(".jsonl"), "prefix": PREFIX, "seed": seed}
        options |= {"temperature": 0.5, "distinct": "tokens", "max-new-tokens": max_new_tokens}
        options |= {"device": args.device, "dtype": args.dtype}
        argv = ["sample", T5, f"-k{K}", *(f"--{name}={value}" for name, value in options.items())]

        def run():
            if status := cli.main(argv):
                raise SystemExit(status)

        return measuring.seconds(run, args.device)


def main():
    parser = measuring.parser(__doc__)
    parser.add_argument("source", help="English sentences")
    parser.add_argument("--lines", type=int, default=128)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    ctranslate2_peer.add_option(parser)
    args = parser.parse_args()
    if args.random_weights:
        parser.error("this benchmark runs the pretrained checkpoint")
    print(measuring.describe(args), end="\n\n")

    start_up = min(command_seconds(args, ["Yes."], 0, max_new_tokens=1) for _ in range(2))
    tokenizer, seconds = AutoTokenizer.from_pretrained(T5), defaultdict(list)
    with ctranslate2_peer.process() as peer_process:
        for seed in args.seeds:
            lines = random.Random(seed).sample(read_lines(args.source), args.lines)
            seconds["sbs-decode sample"].append(command_seconds(args, lines, seed) - start_up)
            if args.ctranslate2:
                sources = tokenizer([PREFIX + line for line in lines]).input_ids
                search = ctranslate2_peer.beam_search, args, sources, K, MAX_NEW_TOKENS, BATCH_SIZE
                seconds[f"CTranslate2 {args.ctranslate2}"].append(
                    peer_process.submit(*search).result().seconds
                )
    print_table(
        ["Seconds", *(f"seed {seed}" for seed in args.seeds), "mean"],
        [[name, *(f"{value:.1f}" for value in (*each, mean(each)))] for name, each in seconds.items()],
    )


if __name__ == "__main__":
    main()
