"""A sample as one line, and as the rows of a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sbs_decode.samples import Samples

_SHOWN_SETTINGS = ("strategy", "temperature", "distinct_by", "conditional")
# A column's name, and the field `[B, k]` that fills it.
_ROW_COLUMNS = {
    "length": "lengths",
    "truncated": "truncated",
    "log_prob": "log_probs",
    "gumbel": "gumbels",
    "key_rank": "key_ranks",
}


def summary(samples: Samples) -> str:
    (batch_size, k), repeats = samples.valid.shape, samples.settings.get("repeats", 1)
    facts = {"inputs": batch_size // repeats, "repeats": repeats if repeats > 1 else None, "k": k}
    facts["fillers"] = int((~samples.valid).sum()) or None
    facts["draws"] = samples.draws and int(samples.draws.valid.sum())
    facts["longest"] = None if samples.tokens is None else samples.tokens.shape[2]
    facts["truncated"] = None if samples.truncated is None else int(samples.truncated.sum()) or None
    facts |= {name: samples.settings.get(name) for name in _SHOWN_SETTINGS}
    facts["device"] = None if samples.sequences.is_cpu else str(samples.sequences.device)
    return f"Samples({', '.join(f'{name}={value!r}' for name, value in facts.items() if value is not None)})"


def records(samples: Samples, tokenizer: Any) -> list[dict[str, Any]]:
    if not len(samples.valid):
        return []
    columns = {} if tokenizer is None and samples.text_codes is None else {"text": samples.texts(tokenizer)}
    if (samples.draws or samples).threshold is not None or samples.log_weights is not None:
        columns["weight"] = samples.weights().tolist()
    if samples.draws is not None or ("weight" in columns and samples.settings.get("conditional")):
        low, high = samples.probability_bounds()
        columns |= {"min_probability": low.tolist(), "max_probability": high.tolist()}
    columns |= {column: samples[name].tolist() for column, name in _ROW_COLUMNS.items() if name in samples}
    padded = {name: samples[name].tolist() for name in ("tokens", "token_log_probs") if name in samples}
    repeats = samples.settings.get("repeats", 1)

    def record(search: int, row: int) -> dict[str, Any]:
        length = columns["length"][search][row]
        return (
            {"input": search // repeats, "repeat": search % repeats, "row": row}
            | {column: values[search][row] for column, values in columns.items()}
            | {column: values[search][row][:length] for column, values in padded.items()}
        )

    return [record(search, row) for search, row in samples.valid.nonzero().tolist()]
