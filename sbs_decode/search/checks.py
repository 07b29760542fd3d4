"""Checks of the arguments that every entry point shares."""

import math
import numbers
from typing import Any

from sbs_decode.errors import InputError

MAX_K = 100_000


def as_python(value: Any) -> Any:
    """A tensor or an array as Python's own numbers and lists, and any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise InputError(f"{name} must be an integer of at least {least}, got {value!r}")


def counts_per_input(name: str, value: Any, batch_size: int, least: int = 1) -> list[int]:
    """One count for each input, from that or from one for all."""
    value = as_python(value)
    counts = list(value) if isinstance(value, list | tuple) else [value] * batch_size
    if len(counts) != batch_size:
        raise InputError(
            f"got {len(counts)} values of {name} for {batch_size} inputs: pass one, or one per input"
        )
    for count in counts:
        check_count(name, count, least)
    return counts


def check_k(k: int) -> None:
    check_count("k", k)
    if k > MAX_K:
        raise InputError(f"k={k} is above the limit of {MAX_K}")


def check_temperature(value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"temperature must be a finite number above 0, got {value!r}")
