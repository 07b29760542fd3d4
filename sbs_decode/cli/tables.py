"""Records as tables for people."""

import io
import math
import re
from decimal import Decimal

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sbs_decode.cli.records import MASSES, Record

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LABELS = {"bleu": "BLEU", "chrf": "chrF", "ter": "TER", "entropy": "entropy (nats)"}
_LABELS |= {"corpus-bleu": "corpus BLEU", "corpus-chrf": "corpus chrF"}


def samples_table(record: Record, for_file: bool = False) -> str:
    if not (samples := record["samples"]):
        return f"{record['line']}. failed: it {_visible(record['error'])}\n\n" if "error" in record else ""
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
            output.append(
                " [incomplete]" if is_conditional is False else " [cut off by --max-new-tokens]", "yellow"
            )
        if (first := first_draws.setdefault(sample["text"], draw)) != draw:
            output.append(f" [as {first}, in other tokens]", "dim")
        weight = [f"{sample['weight']:.3f}"] if is_conditional else []
        table.add_row(str(draw), *weight, _span(mass / most_valid, (mass + same_text) / least_valid), output)
    title = record["input"] if isinstance(record["input"], str) else record["input"][-1]["content"]
    if is_conditional:
        footer = f"among valid outputs, which have {_span(drawn, drawn + left)} of all probability"
    else:
        footer = f"{drawn:.1%} of all probability" + " under the mask" * (is_conditional is False)
    if record["capped"]:
        footer += ", no more texts within --max-draws"
    console = Console(file=io.StringIO(), width=120, color_system=None) if for_file else Console()
    with console.capture() as capture:
        console.print(Text(f"{record['line']}. {_visible(title)}", "bold"))
        console.print(table)
        console.print(Text(f" {footer}, seed {record['settings']['seed']}\n", "dim"))
    return capture.get().encode(console.encoding, "backslashreplace").decode(console.encoding)


class ScoresTable:
    """The means lead, so the rows of single lines are held back until the end."""

    def __init__(self, metrics: list[str], shows_lines: bool) -> None:
        self._metrics, self._shows_lines = metrics, shows_lines
        self._rows: dict[int, str] = {}

    def render(self, record: Record) -> str:
        if "line" in record:
            cells = [
                f"{_number(record[name]['value'], name)} {_interval(record[name]['interval'], name)}"
                for name in self._metrics
            ]
            self._rows[record["line"]] = "\t".join(
                [str(record["line"]), *cells, *(f"{record[name]:.1%}" for name in MASSES)]
            )
            return ""
        rows = [["", "mean", "over inputs", "sampling noise"]]
        for name in self._metrics:
            spans = (_interval(record[name][kind], name) for kind in ("bootstrap_interval", "interval"))
            rows.append([_LABELS.get(name, name), _number(record[name]["value"], name), *spans])
        settings, covered, cut = record["settings"], *(record[name] for name in MASSES)
        facts = f"{record['level'] * 100:g}% intervals, {record['sentences']} lines"
        if "seed" in settings:
            facts += (
                f", k={settings['k']}, temperature {settings['temperature']:g}, seed {settings['seed']}\n"
            )
            facts += f"the outputs cover {covered:.1%} of the probability, and {cut:.1%} is cut off"
        signatures = "".join(
            f"{_LABELS[name]}: {text}\n" for name, text in record["signatures"].items() if name in _LABELS
        )
        if not self._shows_lines:
            self._rows.clear()
        lines = self.take_rows()
        return f"{_columns(rows)}\n{facts}\n{signatures}" + (lines and f"\n{lines}")

    def take_rows(self) -> str:
        rows = [self._rows.pop(line).split("\t") for line in sorted(self._rows)]
        header = ["line", *(_LABELS.get(name, name) for name in self._metrics), "covered", "cut off"]
        return _columns([header, *rows]) if rows else ""


def comparison_table(record: Record) -> str:
    rows = [["", "A", "B", "A - B", "paired bootstrap", "sampling noise"]]
    for name in record["metrics"]:
        each = record[name]
        values = (
            _number(each["first"], name),
            _number(each["second"], name),
            _number(each["difference"], name, "+"),
        )
        spans = (_interval(each[kind], name, "+") for kind in ("bootstrap_interval", "sampling_interval"))
        rows.append([_LABELS.get(name, _visible(name)), *values, *spans])
    a, b = (record[side]["truncated_mass"] for side in ("first", "second"))
    rows.append(["cut off", f"{a:.1%}", f"{b:.1%}", f"{a - b:+z.1%}", "", ""])
    level, count = f"{record['level'] * 100:g}%", record["sentences"]
    return (
        f"A: {_visible(record['first']['file'])}\nB: {_visible(record['second']['file'])}\n\n"
        f"{_columns(rows)}\n"
        f"paired bootstrap: {level} interval for other sentences like these, narrower with more of them\n"
        f"sampling noise:   {level} interval for these {count} sentences, narrower with a larger k\n"
    )


def _number(value: float, metric: str, sign: str = "") -> str:
    return f"{value:{sign}z.{2 if metric in _LABELS else 3}f}"


def _interval(ends: list[float | None], metric: str, sign: str = "") -> str:
    low, high = (
        limit if end is None else end for end, limit in zip(ends, (-math.inf, math.inf), strict=True)
    )
    return f"[{_number(low, metric, sign)}, {_number(high, metric, sign)}]"


def _columns(rows: list[list[str]]) -> str:
    """The first column is flush left, and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("   ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows)
    return "".join(f"{line.rstrip()}\n" for line in lines)


def _visible(text: str) -> str:
    """Spell out line breaks and escape codes, so that they cannot break the table or steer the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def _span(low: Decimal, high: Decimal) -> str:
    """The bounds of a probability, as one number if they look alike."""
    ends = (f"{min(end, 1):.4f}" if end >= 0.001 else f"{end:.1e}" for end in (low, high))
    return " to ".join(dict.fromkeys(ends))
