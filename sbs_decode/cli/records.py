"""What `sbs-decode sample` writes: one record per input, as a line of JSON or as a table."""

from __future__ import annotations

import json
import math
import re
import sys
from decimal import Decimal
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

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
    return [
        {
            "samples": [
                {
                    "text": text,
                    "log_prob": log_probs[i][j],
                    "truncated": truncated[i][j],
                    "gumbel": gumbels[i][j],
                    "tokens": tokens[i][j][: lengths[i][j]],
                }
                for j, text in enumerate(texts[i])
            ],
            "threshold": _finite(thresholds[i]),
            "log_unsampled_mass": _finite(unsampled[i]),
        }
        for i in range(len(texts))
    ]


def print_json(record: Record) -> None:
    # Escaping all but ASCII keeps a record on one line for every reader, under every locale.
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
    for draw, sample in enumerate(samples, 1):
        mark = " [cut off by --max-new-tokens]" if sample["truncated"] else ""
        output = Text.assemble(_visible(sample["text"]), (mark, "yellow"))
        table.add_row(str(draw), _probability(sample["log_prob"]), output)
    covered = sum(math.exp(sample["log_prob"]) for sample in samples)
    console = Console()
    with console.capture() as capture:
        console.print(Text(f"{record['line']}. {_visible(record['input'])}", "bold"))
        console.print(table)
        console.print(Text(f" {covered:.1%} of all probability, seed {record['settings']['seed']}\n", "dim"))
    # Through `print`, the table lands above the progress bar.
    encoding = console.encoding
    print(capture.get().encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def _finite(value: float) -> float | None:
    """JSON has no -inf."""
    return value if math.isfinite(value) else None


def _probability(log_prob: float) -> str:
    probability = Decimal(log_prob).exp()  # a float would underflow on long outputs
    return f"{probability:.4f}" if probability >= 0.001 else f"{probability:.1e}"


def _visible(text: str) -> str:
    """Spell out line breaks and escape codes, so that they cannot break the table or steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)
