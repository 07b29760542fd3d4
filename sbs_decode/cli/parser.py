"""The command line. It imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any, NoReturn

from sbs_decode import __version__
from sbs_decode.cli import options

_SUMMARIES = {
    "diversity": "compare BLEU and diversity of four ways to get k translations",
    "estimation": "compare estimators of expected BLEU and entropy",
}
_OVERRIDES = {
    "source": ("FILE", "sentences to translate, one per line"),
    "reference": ("FILE", "their reference translations"),
    "encoding": ("NAME", "of those two files, such as cp1252"),
    "source_lang": ("CODE", "the language of the sentences, such as en"),
    "target_lang": ("CODE", "that of the references, which also chooses BLEU's tokenizer"),
    "prefix": ("TEXT", "put in front of each sentence"),
    "model": ("MODEL", "a name on the Hugging Face Hub, or a folder"),
    "out": ("FOLDER", "for raw results, tables and figures"),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"sbs-decode: error: {message} (see {self.prog} --help)\n")


def build_parser() -> ArgumentParser:
    """Each command sets `module`, whose `run` takes the arguments."""
    parser = _Parser(
        prog="sbs-decode",
        description="Distinct sequences from a Hugging Face model, as an exact sample without replacement.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for add_command in (_add_sample, _add_score, _add_evaluate, _add_compare, _add_experiments):
        add_command(subparsers)
    for command in subparsers.choices.values():
        command.set_defaults(help_text=command.format_help)
    return parser


def _add_sample(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sample",
        usage="%(prog)s MODEL [TEXT ...] [options]",
        help="draw k distinct outputs for each line of text",
        description="Draw k distinct outputs for each input, as an exact sample without replacement.",
    )
    options.add_model_options(parser)
    texts = parser.add_argument("texts", nargs="+", type=options.text, metavar="TEXT", help="the inputs")
    texts.required = False  # nargs="*" would refuse options between MODEL and TEXT
    parser.add_argument("-f", "--file", help="read one input per line (default: standard input)")
    options.add_file_options(parser, formats=["table", "jsonl", "mbr", "nbest"])
    parser.add_argument(
        "--metric",
        type=options.metric("chrf", "bleu", "ter"),
        metavar="NAME",
        help="by which --format mbr chooses: chrf (the default), bleu, ter or module:function",
    )
    options.add_sampling_options(parser)
    options.add_choosing_options(parser, "text")
    parser.set_defaults(module="sample")


def _add_score(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "score",
        usage="%(prog)s SAMPLES [REFERENCE ...] [options]",
        help="estimate any metrics from saved outputs, with no model",
        description="Estimate the expected scores of saved outputs, with intervals.",
    )
    parser.add_argument("samples", metavar="SAMPLES", help="the JSON Lines of sample, or one output per line")
    options.add_file_options(parser, formats=["table", "jsonl"], content="another system's output")
    add = options.add_scoring_options(parser, "bleu and chrf")
    add("--target-lang", type=options.text, metavar="CODE", help="of the references, such as zh, for BLEU")
    add("--source", metavar="FILE", help="the inputs behind a file of one output per line")
    add("--batch-size", type=options.count, metavar="N", help="lines scored at once (default: 256 / k)")
    parser.set_defaults(module="score")


def _add_evaluate(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        usage="%(prog)s MODEL SOURCE [REFERENCE ...] [options]",
        help="sample and score in one run",
        description="Draw k distinct outputs for each input, and estimate the expected scores.",
    )
    options.add_model_options(parser)
    parser.add_argument("source", metavar="SOURCE", help="a file with one input per line")
    options.add_file_options(parser, formats=["table", "jsonl"])
    add = options.add_scoring_options(parser, "bleu, chrf and entropy")
    add("--keep-outputs", action="store_true", help="add the outputs to the records, for score to read")
    add(
        "--no-control-variates",
        dest="control_variates",
        action="store_false",
        help="estimate BLEU and chrF from the outputs' scores alone, which has more noise",
    )
    options.add_sampling_options(parser, k=20)
    options.add_choosing_options(parser, "tokens")
    parser.set_defaults(module="evaluation")


def _add_compare(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="compare two systems, given the output of score or evaluate for each",
        description="Report A minus B in every metric that both have, with an interval for the noise of "
        "sampling on these sentences, and a paired bootstrap over the sentences.",
    )
    add = parser.add_argument
    add("first", metavar="A", help="the JSON Lines of score or evaluate for one system")
    add("second", metavar="B", help="those for the other, on the same test set")
    add("--encoding", default="utf-8", help="of the two files (default: utf-8)")
    add("--format", choices=["table", "jsonl"], help="(default: a table on a terminal, else JSON Lines)")
    parser.set_defaults(module="comparison", output=None)


def _add_experiments(subparsers: Any) -> None:
    for name, summary in _SUMMARIES.items():
        parser = subparsers.add_parser(
            name, help=summary, description=f"Run an experiment: {summary}. A stopped run resumes."
        )
        parser.add_argument("config", type=Path, metavar="CONFIG", help="a YAML file, as in configs/")
        parser.add_argument(
            "--redraw", action="store_true", help="only rewrite the tables and figures of a finished run"
        )
        overrides = parser.add_argument_group("overrides of the config")
        for option, (metavar, meaning) in _OVERRIDES.items():
            overrides.add_argument(
                f"--{option.replace('_', '-')}", type=options.text, metavar=metavar, help=meaning
            )
        parser.set_defaults(module="experiments", overrides=[*_OVERRIDES])
