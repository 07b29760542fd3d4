"""An engine turns the survivors of one step into the distributions of the next."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.layouts import PackedRows, Prefix, Prefixes
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import Blocks, NextTokens, Predictions


class Engine(ABC):
    """A distribution over sequences for each of `batch_size` inputs. It can be searched again and again.

    The search sees only beam slots. The engine decides which rows the model runs on, which by default
    are the distinct unfinished prefixes.
    """

    batch_size: int
    max_length: int
    temperature: float
    device: torch.device
    """Where the search keeps its state. It must support float64; the logits may live elsewhere."""
    has_fixed_shapes = False
    """Whether each new shape of a step's tensors is costly."""

    @abstractmethod
    def logits(self, prefixes: Prefixes) -> Tensor:
        """`[N, V]`, for the next token. Prefixes of length 0 start a search."""

    @abstractmethod
    def is_finished(self, prefixes: Prefixes) -> Tensor:
        """`[N]` bool: whether each prefix, of one token or more, is a whole sequence."""

    def logits_after(self, prefixes: Sequence[Prefix]) -> Tensor:
        """`[N, V]`, for unfinished prefixes of any lengths, outside a beam search.

        Here they are walked from the start, level by level. An engine that keeps every node does better.
        """
        level: list[Prefix] = [(index, ()) for index in range(self.batch_size)]
        parents, wanted = [*range(self.batch_size)], set(prefixes)
        found: dict[Prefix, Tensor] = {}
        while level:
            logits = self.logits(Prefixes(*(field.to(self.device) for field in Prefixes.of(level, parents))))
            rows, depth = {prefix: row for row, prefix in enumerate(level)}, len(level[0][1])
            found |= {prefix: logits[rows[prefix]].clone() for prefix in wanted & rows.keys()}
            level = sorted({(index, tokens[: depth + 1]) for index, tokens in wanted if len(tokens) > depth})
            parents = [rows[index, tokens[:-1]] for index, tokens in level]
        return torch.stack([found[prefix] for prefix in prefixes])

    def try_to_stagger(self) -> bool:
        """Let the next search put off the prefixes that may not survive, if this engine can.

        That search must have one beam per input, and `select_running` as its policy.
        """
        return False

    def start(self, searches: int, k: int) -> None:
        """Begin `searches` beams of width k, the same number for each input, at the empty prefix."""
        self._layout = PackedRows(self.batch_size, searches, k, self.device)
        self._blocks: Blocks | None = None

    def run(self, policy: Policy, beam: Nodes) -> tuple[Step, Predictions]:
        """One step: run the model, let the policy select, and follow its choice."""
        prefixes, rows = self._layout.prefixes, self._layout.rows
        depth = prefixes.tokens.shape[1]
        next_tokens = NextTokens(self.logits(prefixes), rows, self.temperature, depth, self._blocks)
        self._blocks, self.vocab_size = next_tokens.blocks, next_tokens.blocks.vocab_size
        step = policy(beam, next_tokens)
        self._layout.advance(step, self.is_finished)
        return step, next_tokens.predictions()

    @property
    def active(self) -> Tensor:
        """`[searches, k]`: the slots that hold an unfinished prefix."""
        return self._layout.active

    def is_done(self) -> bool:
        return self._layout.prefixes.tokens.shape[1] == self.max_length or not self.active.any()
