"""The prefixes that a search in rounds has seen, and what it knows of their next tokens."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

# How far a sum of float32 probabilities may be from the truth, as a share of their total.
_LOG_ROUNDING = math.log(1e-6)
_LOG_MAX_VOCABULARY = math.log(2**19)


def log_sum(values: Collection[float]) -> float:
    largest = max(values, default=-math.inf)
    if math.isinf(largest):
        return largest
    return largest + math.log(sum([math.exp(value - largest) for value in values]))


def log_difference(larger: float, smaller: float) -> float:
    """log(exp(larger) - exp(smaller)), or -inf if that is not positive."""
    return larger + math.log(-math.expm1(smaller - larger)) if smaller < larger else -math.inf


@dataclass(eq=False, slots=True)
class Node:
    """A prefix. The mass of the next tokens that are not `known` is only bounded: where the known ones hold
    nearly all, 1 minus their sum is nothing but rounding."""

    parent: Node | None = None
    token: int = -1
    log_prob: float = 0.0
    known: dict[int, float] = field(default_factory=dict)
    """log p(token | prefix) of each token that the engine has listed or drawn here."""
    log_most: float = 0.0
    log_least: float = -math.inf
    """The two bounds on the conditional mass of all other tokens."""
    children: dict[int, Node] = field(default_factory=dict)
    log_suffix_prob: float = -math.inf
    """Of one sequence through here, after its next token: a guess at how often continuations repeat."""

    def child(self, token: int) -> Node:
        if token not in self.children:
            self.children[token] = Node(self, token, self.log_prob + self.known[token])
        return self.children[token]

    def steps(self) -> list[tuple[Node, int]]:
        """The path from the root, as pairs of a prefix and its next token."""
        steps, node = [], self
        while node.parent is not None:
            steps.append((node.parent, node.token))
            node = node.parent
        return steps[::-1]

    def list_tokens(self, top: Mapping[int, float], log_mass: float) -> dict[int, float]:
        """Take in the likeliest unknown tokens, given the mass of all. Returns those that are possible."""
        listed = {token: log_prob for token, log_prob in top.items() if log_prob > -math.inf}
        self.known |= listed
        log_rest, log_error = log_difference(log_mass, log_sum(listed.values())), log_mass + _LOG_ROUNDING
        log_cap = min(top.values(), default=0.0) + _LOG_MAX_VOCABULARY
        self.log_most = min(log_sum([log_rest, log_error]), log_cap)
        self.log_least = min(log_difference(log_rest, log_error), log_cap)
        return listed

    def add_drawn(self, token: int, log_prob: float) -> None:
        """Take in a token that was drawn from among the unknown ones."""
        self.known[token] = log_prob
        self.log_least = log_difference(self.log_least, log_prob)
        if log_prob < self.log_most:  # two replies may round the same step differently
            self.log_most = log_difference(self.log_most, log_prob)

    def restore(self, token: int, log_prob: float, log_residual: float) -> Node:
        """Take in a step of an earlier sample, and return its child."""
        self.known[token] = log_prob
        self.log_most = log_residual
        self.log_least = log_difference(log_residual, _LOG_ROUNDING + math.log(2))
        return self.child(token)

    def log_residual(self, taken: Collection[int]) -> float:
        """The conditional mass of all next tokens but these."""
        return log_sum([self.log_most, *(each for token, each in self.known.items() if token not in taken)])
