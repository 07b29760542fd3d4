"""A sample as the fields of the commands' JSON Lines, one record per input, and back."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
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


def load(cls: type[Samples], path: str | os.PathLike[str]) -> Samples:
    try:
        with open(path, encoding="utf-8-sig") as file:
            records = [json.loads(line.lstrip("\ufeff")) for line in file if line.strip()]
        inputs = sorted((each for each in records if "line" in each), key=lambda each: each["line"])
        lines, drawn = [each["line"] for each in inputs], [each for each in inputs if each["samples"]]
        [(version, _)] = {
            (each["format_version"], json.dumps(run_of(each), sort_keys=True)) for each in inputs
        }
    except DAMAGE:
        raise InputError(f"{path} is damaged, or is not the JSON Lines of one run of `sample`") from None
    if failed := next(filter(has_error, inputs), None):
        raise InputError(f"line {failed['line']} failed in {path}: run the command again to finish it")
    if version != 1:
        raise InputError(f"{path} has format version {version!r}, and this release reads 1")
    # A last record of means shows a finished run of `evaluate`, in which blank lines have no record.
    if len(inputs) == len(records) and lines != [*range(1, line_count(inputs[-1]) + 1)]:
        raise InputError(f"{path} does not hold each of its lines once: finish the run that writes it")
    return from_records(cls, drawn, str(path))


def has_error(record: Record) -> bool:
    """Whether its search failed. In a record of 0.2.0, which has no count, `error` is a user's field."""
    return "error" in record and "inputs_count" in record


def run_of(record: Record) -> Record:
    """What all records of one run share. The model's path and the batch size may change."""
    return {name: record.get(name) for name in ("model_revision", "inputs_digest")} | record["settings"]


def line_count(last: Record) -> int:
    """How many lines a run had, as far as its last record tells."""
    return count if isinstance(count := last.get("inputs_count"), int) else last["line"]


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
