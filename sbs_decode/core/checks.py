"""Checks of the arguments that every entry point shares."""

import math
import numbers

from sbs_decode.errors import InputError

MAX_K = 100_000


def check_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
        raise InputError(f"{name} must be an integer of at least 1, got {value!r}")


def check_k(k: int) -> None:
    check_count("k", k)
    if k > MAX_K:
        raise InputError(f"k={k} is above the limit of {MAX_K}")


def check_temperature(value: object) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"temperature must be a finite number above 0, got {value!r}")
