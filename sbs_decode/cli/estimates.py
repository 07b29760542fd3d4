"""One input's `Estimate` as JSON, and back."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor

from sbs_decode.cli.records import Record, finite
from sbs_decode.errors import InputError
from sbs_decode.estimators.intervals import Estimate


def figures(estimate: Estimate, row: int | tuple[()]) -> Record:
    """What a reader of the records sees."""
    assert estimate.stderr is not None
    assert estimate.interval is not None
    return {
        "value": float(estimate.value[row]),
        "stderr": finite(float(estimate.stderr[row])),
        "interval": [finite(float(end[row])) for end in estimate.interval],
        "bounds": [finite(float(end[row])) for end in estimate.bounds],
    }


def state(estimate: Estimate, row: int) -> Record:
    """All that `mean` needs of an input, with numbers as text, which can hold an infinity."""

    def dump(value: Any) -> Any:
        if isinstance(value, Tensor):
            return dump(value[row].tolist())
        return [*map(dump, value)] if isinstance(value, list | tuple) else repr(value)

    return {name: dump(value) for name in _TENSOR_FIELDS if (value := getattr(estimate, name)) is not None}


def mean(states: Sequence[Record], level: float) -> Estimate:
    def numbers(value: Any) -> Any:
        return [*map(numbers, value)] if isinstance(value, list | tuple) else float(value)

    def restore(kind: Any, rows: Sequence[Any]) -> Any:
        if kind is Tensor:
            return torch.tensor(numbers(rows), dtype=torch.float64)
        return kind(*(restore(Tensor, column) for column in zip(*rows, strict=True)))

    if any(each.keys() | {"allowance"} != _TENSOR_FIELDS.keys() for each in states):
        raise InputError("the run was begun by a release with other intervals: choose another `output`")
    kinds = {name: kind for name, kind in _TENSOR_FIELDS.items() if all(name in each for each in states)}
    values = {name: restore(kind, [each[name] for each in states]) for name, kind in kinds.items()}
    return Estimate(**values, level=level).mean()


_HINTS = get_type_hints(Estimate)
# Each is a tensor or a named tuple of tensors, and only `allowance` is ever missing from a search's.
_TENSOR_FIELDS = {
    field.name: (*get_args(_HINTS[field.name]), _HINTS[field.name])[0]
    for field in fields(Estimate)
    if field.name not in ("level", "ends")  # only conditional estimates have `ends`
}
