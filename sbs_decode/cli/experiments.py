"""`sbs-decode diversity` and `sbs-decode estimation`: run an experiment of the paper and draw its figures."""

from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

from sbs_decode.cli.options import text
from sbs_decode.cli.progress import progress_bar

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


def add_parsers(subparsers: Any) -> None:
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
            overrides.add_argument(f"--{option.replace('_', '-')}", type=text, metavar=metavar, help=meaning)
        parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    from sbs_decode.experiments.config import load_config

    config = load_config(args.config, **{name: getattr(args, name) for name in _OVERRIDES})

    from transformers.utils import logging

    from sbs_decode.experiments import runner

    logging.disable_progress_bar()
    experiment = import_module(f"sbs_decode.experiments.{args.command}").EXPERIMENT
    if args.redraw or runner.decode(experiment, config, progress_bar):
        print(*runner.report(experiment, config), sep="\n")
