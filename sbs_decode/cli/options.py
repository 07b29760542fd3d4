"""The options that several subcommands share."""

import json
import math
import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from sbs_decode.cli.records import METRICS
from sbs_decode.errors import InputError
from sbs_decode.jobs.files import STDIN
from sbs_decode.text.strings import composed, is_valid_text

MAX_K = 10_000
_TOKENIZERS = "13a, intl, char, none, zh, ja-mecab, ko-mecab, spm, flores101, flores200, spBLEU-1K"

Number = TypeVar("Number", int, float)


def number(kind: type[Number], is_allowed: Callable[[Number], bool], wanted: str) -> Callable[[str], Number]:
    """An argparse type whose error says what was `wanted`."""

    def parse(argument: str) -> Number:
        try:
            if is_allowed(value := kind(argument)):
                return value
        except ValueError:
            pass
        raise ArgumentTypeError(f"must be {wanted}, got {argument!r}")

    return parse


count = number(int, lambda value: value >= 1, "an integer of at least 1")
_length = number(int, lambda value: value >= 0, "an integer of at least 0")
_sample_size = number(int, lambda value: 1 <= value <= MAX_K, f"an integer from 1 to {MAX_K:,}")
_temperature = number(float, lambda value: 0 < value < math.inf, "a finite number above 0")
_share = number(float, lambda value: 0 < value <= 1, "a number above 0 and at most 1")
_fraction = number(float, lambda value: 0 < value < 1, "a number between 0 and 1")


def text(value: str) -> str:
    """An argparse type."""
    if not is_valid_text(value):
        raise ArgumentTypeError(f"{value!a} is not valid text in this terminal's encoding")
    return value


def _stop_string(value: str) -> str:
    """An argparse type. Most shells pass \\n on as two characters."""
    if not value:
        raise ArgumentTypeError("must not be empty")
    return re.sub(r"\\[nrt\\]", lambda match: match[0].encode().decode("unicode_escape"), text(value))


def _setting(value: str) -> tuple[str, Any]:
    """An argparse type."""
    name, _, spelled = text(value).partition("=")
    try:
        return name, json.loads(spelled)
    except ValueError:
        raise ArgumentTypeError(f"must be NAME=JSON, such as eos_token_id=[1,2], got {value!r}") from None


def metric(*names: str) -> Callable[[str], str]:
    """An argparse type: one of the `names`, or a user's function."""

    def parse(value: str) -> str:
        if value not in names and not re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", value):
            wanted = f"{', '.join(names)} or module:function, as in judge:score for judge.py"
            raise ArgumentTypeError(f"must be {wanted}, got {value!r}")
        return value

    return parse


def _pattern(value: str) -> re.Pattern[str]:
    """An argparse type."""
    try:
        return re.compile(composed(text(value)))
    except re.error as error:
        raise ArgumentTypeError(f"{value!r} is no regular expression: {error}") from None


def add_file_options(
    parser: ArgumentParser, formats: list[str], content: str = "a text or chat messages"
) -> None:
    add = parser.add_argument
    add("--field", metavar="NAME", help=f"read JSON Lines, with {content} in the field NAME")
    add("--encoding", default="utf-8", help="of the text that is read (default: utf-8)")
    add(
        "-o",
        "--output",
        type=lambda name: None if name == STDIN else name,
        metavar="FILE",
        help="write to FILE, from which the same command resumes (default: standard output)",
    )
    add("--format", choices=formats, help="(default: a table on a terminal, else JSON Lines)")


def output_format(args: Namespace) -> str:
    return args.format or ("table" if args.output is None and sys.stdout.isatty() else "jsonl")


def check_server_options(args: Namespace, process_count: int) -> None:
    if args.server is None:
        if args.checkpoint is not None:
            raise InputError("--checkpoint applies only with --server")
    elif args.device or args.dtype:
        raise InputError("the server chooses the device and the dtype: leave out --device and --dtype")
    elif process_count > 1:
        raise InputError("--server needs only one process: raise --batch-size to keep the server busier")


def reads_standard_input(args: Namespace) -> bool:
    if args.command == "sample":
        return not args.texts and args.file in (None, STDIN)
    return STDIN in (args.source, *(args.references or ()))


def add_model_options(parser: ArgumentParser) -> None:
    """MODEL, and how it is prompted and run."""
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub, or a folder")
    add = parser.add_argument_group("model").add_argument
    add("--prefix", type=text, default="", metavar="TEXT", help="put in front of each input, as it is")
    add("--chat", action="store_true", help="send each input as a user's message, for instruct models")
    add("--system", type=text, metavar="TEXT", help="a system message for every input; implies --chat")
    add("--special-tokens", action="store_true", help="read </s> and its kin in an input as special tokens")
    add("--source-lang", type=text, metavar="CODE", help="such as en, for a multilingual translation model")
    add("--target-lang", type=text, metavar="CODE", help="such as fr or fra_Latn, likewise")
    add("--batch-size", type=count, metavar="N", help="inputs decoded at once (default: by the device)")
    add("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="(default: float32 on a CPU, else the checkpoint's)",
    )
    add("--server", metavar="URL", help="draw from the vLLM server that has MODEL, and load no weights")
    add("--checkpoint", metavar="NAME", help="with --server: where the tokenizer is, if not where it says")


def add_sampling_options(parser: ArgumentParser, k: int = 10) -> None:
    """-k, --seed, and the distribution, which `sampling_settings` reads."""
    add = parser.add_argument_group("sampling").add_argument
    add("-k", type=_sample_size, default=k, help="distinct sequences per input (default: %(default)s)")
    add("--seed", type=int, metavar="N", help="(default: random)")
    add("--temperature", type=_temperature, default=1.0, metavar="T", help="(default: 1)")
    add("--top-k", type=count, metavar="N", help="keep the N most probable tokens at each step")
    add("--top-p", type=_share, metavar="P", help="keep the most probable tokens that add up to P")
    add("--min-p", type=_share, metavar="P", help="keep the tokens at least P times as probable as the best")
    add("--epsilon-cutoff", type=_fraction, metavar="P", help="keep the tokens of probability P or more")
    add("--max-new-tokens", type=count, metavar="N", help="(default: 512, or less if the model needs it)")
    add("--min-new-tokens", type=_length, metavar="N", help="(default: the checkpoint's, which 0 turns off)")
    add(
        "--set",
        action="append",
        type=_setting,
        metavar="NAME=JSON",
        help="replace a checkpoint's setting, as in forced_bos_token_id=null (repeatable)",
    )
    add(
        "--stop",
        dest="stop_strings",
        action="append",
        type=_stop_string,
        metavar="TEXT",
        help=r"end an output after TEXT, in which \n is a line break (repeatable)",
    )


def add_choosing_options(parser: ArgumentParser, distinct: str) -> None:
    group = parser.add_argument_group("distinct and valid outputs")
    add, add_grammar = group.add_argument, group.add_mutually_exclusive_group().add_argument
    add(
        "--distinct", choices=["text", "tokens"], default=distinct, help="what differs (default: %(default)s)"
    )
    add("--max-draws", type=count, metavar="N", help="to find k texts (default: 16 k, at least 128)")
    add_grammar("--json-schema", metavar="FILE", help="give only JSON that fits the schema in FILE")
    add_grammar("--json-schema-field", metavar="NAME", help="the same, with each line's schema in a field")
    add_grammar("--regex", type=text, metavar="PATTERN", help="give only texts that match as a whole")
    add(
        "--conditional",
        action=BooleanOptionalAction,
        help="sample given that the output is valid (the default if few are), or mask each step",
    )
    add("--max-expansions", type=count, metavar="N", help="of that search (default: 2000 + 100 k)")


def add_scoring_options(parser: ArgumentParser, default: str) -> Callable[..., Any]:
    """REFERENCE, and the metrics. It returns the function that adds a further option to their group."""
    files = parser.add_argument("references", nargs="+", metavar="REFERENCE", help="one reference per line")
    files.required = False  # nargs="*" would refuse options in front of it
    add = parser.add_argument_group("scoring").add_argument
    add(
        "--metric",
        action="append",
        type=metric(*METRICS),
        metavar="NAME",
        help=f"{', '.join(METRICS)} or module:function (repeatable; default: {default})",
    )
    add("--extract", type=_pattern, metavar="REGEX", help="for exact: the answer is its last match, or group")
    add("--pass-at", action="extend", nargs="+", type=count, metavar="N", help="add pass@N, for N up to k")
    add("--reference-field", metavar="NAME", help="the field with the reference, in REFERENCE or the records")
    add("--level", type=_fraction, default=0.95, help="of the confidence intervals (default: %(default)s)")
    add(
        "--tokenize",
        metavar="NAME",
        help=f"sacrebleu's tokenizer for BLEU: {_TOKENIZERS} (default: the one for --target-lang, or 13a)",
    )
    add("--lines", action=BooleanOptionalAction, help="list each line in the table (default: up to 20 lines)")
    return add


def prompt_settings(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `Prompter`."""
    optional = {"system": args.system, "special_tokens": args.special_tokens or None}
    settings = {"prefix": args.prefix, "chat": args.chat}
    return settings | {name: value for name, value in optional.items() if value is not None}


def checkpoint_settings(args: Namespace) -> dict[str, Any]:
    """Those that replace the checkpoint's own."""
    named = {
        name: value
        for name in ("min_new_tokens", "stop_strings")
        if (value := getattr(args, name)) is not None
    }
    return dict(args.set or ()) | named


def sampling_settings(args: Namespace) -> dict[str, Any]:
    """The keyword arguments of `TextModel.sample`."""
    names = ("k", "seed", "temperature", "top_k", "top_p", "min_p", "epsilon_cutoff", "max_new_tokens")
    return {name: value for name in names if (value := getattr(args, name)) is not None}
