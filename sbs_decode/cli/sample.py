"""`sbs-decode sample`: k distinct outputs for each line of text."""

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from sbs_decode.cli import options
from sbs_decode.cli.progress import progress_bar
from sbs_decode.cli.records import FORMAT_VERSION, NO_SAMPLES, Record, print_json, print_table, sample_fields
from sbs_decode.textfiles import STDIN, read_lines


def add_parsers(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "sample",
        help="draw k distinct outputs for each line of text",
        description="Draw k distinct outputs for each input, as an exact sample without replacement.",
    )
    options.add_model_options(parser)
    parser.add_argument("texts", nargs="*", default=[], metavar="TEXT", help="the inputs")
    parser.add_argument("-f", "--file", help="read one input per line (default: standard input)")
    options.add_encoding_option(parser)
    parser.add_argument(
        "--format", choices=["table", "jsonl"], help="(default: a table on a terminal, else JSON Lines)"
    )
    options.add_sampling_options(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    texts = _read_inputs(args)
    model = options.load_model(args)
    prompts = model.encode(texts, args.prefix, args.chat, args.max_new_tokens)
    settings = options.sampling_settings(args) | {"max_new_tokens": model.output_limit(args.max_new_tokens)}
    dtype = str(model.model.dtype).removeprefix("torch.")
    provenance = {
        "model": args.model,
        "settings": settings | {"prefix": args.prefix, "chat": args.chat, "dtype": dtype},
        "versions": {name: version(name) for name in ("sbs-decode", "transformers", "torch")},
    }
    wants_table = args.format == "table" if args.format else sys.stdout.isatty()
    show = print_table if wants_table else print_json

    def write(line: int, fields: Record) -> None:
        show({"format_version": FORMAT_VERSION, "line": line, "input": texts[line - 1]} | fields | provenance)

    from sbs_decode.hf.text_model import batches

    blank_lines = set(range(1, len(texts) + 1)) - {prompt.line for prompt in prompts}
    with progress_bar("Sampling", len(prompts)) as advance, _in_line_order(write) as finish:
        finish(dict.fromkeys(blank_lines, NO_SAMPLES))
        for batch in batches(prompts, args.k, args.batch_size):
            samples = model.sample(batch, **settings)
            results = sample_fields(samples, model.decode(samples))
            finish({prompt.line: fields for prompt, fields in zip(batch, results, strict=True)})
            advance(len(batch))


def _read_inputs(args: Namespace) -> list[str]:
    if args.texts and args.file:
        raise ValueError("give the inputs as arguments or with --file, not both")
    if args.texts:
        return args.texts
    if not args.file and sys.stdin.isatty():
        raise ValueError("no input: give TEXT or --file, or pipe lines in")
    return read_lines(args.file or STDIN, args.encoding)


@contextmanager
def _in_line_order(write: Callable[[int, Record], None]) -> Iterator[Callable[[dict[int, Record]], None]]:
    """Yield a function that takes finished lines, and writes each once all earlier ones are written."""
    waiting: dict[int, Record] = {}
    next_line = 1

    def finish(results: dict[int, Record]) -> None:
        nonlocal next_line
        waiting.update(results)
        while next_line in waiting:
            write(next_line, waiting.pop(next_line))
            next_line += 1

    try:
        yield finish
    finally:  # a run that ends early keeps what it has decoded
        for line in sorted(waiting):
            if waiting[line] is not NO_SAMPLES:
                write(line, waiting[line])
