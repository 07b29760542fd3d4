"""The options that say which outputs count as distinct, and which as valid."""

from argparse import Namespace
from typing import Any

from sbs_decode.cli.records import Record
from sbs_decode.errors import GrammarError, InputError
from sbs_decode.grammars.grammar import Grammar
from sbs_decode.jobs.identity import digest

_MAX_SCHEMA_BYTES = 10_000_000


def arguments(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `sample`, checked as far as they can be without a model."""
    grammar = _grammar(args)
    if args.max_draws is not None and args.distinct == "tokens":
        raise InputError("--max-draws limits the search for distinct texts, so it needs --distinct text")
    if args.max_draws is not None and args.max_draws < args.k:
        raise InputError(f"--max-draws is {args.max_draws}, which is too few for -k {args.k}")
    if grammar is None and args.conditional is not None:
        raise InputError("--conditional and --no-conditional apply to --json-schema or --regex: give one")
    if args.max_expansions is not None and (grammar is None or args.conditional is False):
        raise InputError("--max-expansions needs --json-schema or --regex, without --no-conditional")
    return {
        "distinct_by": args.distinct,
        "max_draws": args.max_draws,
        "grammar": grammar,
        "conditional": grammar and args.conditional is not False,
        "max_expansions": args.max_expansions,
    }


def settings(args: Namespace, given: dict[str, Any]) -> Record:
    """What the records say of these arguments. The budget changes no result, so it may grow."""
    return {
        "distinct": args.distinct,
        "max_draws": args.max_draws,
        "regex": args.regex,
        "json_schema_digest": args.json_schema and digest(given["grammar"].definition),
        "conditional": given["conditional"],
    }


def _grammar(args: Namespace) -> Grammar | None:
    if args.json_schema is None:
        return None if args.regex is None else Grammar.regex(args.regex)
    with open(args.json_schema, "rb") as file:
        schema = file.read(_MAX_SCHEMA_BYTES + 1)
    if len(schema) > _MAX_SCHEMA_BYTES:
        raise InputError(f"{args.json_schema} is larger than the limit of {_MAX_SCHEMA_BYTES // 10**6} MB")
    try:
        return Grammar.json_schema(schema)
    except GrammarError as error:
        raise GrammarError(f"{args.json_schema}: {error}") from error
