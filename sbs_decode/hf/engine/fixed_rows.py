"""A beam search on an accelerator: every slot has a row, active or not, so that no step waits for the device.

After `optimize`, a whole step is compiled into one graph: the model, its processors and the selection.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.search import select
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import Blocks, NextTokens, Predictions
from sbs_decode.hf import compat
from sbs_decode.hf.engine.groups import FullGrid
from sbs_decode.hf.engine.masked_cache import MaskedCache
from sbs_decode.hf.engine.tree import TreeDecoder
from sbs_decode.hf.generate.stock_processors import acts_at, precomputed, processed, reads_only_scores
from sbs_decode.strategies.watching import Watching

COMPILE_OPTIONS: dict[str, Any] = {"mode": "reduce-overhead"}
_STEPS_PER_CHECK = 6


class _Rows(NamedTuple):
    active: Tensor
    """`[B, k]`"""
    tokens: Tensor
    """`[B, k]`: the last of each row."""
    paths: Tensor
    """`[B * k, L]`, as far as the token before that."""


class FixedRows:
    """Runs the steps of a search on a tree decoder, with processors that read no tokens."""

    def __init__(
        self,
        decoder: TreeDecoder[MaskedCache],
        processors: list[Any],
        eos_tokens: list[int],
        temperature: float,
        is_compiled: bool,
    ) -> None:
        self.decoder, self.is_compiled = decoder, is_compiled
        self.processors = [precomputed(each, decoder.prefill.logits) for each in processors]
        self.temperature, self.device = temperature, decoder.device
        self.eos_tokens = torch.tensor(eos_tokens, dtype=torch.long).to(self.device)
        self.blocks = Blocks(decoder.prefill.logits.shape[1], self.device)
        self._counts = torch.arange(0, device=self.device)
        self._no_row = torch.full((), -1, device=self.device)

    @property
    def active(self) -> Tensor:
        return self._rows.active

    def is_done(self) -> bool:
        """The one question for which the search waits on the device."""
        if self._depth == self.decoder.prefill.request.max_new_tokens:
            return True
        return self._depth > 0 and self._depth % _STEPS_PER_CHECK == 0 and not self.active.any()

    def start(self, searches: int, k: int) -> None:
        tree, request = self.decoder.tree, self.decoder.prefill.request
        self.decoder.restart()
        self._depth, self._groups = 0, FullGrid(searches, k, self.device)
        self._slots = torch.arange(searches * k, device=self.device).view(searches, k)
        self._arguments = self.decoder.arguments_for(self._groups.inputs)
        longest = tree.prompt_length + (request.max_new_tokens if self.is_compiled else 1)
        paths = F.pad(tree.prompt_paths, (0, tree.buffers.size(longest) - tree.prompt_length))
        self._rows = _Rows(self._slots % k == 0, self._slots, paths[self._groups.inputs])

    def run(self, policy: Policy, beam: Nodes) -> tuple[Step, Predictions]:
        tree, rows, depth = self.decoder.tree, self._rows, self._depth
        self._depth += 1
        length = self.decoder.prefill.request.prompts.shape[1] + depth
        processors = [each for each in self.processors if acts_at(each, length)]
        if depth == 0:
            logits = processed(self.decoder.prefill.logits[self._groups.inputs], processors, length)
            step, predictions, self._rows = self._select(policy, beam, logits, rows, depth)
            return step, predictions

        paths, place = tree.compact(self._groups, rows.paths, depth), tree.prompt_length + depth - 1
        if place == paths.shape[1]:
            paths = F.pad(paths, (0, tree.buffers.size(place + 1) - place))
        if len(self._counts) < (needed := max(tree.capacity, paths.shape[1])):
            self._counts = torch.arange(needed, device=self.device)
        rows = rows._replace(paths=paths)
        # As tensors, the counts are inputs of a graph and not part of it.
        counts = self._counts[tree.reserve(self._groups)], self._counts[place]
        with self.decoder.routed():
            is_plain = (policy.policy if isinstance(policy, Watching) else policy) is select
            if self.is_compiled and is_plain and all(map(reads_only_scores, processors)):
                step, predictions, self._rows = self._replay(policy, beam, rows, counts, processors)
            else:
                step, predictions, self._rows = self._step(
                    policy, beam, rows, counts, processors, (place, length, depth)
                )
        return step, predictions

    def _replay(
        self, policy: Policy, beam: Nodes, rows: _Rows, counts: tuple[Tensor, Tensor], processors: list[Any]
    ) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        with compat.many_compilations():
            outputs = _compiled_step()(self, policy, beam, rows, counts, processors)
        return _cloned(outputs)  # the next replay overwrites them

    def _step(
        self,
        policy: Policy,
        beam: Nodes,
        rows: _Rows,
        counts: tuple[Tensor, Tensor],
        processors: list[Any],
        integers: tuple[int, int, int] | None = None,
    ) -> tuple[Step, Predictions, _Rows]:
        """`counts` are the first new entry and the new tokens' place in their paths.

        Outside a graph the `integers` give that place, the length with the prompt and the depth, since a
        model or a processor would wait to read a tensor.
        """
        first_entry, column = counts
        place, length, depth = integers or (column, 1, 1)
        entries = self._groups.columns + first_entry
        rows = rows._replace(paths=rows.paths.index_copy(1, column[None], entries[:, None]))
        logits = self.decoder.forward(rows.tokens.view(-1, 1), self._arguments, entries, rows.paths, place)
        return self._select(policy, beam, processed(logits, processors, length), rows, depth)

    def _select(
        self, policy: Policy, beam: Nodes, logits: Tensor, rows: _Rows, depth: int
    ) -> tuple[Step, Predictions, _Rows]:
        row_of_slot = self._slots.where(rows.active, self._no_row)
        next_tokens = NextTokens(logits, row_of_slot, self.temperature, depth, self.blocks)
        step = policy(beam, next_tokens)
        by_slot = (each.view_as(row_of_slot) for each in (next_tokens.entropies, next_tokens.largest_logits))
        active = step.grew(rows.active) & torch.isin(step.tokens, self.eos_tokens, invert=True)
        paths = rows.paths.unflatten(0, active.shape)
        paths = paths.gather(1, step.parents[..., None].expand_as(paths)).flatten(0, 1)
        return step, Predictions(row_of_slot, *by_slot), _Rows(active, step.tokens, paths)


@functools.cache
def _compiled_step() -> Callable[..., Any]:
    return torch.compile(FixedRows._step, fullgraph=True, dynamic=False, **COMPILE_OPTIONS)


def _cloned(value: Any) -> Any:
    if isinstance(value, tuple):
        parts = [*map(_cloned, value)]
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    return value if value is None else value.clone()
