"""The command line. It imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser, BooleanOptionalAction
from pathlib import Path
from typing import Any, NoReturn

from sbs_decode import __version__
from sbs_decode.cli import options

_TOKENIZERS = "13a, intl, char, none, zh, ja-mecab, ko-mecab, spm, flores101, flores200, spBLEU-1K"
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

_level = options.number(float, lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.95")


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
    for add_command in (_add_sample, _add_evaluate, _add_compare, _add_experiments):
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
    options.add_sampling_options(parser)
    group = parser.add_argument_group("distinct and valid outputs")
    add, add_grammar = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add("--distinct", choices=["text", "tokens"], default="text", help="what must differ (default: text)")
    add("--max-draws", type=options.count, metavar="N", help="to find k texts (default: 16 k, at least 128)")
    add_grammar("--json-schema", metavar="FILE", help="give only JSON that fits the schema in FILE")
    add_grammar("--regex", type=options.text, metavar="PATTERN", help="give only texts that match as a whole")
    add(
        "--conditional",
        action=BooleanOptionalAction,
        help="sample exactly from the valid outputs (the default), or just mask each step",
    )
    add("--max-expansions", type=options.count, metavar="N", help="of that search (default: 2000 + 100 k)")
    parser.set_defaults(module="sample")


def _add_evaluate(subparsers: Any) -> None:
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
    parser.set_defaults(module="evaluation")


def _add_compare(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "compare",
        help="compare two systems, given the output of evaluate for each",
        description="Report A minus B in expected BLEU, chrF and entropy, with an interval for the noise of "
        "sampling on these sentences, and a paired bootstrap over the sentences.",
    )
    add = parser.add_argument
    add("first", metavar="A", help="the JSON Lines of evaluate for one system")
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
