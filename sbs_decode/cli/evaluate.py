"""`sbs-decode evaluate`: a model's expected BLEU, chrF and entropy on a test set."""

from argparse import Namespace
from typing import Any

from sbs_decode.cli import options

_TOKENIZERS = "13a, intl, char, none, zh, ja-mecab, ko-mecab, spm, flores101, flores200, spBLEU-1K"

_level = options.number(float, lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.95")


def add_parsers(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        usage="%(prog)s MODEL SOURCE REFERENCE [REFERENCE ...] [options]",
        help="estimate expected BLEU, chrF and entropy on a test set",
        description="Estimate the expected sentence BLEU and chrF of a model's outputs, and their entropy, "
        "with intervals: for each line, and as means over the file.",
    )
    options.add_model_options(parser)
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a file with one input per line")
    add("references", nargs="+", metavar="REFERENCE", help="a file with a reference for each line")
    options.add_file_options(parser, formats=["table", "jsonl"])
    add("--reference-field", metavar="NAME", help="read each REFERENCE as JSON Lines, with the text in NAME")
    add("--level", type=_level, default=0.95, help="of the confidence intervals (default: %(default)s)")
    add(
        "--tokenize",
        metavar="NAME",
        help=f"sacrebleu's tokenizer for BLEU: {_TOKENIZERS} (default: the one for --target-lang, or 13a)",
    )
    add(
        "--no-control-variates",
        dest="control_variates",
        action="store_false",
        help="estimate BLEU and chrF from the outputs' scores alone, which has more noise",
    )
    options.add_sampling_options(parser, k=20)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from sbs_decode.cli import pipeline
    from sbs_decode.cli.evaluation import Evaluation

    pipeline.run(args, Evaluation)
