"""What `sbs-decode sample` writes: one record per input, as a line of JSON or as a table."""

from __future__ import annotations

import json
import math
import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from sbs_decode.text.files import naming_file

if TYPE_CHECKING:
    from sbs_decode.samples import Samples
    from sbs_decode.text.model import TextModel

FORMAT_VERSION = 1
"""Fields may be added within a version. None is removed, renamed or given another meaning."""

Record = dict[str, Any]

NO_SAMPLES: Record = {"samples": [], "threshold": None, "log_unsampled_mass": None}

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def sample_fields(samples: Samples, texts: list[list[str]]) -> list[Record]:
    """For each input, the part of its record that comes from the search."""
    names = ("tokens", "lengths", "log_probs", "gumbels", "truncated", "threshold", "log_unsampled_mass")
    tokens, lengths, log_probs, gumbels, truncated, thresholds, unsampled = (
        samples[name].tolist() for name in names
    )
    weights = samples.weights().tolist()
    return [
        {
            "samples": [
                {
                    "text": text,
                    "log_prob": log_probs[i][j],
                    "weight": weights[i][j],
                    "truncated": truncated[i][j],
                    "gumbel": gumbels[i][j],
                    "tokens": tokens[i][j][: lengths[i][j]],
                }
                for j, text in enumerate(texts[i])
            ],
            "threshold": finite(thresholds[i]),
            "log_unsampled_mass": finite(unsampled[i]),
        }
        for i in range(len(texts))
    ]


def provenance(args: Namespace, model: TextModel, settings: dict[str, Any]) -> Record:
    """The part of a record that says how to make it again."""
    dtype = str(model.model.dtype).removeprefix("torch.")
    optional = {
        "special_tokens": args.special_tokens,
        "source_lang": model.languages.source,
        "target_lang": model.languages.target,
    }
    settings = settings | {name: value for name, value in optional.items() if value}
    return {
        "model": args.model,
        "settings": settings | {"prefix": args.prefix, "chat": args.chat, "dtype": dtype},
        "versions": {name: version(name) for name in ("sbs-decode", "transformers", "torch")},
    }


@contextmanager
def in_line_order(write: Callable[[int, Record], None]) -> Iterator[Callable[[dict[int, Record]], None]]:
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


def print_json(record: Record) -> None:
    # Escaping all but ASCII keeps a record on one line for every reader, under every locale.
    with naming_file("standard output"):
        sys.stdout.write(json.dumps(record, allow_nan=False) + "\n")
        sys.stdout.flush()


def print_table(record: Record) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    if not (samples := record["samples"]):
        return
    table = Table(
        Column("draw", justify="right", style="dim", no_wrap=True),
        Column("probability", justify="right", style="cyan", no_wrap=True),
        Column("output", overflow="fold"),
        box=None,
        header_style="dim",
    )
    first_draws: dict[str, int] = {}
    for draw, sample in enumerate(samples, 1):
        output = Text(visible(sample["text"]))
        if sample["truncated"]:
            output.append(" [cut off by --max-new-tokens]", "yellow")
        if (first := first_draws.setdefault(sample["text"], draw)) != draw:
            output.append(f" [as {first}, in other tokens]", "dim")
        table.add_row(str(draw), _probability(sample["log_prob"]), output)
    covered = sum(math.exp(sample["log_prob"]) for sample in samples)
    console = Console()
    with console.capture() as capture:
        console.print(Text(f"{record['line']}. {visible(record['input'])}", "bold"))
        console.print(table)
        console.print(Text(f" {covered:.1%} of all probability, seed {record['settings']['seed']}\n", "dim"))
    # Through `print`, the table lands above the progress bar.
    encoding = console.encoding
    print(capture.get().encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def finite(value: float) -> float | None:
    """JSON has no -inf."""
    return value if math.isfinite(value) else None


def visible(text: str) -> str:
    """Spell out line breaks and escape codes, so that they cannot break the table or steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _probability(log_prob: float) -> str:
    probability = Decimal(log_prob).exp()  # a float would underflow on long outputs
    return f"{probability:.4f}" if probability >= 0.001 else f"{probability:.1e}"
