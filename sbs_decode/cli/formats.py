"""Records as text for other programs."""

import re
from collections.abc import Callable
from typing import NamedTuple

from sbs_decode.cli.records import Record


class Format(NamedTuple):
    render: Callable[[Record], str]
    is_numbered: bool = True
    """Whether each piece names its input. Otherwise a missing piece would shift all later ones."""
    held_back: Callable[[], str] = str
    """What `render` has kept for the end, if the run does not get there."""


def mbr_line(record: Record) -> str:
    return _one_line(record["mbr"]) + "\n"


def nbest_lines(record: Record) -> str:
    """A list in Moses' layout, likeliest first. A blank input has an empty entry, so no id is missing."""
    samples = record["samples"] or [{"text": "", "log_prob": 0.0, "weight": 1.0}]
    lines = []
    for sample in sorted(samples, key=lambda sample: -sample["log_prob"]):
        text = re.sub(r"\|{3,}", lambda bars: "&#124;" * len(bars[0]), _one_line(sample["text"]))
        features = f"LogProb= {sample['log_prob']} Weight= {sample['weight']}"
        lines.append(f"{record['line'] - 1} ||| {text} ||| {features} ||| {sample['log_prob']}\n")
    return "".join(lines)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines()).strip()
