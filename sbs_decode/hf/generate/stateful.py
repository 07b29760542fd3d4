"""The protocol by which a logits processor with state follows a beam."""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sbs_decode.core.layouts import Prefix

_MIN_KEPT_STATES = 256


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


class WithStates:
    """Calls a stateful processor on any rows. It keeps recent states, so a beam's row advances once."""

    def __init__(self, processor: StatefulLogitsProcessor, prompt_length: int) -> None:
        self._processor, self._prompt_length = processor, prompt_length
        self._states: OrderedDict[Prefix, Any] = OrderedDict()

    def __call__(self, ids: Tensor, scores: Any, inputs: Tensor) -> Tensor:
        states = [*map(self._state, inputs.tolist(), map(tuple, ids[:, self._prompt_length :].tolist()))]
        while len(self._states) > max(_MIN_KEPT_STATES, 2 * len(states)):
            self._states.popitem(last=False)
        return self._processor.process(states, scores)

    def _state(self, index: int, tokens: tuple[int, ...]) -> Any:
        states, known = self._states, len(tokens)
        while known and (index, tokens[:known]) not in states:
            known -= 1
        if (index, tokens[:known]) not in states:
            states[index, ()] = self._processor.start(index)
        for length in range(known, len(tokens)):
            parent = states[index, tokens[:length]]
            states[index, tokens[: length + 1]] = self._processor.advance(parent, tokens[length])
        states.move_to_end((index, tokens))
        return states[index, tokens]
