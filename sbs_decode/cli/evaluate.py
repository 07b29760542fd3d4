"""`sbs-decode evaluate`: a model's expected BLEU, chrF and entropy on a test set."""

from __future__ import annotations

import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from sbs_decode.cli import options
from sbs_decode.cli.progress import progress_bar
from sbs_decode.cli.records import Record, finite, in_line_order, print_json, provenance
from sbs_decode.text.files import read_aligned
from sbs_decode.text.parallel import choose_tokenizer, references_by_line

if TYPE_CHECKING:
    from sbs_decode.estimators.intervals import Estimate

FORMAT_VERSION = 1
"""Fields may be added within a version. None is removed, renamed or given another meaning."""

_HEADINGS = {"bleu": "BLEU", "chrf": "chrF", "entropy": "entropy (nats)"}
_TOKENIZERS = "13a, intl, char, none, zh, ja-mecab, ko-mecab, spm, flores101, flores200, spBLEU-1K"
_ROW = "{:>5}  {:>23}  {:>23}  {:>23}  {:>7}  {:>7}"

_level = options.number(float, lambda value: 0 < value < 1, "a number between 0 and 1, such as 0.95")


def add_parsers(subparsers: Any) -> None:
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
    options.add_encoding_option(parser)
    add("--level", type=_level, default=0.95, help="of the confidence intervals (default: %(default)s)")
    add(
        "--tokenize",
        metavar="NAME",
        help=f"sacrebleu's tokenizer for BLEU: {_TOKENIZERS} (default: the one for --target-lang, or 13a)",
    )
    options.add_format_option(parser)
    options.add_sampling_options(parser, k=20)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    sources, *files = read_aligned([args.source, *args.references], args.encoding)
    references = references_by_line(sources, files, args.source)

    from sbs_decode.estimators.metrics import composed, expected_score

    sources = [*map(composed, sources)]
    tokenize = choose_tokenizer(dict(enumerate(references, 1)), args.target_lang, args.tokenize)
    model = options.load_model(args)
    prompts = model.encode(
        sources, args.prefix, args.max_new_tokens, chat=args.chat, special_tokens=args.special_tokens
    )
    settings = options.sampling_settings(args) | {"max_new_tokens": model.output_limit(args.max_new_tokens)}

    from sbs_decode.text.model import batches

    wants_table = options.wants_table(args)
    show = _print_row if wants_table else print_json
    if wants_table:
        print(_ROW.format("line", *_HEADINGS.values(), "covered", "cut off"))

    def write(line: int, fields: Record) -> None:
        if fields:
            place = {"kind": "sentence", "line": line, "input": sources[line - 1]}
            show({"format_version": FORMAT_VERSION} | place | fields)

    results: list[dict[str, Any]] = []
    with progress_bar("Evaluating", len(prompts)) as advance, in_line_order(write) as finish:
        finish({line: {} for line, source in enumerate(sources, 1) if not source})
        for batch in batches(prompts, args.k, args.batch_size):
            samples = model.sample(batch, tokenizer=model.tokenizer, **settings)
            texts = samples.texts(model.tokenizer)
            pairs = texts, [references[prompt.line - 1] for prompt in batch]
            bleu = expected_score(samples, *pairs, "bleu", level=args.level, tokenize=tokenize)
            chrf = expected_score(samples, *pairs, "chrf", level=args.level)
            entropy, truncated = samples.entropy(level=args.level), samples.estimate(samples.truncated)
            results.append({"bleu": bleu, "chrf": chrf, "entropy": entropy, "truncated": truncated})
            finish({prompt.line: _fields(results[-1], row) for row, prompt in enumerate(batch)})
            advance(len(batch))

    means = {name: first.cat([each[name] for each in results]).mean() for name, first in results[0].items()}
    show(
        {"format_version": FORMAT_VERSION, "kind": "mean", "sentences": len(prompts)}
        | _fields(means, ())
        | {"level": args.level, "signatures": {name: means[name].signature for name in ("bleu", "chrf")}}
        | provenance(args, model, settings)
    )


def _fields(estimates: dict[str, Estimate], row: int | tuple[()]) -> Record:
    def describe(estimate: Any) -> Record:
        return {
            "value": float(estimate.value[row]),
            "stderr": finite(float(estimate.stderr[row])),
            "interval": [finite(float(end[row])) for end in estimate.interval],
            "bounds": [finite(float(end[row])) for end in estimate.bounds],
        }

    return {name: describe(estimates[name]) for name in _HEADINGS} | {
        "covered_mass": float(estimates["bleu"].covered_mass[row]),
        "truncated_mass": float(estimates["truncated"].value[row]),
    }


def _print_row(record: Record) -> None:
    def cell(estimate: Record) -> str:
        low, high = ("inf" if end is None else f"{end:.2f}" for end in estimate["interval"])
        return f"{estimate['value']:.2f} [{low}, {high}]"

    masses = (f"{record[name]:.1%}" for name in ("covered_mass", "truncated_mass"))
    print(_ROW.format(record.get("line", "mean"), *(cell(record[name]) for name in _HEADINGS), *masses))
    if record["kind"] == "mean":
        settings = record["settings"]
        print(
            f"\n{record['level'] * 100:g}% intervals, k={settings['k']}, "
            f"temperature {settings['temperature']:g}, seed {settings['seed']}"
        )
        for name, signature in record["signatures"].items():
            print(f"{_HEADINGS[name]}: {signature}")
    sys.stdout.flush()
