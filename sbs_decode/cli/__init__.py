"""The `sbs-decode` command."""

from collections.abc import Sequence

from sbs_decode.cli.errors import run_guarded
from sbs_decode.cli.parser import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command and return its exit status."""
    return run_guarded(build_parser().parse_args(argv))
