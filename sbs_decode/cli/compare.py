"""`sbs-decode compare`: the difference between two systems, from what `evaluate` wrote for each."""

import sys
from argparse import Namespace
from typing import Any

from sbs_decode.cli import options


def add_parsers(subparsers: Any) -> None:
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
    parser.set_defaults(run=run, output=None)


def run(args: Namespace) -> None:
    from sbs_decode.cli.comparison import Run, compare
    from sbs_decode.cli.tables import comparison_table
    from sbs_decode.jobs import journal

    record = compare(Run.read(args.first, args.encoding), Run.read(args.second, args.encoding))
    sys.stdout.write(
        comparison_table(record) if options.output_format(args) == "table" else journal.dump(record)
    )
