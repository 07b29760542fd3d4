"""The records that the commands write, one per input."""

import math
from typing import Any

Record = dict[str, Any]

METRICS = ("bleu", "chrf", "entropy")
"""What `evaluate` estimates."""

# Only some runs write these, and readers go by whether they are there.
_OPTIONAL_FIELDS = ("acceptance", "mbr")


def finite(value: float) -> float | None:
    """JSON has no infinity."""
    return value if math.isfinite(value) else None


def with_carried_fields(record: Record, fields: Record) -> Record:
    """Add the other fields of an input. One whose name is taken gets `input_` in front of it."""
    record = dict(record)
    for name, value in fields.items():
        new_name = name
        while new_name in (*record, *_OPTIONAL_FIELDS) or (new_name != name and new_name in fields):
            new_name = f"input_{new_name}"
        record[new_name] = value
    return record


def identity(record: Record) -> Record:
    """What a record shares with all others of its run. The model's path and the batch size may change."""
    return {name: record[name] for name in ("model_revision", "inputs_digest")} | record["settings"]
