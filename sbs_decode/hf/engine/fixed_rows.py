"""A beam search on an accelerator: every slot has a row, active or not, so that no step waits for the device.

After `optimize`, a whole step is compiled into one graph: the model, its processors and the selection.
"""

import functools
import textwrap
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.engine.buffers import ReusedBuffers
from sbs_decode.hf.engine.masked_cache import MaskedCache
from sbs_decode.hf.engine.tree import TreeRunner
from sbs_decode.hf.generate.groups import FullGrid
from sbs_decode.hf.generate.rows import GridRows
from sbs_decode.hf.generate.rules import RequestRules
from sbs_decode.hf.generate.stock_processors import (
    acts_at,
    precomputed,
    processed,
    reads_no_tokens,
    reads_only_scores,
)
from sbs_decode.search.gumbel import Nodes
from sbs_decode.search.step import Policy, Step
from sbs_decode.search.vocabulary import Blocks, NextTokens, Predictions

# With padded strides, inductor can write a buffer in one layout and read it in another.
COMPILE_OPTIONS: dict[str, Any] = {"options": {"triton.cudagraphs": True, "comprehensive_padding": False}}
_STEPS_PER_CHECK = 6
_WATCHED_BUCKET = 64  # tokens; a compiled step serves one shape


class _Rows(NamedTuple):
    active: Tensor
    """`[B, k]`"""
    tokens: Tensor
    """`[B, k]`: the last of each row."""
    paths: Tensor
    """`[B * k, L]`, as far as the token before that."""


class FixedRows:
    """Takes the steps of a beam, under rules that do not need the host."""

    def __init__(self, runner: TreeRunner[MaskedCache], rules: RequestRules) -> None:
        self.runner, self.rules, self.device = runner, rules, runner.device
        self.processors = [precomputed(each, runner.prefill.logits) for each in rules.processors]
        self.temperature = rules.temperature
        self.eos_tokens = torch.tensor(rules.eos_tokens, dtype=torch.long).to(self.device)
        self.blocks = Blocks(runner.prefill.logits.shape[1], self.device)
        self._counts = torch.arange(0, device=self.device)
        self._no_row = torch.full((), -1, device=self.device)

    @property
    def is_compiled(self) -> bool:
        buffers = self.runner.cache.buffers
        return isinstance(buffers, ReusedBuffers) and not buffers.has_failed

    def __call__(
        self, beam: Nodes, policy: Policy, watched: Tensor | None
    ) -> tuple[int, list[tuple[Step, Predictions]]]:
        cache, request, (searches, k) = self.runner.cache, self.runner.prefill.request, beam.gumbels.shape
        self.runner.restart()
        self._policy = policy
        self._groups = FullGrid(cache.batch_size, searches // cache.batch_size * k, self.device)
        self._watched = None if watched is None else F.pad(watched, (0, -watched.shape[2] % _WATCHED_BUCKET))
        self._slots = torch.arange(searches * k, device=self.device).view(searches, k)
        self._arguments = self.runner.arguments_for(self._groups.inputs)
        longest = cache.prompt_length + (request.max_new_tokens if self.is_compiled else 1)
        paths = F.pad(cache.prompt_paths, (0, cache.buffers.size(longest) - cache.prompt_length))
        rows, steps = _Rows(self._slots % k == 0, self._slots, paths[self._groups.inputs]), []
        read = (
            GridRows(request.prompts[self._groups.inputs], self._groups) if self.rules.reads_tokens else None
        )
        for depth in range(request.max_new_tokens):
            # The one question for which the search waits on the device.
            if depth and depth % _STEPS_PER_CHECK == 0 and not rows.active.any():
                break
            step, predictions, rows = self._run(beam, rows, depth, read)
            if read:
                ids = torch.cat([_of_parents(read.ids, step), step.tokens.view(-1, 1)], 1)
                read = GridRows(ids, self._groups)
                for stops in self.rules.criteria:
                    rows = rows._replace(active=rows.active & ~stops(read, None).view(searches, k))
                step = step._replace(finished=(~rows.active).long())
            if watched is not None:
                predictions = predictions._replace(watched=predictions.watched[..., : watched.shape[2]])
            steps.append((step, predictions))
            beam = step.nodes
        return self.blocks.vocab_size, steps

    def _run(self, beam: Nodes, rows: _Rows, depth: int, read: GridRows | None) -> Any:
        cache, groups, prefill = self.runner.cache, self._groups, self.runner.prefill
        length = prefill.request.prompts.shape[1] + depth
        processors = [
            each if reads_no_tokens(each) else lambda _, scores, process=adapted: process(read, scores)
            for each, adapted in zip(self.processors, self.rules.adapted, strict=True)
            if acts_at(each, length)
        ]
        if depth == 0:
            return self._select(
                beam, processed(prefill.logits[groups.inputs], processors, length), rows, depth
            )

        paths, place = rows.paths, cache.prompt_length + depth - 1
        if cache.used + groups.width > cache.capacity:
            paths = cache.compact(groups.inputs[:, None], paths, groups.width)
        if place == paths.shape[1]:
            paths = F.pad(paths, (0, cache.buffers.size(place + 1) - place))
        if len(self._counts) < (needed := max(cache.capacity, paths.shape[1])):
            self._counts = torch.arange(needed, device=self.device)
        rows = rows._replace(paths=paths)
        # As tensors, the counts are inputs of a graph and not part of it.
        counts = self._counts[cache.reserve(groups, groups.width)], self._counts[place]
        failure = None
        with self.runner.routed():
            if self.is_compiled and all(map(reads_only_scores, processors)):
                try:
                    torch.compiler.cudagraph_mark_step_begin()
                    with compat.many_compilations():
                        outputs = _compiled_step()(self, beam, rows, counts, processors)
                    return _cloned(outputs)  # the next replay overwrites them
                except torch.OutOfMemoryError:
                    raise  # a smaller batch may compile
                except Exception as error:
                    failure = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
            # A step writes only its own entries, so it can be taken again. Any fault of the model recurs.
            outputs = self._step(beam, rows, counts, processors, (place, length, depth))
        if failure and isinstance(cache.buffers, ReusedBuffers):
            cache.buffers.has_failed = True
            warnings.warn(
                f"the step could not be compiled, so this model runs uncompiled ({failure})", stacklevel=2
            )
        return outputs

    def _step(
        self,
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
        logits = self.runner.forward(rows.tokens.view(-1, 1), self._arguments, entries, rows.paths, place)
        return self._select(beam, processed(logits, processors, length), rows, depth)

    def _select(
        self, beam: Nodes, logits: Tensor, rows: _Rows, depth: int
    ) -> tuple[Step, Predictions, _Rows]:
        row_of_slot = self._slots.where(rows.active, self._no_row)
        next_tokens = NextTokens(logits, row_of_slot, self.temperature, depth, self.blocks)
        step = self._policy(beam, next_tokens)
        entropies, largest = (
            each.view_as(row_of_slot) for each in (next_tokens.entropies, next_tokens.largest_logits)
        )
        predictions = Predictions(row_of_slot, entropies, largest, next_tokens.probs(self._watched))
        active = step.grew(rows.active) & torch.isin(step.tokens, self.eos_tokens, invert=True)
        return step, predictions, _Rows(active, step.tokens, _of_parents(rows.paths, step))


def _of_parents(rows: Tensor, step: Step) -> Tensor:
    """`[B * k, L]`: the row of each survivor's parent."""
    rows = rows.unflatten(0, step.parents.shape)
    return rows.gather(1, step.parents[..., None].expand_as(rows)).flatten(0, 1)


@functools.cache
def _compiled_step() -> Callable[..., Any]:
    return torch.compile(FixedRows._step, fullgraph=True, dynamic=False, **COMPILE_OPTIONS)


def _cloned(value: Any) -> Any:
    if isinstance(value, tuple):
        parts = [*map(_cloned, value)]
        return tuple(parts) if type(value) is tuple else type(value)(*parts)
    return value if value is None else value.clone()
