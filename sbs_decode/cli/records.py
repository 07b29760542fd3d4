"""The records that the commands write, one per input."""

from typing import Any

Record = dict[str, Any]

CORPUS = ("corpus-bleu", "corpus-chrf")
METRICS = ("bleu", "chrf", "ter", *CORPUS, "exact", "entropy")
MASSES = ("covered_mass", "truncated_mass")
SCORE_FIELDS = ("kind", "state", *MASSES)
# Only some runs write these, and readers go by whether they are there.
_OPTIONAL_FIELDS = ("error", "acceptance", "mbr", "draws", "root_key")
OUTPUT_FIELDS = ("samples", "threshold", "log_unsampled_mass", "capped", *_OPTIONAL_FIELDS)


def with_carried_fields(record: Record, fields: Record) -> Record:
    """Add the other fields of an input. One whose name is taken gets `input_` in front of it."""
    record = dict(record)
    for name, value in fields.items():
        new_name = name
        while new_name in (*record, *_OPTIONAL_FIELDS) or (new_name != name and new_name in fields):
            new_name = f"input_{new_name}"
        record[new_name] = value
    return record
