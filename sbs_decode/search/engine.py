"""All that a search knows of a model: what runs it, and the rules that shape its distribution."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.prefixes import Automaton, Trie
from sbs_decode.search.step import Policy, Step
from sbs_decode.search.table import Array
from sbs_decode.search.vocabulary import Predictions


class Runner(Protocol):
    """A model and its cache."""

    @property
    def mixes_depths(self) -> bool:
        """False once it is known that a pass takes prefixes of one length only."""

    def logits(self, trie: Trie, wanted: Array, live: Array | None) -> tuple[Array, Tensor]:
        """Those of the distinct prefixes `wanted` that one pass could take, and their logits `[N, V]`.

        It takes all if they have one length. The cache may forget what leads neither to them nor to `live`.
        """


class Rules(Protocol):
    """Processors and stopping criteria, for prefixes of any lengths."""

    def scores(self, trie: Trie, prefixes: Array, logits: Tensor) -> Tensor:
        """The logits of the distribution to sample. They may overwrite the model's."""

    def finished(self, trie: Trie, prefixes: Array) -> Array:
        """Whether each prefix, of one token or more, is a whole sequence."""


class Constraint(Automaton, Protocol):
    """A set of sequences, given by the states of their prefixes."""

    def allowed(self, states: Sequence[Any], vocab_size: int) -> Tensor:
        """`[N, V]` bool on the CPU: the tokens that may come next."""

    def is_complete(self, state: Any) -> bool:
        """Whether a sequence may end here."""


StaticSteps = Callable[[Nodes, Policy, Tensor | None], tuple[int, list[tuple[Step, Predictions]]]]
"""The size of the vocabulary and all steps of a beam, in fixed shapes, given any tokens to watch."""


@dataclass(frozen=True)
class Engine:
    """A distribution over sequences for each of `batch_size` inputs. It can be searched again and again."""

    runner: Runner
    rules: Rules
    batch_size: int
    max_length: int
    temperature: float
    device: torch.device
    """Where a beam keeps its state, and a sample its fields. It must support float64."""
    constraint: Constraint | None = None
    """What the distribution is conditioned on. Only the frontier can do that."""
    watched: Tensor | None = None
    """`[inputs, M]`: tokens whose probabilities are recorded at every step."""
    prefers_frontier: bool = False
    speculates: bool = False
    """Whether prefixes should wait or run ahead, since a pass costs more the more rows it has."""
    static_steps: StaticSteps | None = None
    guide: Any = None
    """An automaton whose `forced(state)` gives the tokens that will probably follow, for drafts."""
