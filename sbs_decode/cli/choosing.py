"""The options that say which outputs count as distinct, and which as valid."""

import json
from argparse import Namespace
from functools import cache
from typing import Any

from sbs_decode.cli.records import Record
from sbs_decode.errors import GrammarError, InputError
from sbs_decode.grammars.grammar import Grammar
from sbs_decode.hf.constraining import Restriction
from sbs_decode.jobs.identity import digest
from sbs_decode.jobs.inputs import Input

_MAX_SCHEMA_BYTES = 10_000_000


def arguments(args: Namespace, inputs: list[Input]) -> dict[str, Any]:
    """The keyword arguments of `sample`, checked as far as they can be without a model."""
    grammar = _grammar(args) if args.json_schema_field is None else _grammars(args, inputs)
    if args.max_draws is not None and args.distinct == "tokens":
        raise InputError("--max-draws limits the search for distinct texts, so it needs --distinct text")
    if args.max_draws is not None and args.max_draws < args.k:
        raise InputError(f"--max-draws is {args.max_draws}, which is too few for -k {args.k}")
    if grammar is None and args.conditional is not None:
        raise InputError("--conditional and --no-conditional apply to --json-schema or --regex: give one")
    if args.max_expansions is not None and (grammar is None or args.conditional is False):
        raise InputError("--max-expansions needs --json-schema or --regex, without --no-conditional")
    # It is decided for the whole run, so that no line's distribution depends on its batch.
    given = [*grammar.values()] if isinstance(grammar, dict) else grammar
    conditional = grammar and Restriction(given, args.conditional, args.max_expansions).is_conditional
    return {
        "distinct_by": args.distinct,
        "max_draws": args.max_draws,
        "grammar": grammar,
        "conditional": conditional,
        "max_expansions": args.max_expansions,
    }


def for_lines(given: dict[str, Any], lines: list[int]) -> dict[str, Any]:
    grammar = given["grammar"]
    return given | ({"grammar": [grammar[line] for line in lines]} if isinstance(grammar, dict) else {})


def settings(args: Namespace, given: dict[str, Any]) -> Record:
    """What the records say of these arguments. The budget changes no result, so it may grow."""
    return {
        "distinct": args.distinct,
        "max_draws": args.max_draws,
        "regex": args.regex,
        "json_schema_digest": args.json_schema and digest(given["grammar"].definition),
        "json_schema_field": args.json_schema_field,
        "conditional": given["conditional"],
    }


def _grammars(args: Namespace, inputs: list[Input]) -> dict[int, Grammar]:
    """That of each line that is not blank."""
    name, grammars, compiled = args.json_schema_field, {}, cache(Grammar.json_schema)
    for line, (content, fields, for_template) in enumerate(inputs, 1):
        if content:
            if (schema := (fields | (for_template or {})).get(name)) is None:
                raise InputError(f"line {line} has no field {name!r} beside the one that --field names")
            try:
                grammars[line] = compiled(schema if isinstance(schema, str) else json.dumps(schema))
            except GrammarError as error:
                raise GrammarError(f"line {line}: {error}") from error
    return grammars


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
