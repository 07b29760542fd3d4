"""The protocol by which a logits processor with state follows a beam."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor


class StatefulLogitsProcessor(ABC):
    """A processor that leaves its state to the search, which keeps one for each prefix.

    Pass it in `logits_processor`. Where a prefix forks, its state is advanced once for each child.
    """

    @abstractmethod
    def start(self, index: int) -> Any:
        """The state of input number `index` before any token is generated."""

    @abstractmethod
    def advance(self, state: Any, token: int) -> Any:
        """The state after one more token. `state` itself must be left as it is."""

    @abstractmethod
    def process(self, states: Sequence[Any], scores: Tensor) -> Tensor:
        """The new scores `[N, V]` for the next token, given the state of each of N prefixes."""
