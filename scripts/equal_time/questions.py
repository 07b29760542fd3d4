"""Seeded arithmetic questions whose answers are computed, easy enough for a very small model."""

import operator
import random
import re
from typing import NamedTuple

_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_PLACES = ["box", "basket", "bag", "drawer", "crate"]
_THINGS = ["apples", "pencils", "coins", "books", "marbles", "eggs"]


class Question(NamedTuple):
    prompt: str | list[dict[str, str]]
    answer: int


def short_question(seed):
    """One operation, after an example that shows that the answer is a bare number."""
    rng = random.Random(seed)
    sign = rng.choice([*_OPERATIONS])
    small, large = sorted(rng.randint(2, 12 if sign == "*" else 30) for _ in range(2))
    return Question(f"4 + 9 = 13\n{large} {sign} {small} =", _OPERATIONS[sign](large, small))


def word_problem(seed):
    """Two operations, with a request for the steps."""
    rng = random.Random(seed)
    place, things = rng.choice(_PLACES), rng.choice(_THINGS)
    start, added, removed = rng.randint(5, 12), rng.randint(2, 9), rng.randint(2, 5)
    text = (
        f"A {place} has {start} {things}. We add {added} more {things}, and then take out {removed}. "
        f"How many {things} are in the {place} now? Think step by step."
    )
    return Question([{"role": "user", "content": text}], start + added - removed)


def last_number(text):
    numbers = re.findall(r"-?\d+(?:\.\d+)?", text)
    return float(numbers[-1]) if numbers else None
