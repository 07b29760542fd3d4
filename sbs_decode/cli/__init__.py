"""The `sbs-decode` command. Heavy imports stay inside the `run` functions, so that `--help` is quick."""

import argparse
from collections.abc import Sequence
from importlib import import_module

from sbs_decode import __version__
from sbs_decode.cli.errors import Parser, run_guarded

# Each module's `add_parsers(subparsers)` adds its subcommands, and sets `run` to a function of the arguments.
_SUBCOMMAND_MODULES = [
    "sample",
    "evaluate",
    "compare",
    "experiments",
]


def build_parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="sbs-decode",
        description="Distinct sequences from a Hugging Face model, as an exact sample without replacement.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)
    for name in _SUBCOMMAND_MODULES:
        import_module(f"{__name__}.{name}").add_parsers(subparsers)
    for command in subparsers.choices.values():
        command.set_defaults(help_text=command.format_help)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    return run_guarded(build_parser().parse_args(argv))
