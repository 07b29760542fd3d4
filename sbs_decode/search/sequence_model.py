"""Any sequence model, given as two functions."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from sbs_decode.search.checks import check_count, check_temperature
from sbs_decode.search.engine import Engine
from sbs_decode.search.levels import LevelRunner
from sbs_decode.search.prefixes import Prefixes, Trie
from sbs_decode.search.table import Array, places


@dataclass(frozen=True)
class SequenceModel:
    """A distribution over sequences for each of `batch_size` inputs."""

    step: Callable[[Prefixes], Tensor]
    """The next token's logits, `[N, V]`, for unfinished prefixes. They need not be normalised."""
    is_finished: Callable[[Prefixes], Tensor]
    """`[N]` bool: whether each prefix, of one token or more, is a whole sequence."""
    max_length: int
    """The number of tokens after which a sequence is cut off."""
    batch_size: int = 1
    """The number of inputs. `Prefixes.inputs` says which of them each prefix belongs to."""
    temperature: float = 1.0
    """The logits are divided by it."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    """Where the search keeps its state. It must support float64; the logits may live elsewhere."""

    def __post_init__(self) -> None:
        check_count("max_length", self.max_length)
        check_count("batch_size", self.batch_size)
        check_temperature(self.temperature)


def engine_of(model: SequenceModel) -> Engine:
    """It shows the model each distinct unfinished prefix once."""
    runner = LevelRunner(model.step, model.device)
    sizes = model.batch_size, model.max_length, model.temperature, model.device
    return Engine(runner, _Rules(model, runner), *sizes)


@dataclass
class _Rules:
    model: SequenceModel
    runner: LevelRunner

    def scores(self, trie: Trie, prefixes: Array, logits: Tensor) -> Tensor:
        return logits

    def finished(self, trie: Trie, prefixes: Array) -> Array:
        order, children, _ = self.runner.extended(trie, np.unique(prefixes))
        return self.model.is_finished(children).cpu().numpy()[places(prefixes, order)]
