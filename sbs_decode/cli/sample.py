"""`sbs-decode sample`: k distinct outputs for each line of text."""

import os
import sys
from argparse import Namespace
from typing import Any

from sbs_decode.cli import options
from sbs_decode.cli.progress import progress_bar
from sbs_decode.cli.records import (
    FORMAT_VERSION,
    NO_SAMPLES,
    Record,
    in_line_order,
    print_json,
    print_table,
    provenance,
    sample_fields,
)
from sbs_decode.errors import InputError
from sbs_decode.text.files import STDIN, read_lines


def add_parsers(subparsers: Any) -> None:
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
    options.add_encoding_option(parser)
    options.add_format_option(parser)
    options.add_sampling_options(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    texts = _read_inputs(args)
    model = options.load_model(args)
    prompts = model.encode(
        texts, args.prefix, args.max_new_tokens, chat=args.chat, special_tokens=args.special_tokens
    )
    settings = options.sampling_settings(args) | {"max_new_tokens": model.output_limit(args.max_new_tokens)}
    origin = provenance(args, model, settings)
    show = print_table if options.wants_table(args) else print_json

    def write(line: int, fields: Record) -> None:
        show({"format_version": FORMAT_VERSION, "line": line, "input": texts[line - 1]} | fields | origin)

    from sbs_decode.text.model import batches

    blank_lines = set(range(1, len(texts) + 1)) - {prompt.line for prompt in prompts}
    with progress_bar("Sampling", len(prompts)) as advance, in_line_order(write) as finish:
        finish(dict.fromkeys(blank_lines, NO_SAMPLES))
        for batch in batches(prompts, args.k, args.batch_size):
            samples = model.sample(batch, tokenizer=model.tokenizer, **settings)
            results = sample_fields(samples, model.decode(samples))
            finish({prompt.line: fields for prompt, fields in zip(batch, results, strict=True)})
            advance(len(batch))


def _read_inputs(args: Namespace) -> list[str]:
    if args.texts and args.file:
        raise InputError("give the inputs as arguments or with --file, not both")
    if args.texts:
        if not any(text.strip() for text in args.texts):
            raise InputError("the input is empty")
        if name := next((text for text in args.texts if text == STDIN or os.path.isfile(text)), None):
            raise InputError(
                f"{name} names a file: read it with -f {name}, or pipe in a text that is meant so"
            )
        return args.texts
    if not args.file and sys.stdin.isatty():
        raise InputError("no input: give TEXT or --file, or pipe lines in")
    return read_lines(args.file or STDIN, args.encoding)
