"""A sample as the fields of the commands' JSON Lines, one record per input, and back."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.samples.fields import NO_CHARACTER

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

Record = dict[str, Any]

_ROW_FIELDS = ("text", "log_prob", "log_mass", "weight", "truncated", "gumbel", "tokens")
_DRAW_FIELDS = ("key_rank", "log_prob", "truncated", "gumbel", "tokens")
_OF_THE_SEARCH = ("threshold", "log_unsampled_mass")
_MOST_LINES = 100_000_000
_FILLER = {
    "text": "",
    "log_prob": -math.inf,
    "truncated": False,
    "gumbel": -math.inf,
    "tokens": [],
    "key_rank": -1,
}
DAMAGE = (LookupError, TypeError, ValueError, AttributeError, OverflowError, RuntimeError)
"""What reading a record of the wrong shape can raise."""


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def to_records(samples: Samples, texts: list[list[str]]) -> list[Record]:
    draws = samples.draws or samples
    records: list[Record] = [
        {"samples": []}
        | {name: finite(float(draws[name][index])) for name in _OF_THE_SEARCH}
        | {"capped": capped, "root_key": str(int(draws["root_keys"][index]))}
        for index, capped in enumerate(samples.capped.tolist())
    ]
    log_masses, has_more = samples.log_masses.tolist(), (draws.valid.sum(1) > samples.valid.sum(1)).tolist()
    for row in samples.records():
        index, place = row["input"], row["row"]
        row.update(text=texts[index][place], log_mass=log_masses[index][place])
        records[index]["samples"].append({name: row[name] for name in _ROW_FIELDS})
    for row in draws.records() if any(has_more) else ():
        if has_more[row["input"]]:
            records[row["input"]].setdefault("draws", []).append({name: row[name] for name in _DRAW_FIELDS})
    if (acceptance := samples.acceptance) is not None:
        for record, value in zip(records, acceptance.value.tolist(), strict=True):
            record["acceptance"] = value
    return records


def from_records(cls: type[Samples], records: Sequence[Record], name: str) -> Samples:
    """The sample of some records of one run, none of them blank. `name` is that of their file."""
    try:
        return _from_records(cls, records)
    except DAMAGE as error:
        if len(records) > 1:  # find the one at fault
            for record in records:
                from_records(cls, [record], name)
        raise InputError(f"the record of line {records[0]['line']} in {name} is damaged") from error


class Run:
    """The records of one run of `sample`, for `score` and for `Samples.load`."""

    def __init__(self, name: str) -> None:
        self.name, self.count, self.has_means = name, 0, False
        self.lines: set[int] = set()

    def read(self, texts: Iterable[str]) -> Iterator[tuple[str, Record]]:
        """Each record that has outputs, and its place in the file. A blank input has none."""
        first = None
        for number, text in enumerate(texts, 1):
            origin, text = f"line {number} of {self.name}", text.lstrip("\ufeff").rstrip()
            if not text or (record := _parsed(text, origin)) is None:
                self.has_means |= bool(text)
                continue
            line, first, own = record["line"], first or run_of(record), run_of(record)
            if name := next((name for name in first | own if first.get(name) != own.get(name)), None):
                change = f"{name} was {first.get(name)!r} and is now {own.get(name)!r}"
                raise InputError(f"{origin} is of another run ({change})")
            if line in self.lines:
                raise InputError(f"{origin} repeats a record: a file must hold one run")
            if has_error(record):
                raise InputError(f"line {line} failed in `sample`: run that command again to finish it")
            self.lines.add(line)
            self.count = max(self.count, _line_count(record))
            if record["samples"]:
                yield origin, record

    @property
    def shortfall(self) -> str | None:
        """A record of means ends a run of `evaluate`, in which blank lines have no record."""
        if self.has_means or len(self.lines) == self.count:
            return None
        return f"{self.name} holds only {len(self.lines)} of its run's {self.count} lines"


def load(cls: type[Samples], path: str | os.PathLike[str]) -> Samples:
    run = Run(str(path))
    try:
        with open(path, encoding="utf-8") as file:
            records = sorted((record for _, record in run.read(file)), key=lambda each: each["line"])
    except UnicodeError:
        raise InputError(f"{path} is damaged, or is not UTF-8 text") from None
    if run.shortfall or not records:
        raise InputError(f"{run.shortfall or f'{path} holds no outputs'}: finish the run that writes it")
    return from_records(cls, records, run.name)


def has_error(record: Record) -> bool:
    """Whether its search failed. In a record of 0.2.0, which has no count, `error` is a user's field."""
    return "error" in record and "inputs_count" in record


def run_of(record: Record) -> Record:
    """What all records of one run share. The model's path and the batch size may change."""
    return {name: record.get(name) for name in ("model_revision", "inputs_digest")} | record["settings"]


def _line_count(last: Record) -> int:
    """How many lines a run had, as far as its last record tells."""
    return count if isinstance(count := last.get("inputs_count"), int) else last["line"]


def _parsed(text: str, origin: str) -> Record | None:
    """A checked record of outputs, or None for one of means."""
    try:
        record = json.loads(text)
    except (RecursionError, ValueError):
        record = None
    match record:
        case {"format_version": version} if version != 1:
            raise InputError(f"{origin} has format version {version!r}, and this release reads 1")
        case {"kind": "mean"} if "line" not in record:
            return None
        case {"kind": "sentence"} if "samples" not in record:
            raise InputError(
                f"{origin} holds only scores: give it to `compare`, or run `evaluate` with --keep-outputs"
            )
        case {"line": int(line), "input": _, "samples": [*rows], "settings": {"k": int(k)}, "versions": {}}:
            has_texts = all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in rows)
            if has_texts and len(rows) <= k and 0 < line <= _line_count(record) <= _MOST_LINES:
                return record
    raise InputError(f"{origin} is damaged, or is not a record of `sample`")


def _from_records(cls: type[Samples], records: Sequence[Record]) -> Samples:
    recorded = records[0]["settings"]
    settings = {name: value for name, value in recorded.items() if name not in ("k", "seed", "distinct")}
    is_keyed, k = recorded.get("distinct") == "text", recorded["k"]
    settings |= {"strategy": "stochastic_beam"} | ({"distinct_by": "text"} if is_keyed else {})
    has_draws = all("root_key" in each for each in records)  # 0.2.0 kept one draw for each text
    inputs = [_draws_of(each, has_draws) for each in records]
    width = max(k, *map(len, inputs))
    rows = [row for each in inputs for row in [*each, *[_FILLER] * (width - len(each))]]

    def column(name: str, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor([row[name] for row in rows], dtype=dtype).view(-1, width)

    tokens = _padded([row["tokens"] for row in rows], 0).unflatten(0, (-1, width))
    codes = _padded([[*map(ord, row["text"])] for row in rows], NO_CHARACTER).int()
    fields: dict[str, Any] = {
        name: torch.tensor(
            [-math.inf if each[name] is None else each[name] for each in records], dtype=torch.float64
        )
        for name in _OF_THE_SEARCH
    }
    fields["line_numbers"] = torch.tensor([each["line"] for each in records])
    if has_draws:
        fields["root_keys"] = torch.tensor([int(each["root_key"]) for each in records])
    if "max_new_tokens" in settings:
        fields["max_length"] = torch.full((len(records),), settings["max_new_tokens"])
    if is_keyed:
        fields |= {"key_ranks": column("key_rank", torch.long), "keys_wanted": torch.full((len(records),), k)}
    samples = cls.from_rows(
        tokens=tokens,
        text_codes=codes.unflatten(0, (-1, width)),
        lengths=torch.tensor([len(row["tokens"]) for row in rows]).view(-1, width),
        log_probs=column("log_prob"),
        valid=column("key_rank") >= 0,
        truncated=column("truncated", torch.bool),
        gumbels=column("gumbel"),
        settings=settings,
        **fields,
    ).by_key()
    if has_draws or not is_keyed:
        return samples
    rows = [row for each in records for row in [*each["samples"], *[_FILLER | {"weight": 0}] * k][:k]]
    log_probs = column("log_prob")
    return replace(
        samples, log_probs=log_probs, sequences_scores=log_probs.flatten(), log_weights=column("weight").log()
    )


def _draws_of(record: Record, has_draws: bool) -> list[Record]:
    outputs = record["samples"]
    if has_draws and "draws" in record:
        return [draw | {"text": outputs[draw["key_rank"]]["text"]} for draw in record["draws"]]
    return [
        each | {"key_rank": rank, "log_prob": each.get("log_mass", each["log_prob"])}
        for rank, each in enumerate(outputs)
    ]


def _padded(rows: list[list[int]], filler: int) -> Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler)
    for row, values in zip(table, rows, strict=True):
        row[: len(values)] = values
    return torch.from_numpy(table)
