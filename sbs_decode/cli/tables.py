"""Records as tables for people."""

import io
import re
from decimal import Decimal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sbs_decode.cli.records import Record

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_METRICS = {"bleu": "BLEU", "chrf": "chrF", "entropy": "entropy (nats)"}
_ROW = "{:>5}  {:>23}  {:>23}  {:>23}  {:>7}  {:>7}\n"

ESTIMATES_HEADER = _ROW.format("line", *_METRICS.values(), "covered", "cut off")


def samples_table(record: Record, for_file: bool = False) -> str:
    if not (samples := record["samples"]):
        return ""
    settings, log_left = record["settings"], record["log_unsampled_mass"]
    masses = [Decimal(sample["log_mass"]).exp() for sample in samples]  # a float would underflow
    drawn, left = sum(masses, Decimal(0)), Decimal("-inf" if log_left is None else log_left).exp()
    is_conditional = settings.get("conditional")
    # What was not drawn may all spell one text, and under a grammar any part of it may be valid.
    same_text = left if settings["distinct"] == "text" else 0
    most_valid, least_valid = (drawn + left, drawn + same_text) if is_conditional else (1, 1)
    table = Table(
        Column("draw", justify="right", style="dim", no_wrap=True),
        *([Column("weight", justify="right", no_wrap=True)] if is_conditional else []),
        Column("probability", justify="right", style="cyan", no_wrap=True),
        Column("output", overflow="fold"),
        box=None,
        header_style="dim",
    )
    first_draws: dict[str, int] = {}
    for draw, (sample, mass) in enumerate(zip(samples, masses, strict=True), 1):
        output = Text(_visible(sample["text"]))
        if sample["truncated"]:
            output.append(" [cut off by --max-new-tokens]", "yellow")
        if (first := first_draws.setdefault(sample["text"], draw)) != draw:
            output.append(f" [as {first}, in other tokens]", "dim")
        weight = [f"{sample['weight']:.3f}"] if is_conditional else []
        table.add_row(str(draw), *weight, _span(mass / most_valid, (mass + same_text) / least_valid), output)
    title = record["input"] if isinstance(record["input"], str) else record["input"][-1]["content"]
    if is_conditional:
        footer = f"among valid outputs, which have {_span(drawn, drawn + left)} of all probability"
    else:
        footer = f"{drawn:.1%} of all probability"
    if record["capped"]:
        footer += ", no more texts within --max-draws"
    console = Console(file=io.StringIO(), width=120, color_system=None) if for_file else Console()
    with console.capture() as capture:
        console.print(Text(f"{record['line']}. {_visible(title)}", "bold"))
        console.print(table)
        console.print(Text(f" {footer}, seed {record['settings']['seed']}\n", "dim"))
    return capture.get().encode(console.encoding, "backslashreplace").decode(console.encoding)


def estimates_row(record: Record) -> str:
    def cell(estimate: Record) -> str:
        low, high = ("inf" if end is None else f"{end:.2f}" for end in estimate["interval"])
        return f"{estimate['value']:.2f} [{low}, {high}]"

    masses = (f"{record[name]:.1%}" for name in ("covered_mass", "truncated_mass"))
    row = _ROW.format(record.get("line", "mean"), *(cell(record[name]) for name in _METRICS), *masses)
    if record["kind"] != "mean":
        return row
    settings = record["settings"]
    return (
        f"{row}\n{record['level'] * 100:g}% intervals, k={settings['k']}, "
        f"temperature {settings['temperature']:g}, seed {settings['seed']}\n"
    ) + "".join(f"{_METRICS[name]}: {signature}\n" for name, signature in record["signatures"].items())


def comparison_table(record: Record) -> str:
    def span(ends: list[float | None]) -> str:
        low, high = (
            f"{sign}inf" if end is None else f"{end:+.2f}" for sign, end in zip("-+", ends, strict=True)
        )
        return f"[{low}, {high}]"

    row, level = "{:<14}  {:>7}  {:>7}  {:>7}  {:>18}  {:>18}\n".format, f"{record['level'] * 100:g}%"
    lines = [
        f"{letter}: {_visible(record[side]['file'])}\n" for letter, side in (("A", "first"), ("B", "second"))
    ]
    lines.append("\n" + row("", "A", "B", "A - B", "sampling noise", "paired bootstrap"))
    for name, label in _METRICS.items():
        each = record[name]
        values = f"{each['first']:.2f}", f"{each['second']:.2f}", f"{each['difference']:+.2f}"
        lines.append(row(label, *values, span(each["sampling_interval"]), span(each["bootstrap_interval"])))
    a, b = (record[side]["truncated_mass"] for side in ("first", "second"))
    lines.append(row("cut off", f"{a:.1%}", f"{b:.1%}", f"{a - b:+z.1%}", "", "").rstrip() + "\n")
    count = record["sentences"]
    return "".join(lines) + (
        f"\nsampling noise:   {level} interval for these {count} sentences, narrower with a larger k\n"
        f"paired bootstrap: {level} interval for other sentences like them, narrower with more of them\n"
    )


def _visible(text: str) -> str:
    """Spell out line breaks and escape codes, so that they cannot break the table or steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _span(low: Decimal, high: Decimal) -> str:
    """The bounds of a probability, as one number if they look alike."""
    ends = (f"{min(end, 1):.4f}" if end >= 0.001 else f"{end:.1e}" for end in (low, high))
    return " to ".join(dict.fromkeys(ends))
