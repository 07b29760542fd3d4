"""A beam search on a CPU, whose slots differ in depth: some wait, and some run ahead on drafted tokens.

With many rows a pass is bound by arithmetic, so the prefixes that may not survive wait. With few it is bound
by reading the weights, so spare rows verify drafts, and the steps that they get right need no pass.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sbs_decode.core.gumbel import Nodes
from sbs_decode.core.step import Policy, Step
from sbs_decode.core.vocabulary import Blocks, NextTokens, Predictions
from sbs_decode.hf.engine.drafts import Drafts, extended
from sbs_decode.hf.engine.pool_cache import PoolCache
from sbs_decode.hf.engine.tree import TreeDecoder
from sbs_decode.hf.generate.stock_processors import precomputed, processed_by_row
from sbs_decode.strategies.staggered import due, replaced

_LEAST_ROWS = 16  # their arithmetic takes as long as reading the weights
_ROWS_WITH_DRAFTS = 24
_LONGEST_DRAFT = 8
# A pass has up to this many rows or logits. A huge beam takes a share instead, which keeps its steps few.
_MOST_ROWS, _MOST_LOGITS, _SLOTS_PER_ROW = 256, 2**23, 4
_ROW_MULTIPLE = 4  # oneDNN compiles and keeps kernels for each new number of rows
_SPARE_TOKENS = 32
_NONE = -1


class StaggeredRows:
    """Runs the steps of one search per input on a tree decoder, with processors that read no tokens."""

    def __init__(
        self,
        decoder: TreeDecoder[PoolCache],
        processors: list[Any],
        eos_tokens: list[int],
        temperature: float,
    ) -> None:
        logits = decoder.prefill.logits
        self.decoder, self.eos_tokens, self.temperature = decoder, eos_tokens, temperature
        self.processors = [precomputed(each, logits) for each in processors]
        self.max_length, self.device = decoder.prefill.request.max_new_tokens, logits.device
        self.blocks = Blocks(logits.shape[1], self.device)

    def start(self, searches: int, k: int) -> None:
        tree, inputs = self.decoder.tree, torch.arange(searches, device=self.device)[:, None]
        self.decoder.restart()
        self._drafts, self._first_slots = Drafts(searches), inputs * k
        self._paths = tree.prompt_paths.repeat_interleave(k, 0)
        self._depths = self._tokens = self._contexts = inputs.new_zeros(searches, k)
        self._rows = F.pad(inputs, (0, k - 1), value=_NONE)
        """Each slot's row in the last pass, if it has one that no step has used yet."""
        self._guesses = torch.full_like(inputs[:, 0], _NONE)
        """For each row of the last pass, the drafted token that the row after it stands for."""
        self.active = self._open = self._rows >= 0
        self._predict(self.decoder.prefill.logits.clone(), self._depths[:, 0])

    def is_done(self) -> bool:
        return not self._open.any()

    def run(self, policy: Policy, beam: Nodes) -> tuple[Step, Predictions]:
        if self._rows.max() == _NONE:
            del self._next_tokens  # so that two passes' logits are never held at once
            self._run_model(self._schedule(beam))
        next_tokens = self._next_tokens.for_rows(self._rows)
        step = policy(beam, next_tokens)
        self._follow(beam, step)
        return step, next_tokens.predictions()

    def _schedule(self, beam: Nodes) -> Tensor:
        """The flat indices of the slots to run."""
        if self.decoder.can_mix_depths is False:  # None, before the first pass, when all depths are 1
            shallowest = self._depths == self._depths[self._open].min()
            return (self._open & shallowest).flatten().nonzero()[:, 0]
        most = max(_MOST_ROWS, _MOST_LOGITS // self.blocks.vocab_size, self._open.numel() // _SLOTS_PER_ROW)
        return due(beam, self._open, _LEAST_ROWS, most, _ROW_MULTIPLE)

    def _run_model(self, slots: Tensor) -> None:
        tree, k = self.decoder.tree, self._rows.shape[1]
        first_rows, (owners, tokens, depths, self._guesses) = self._plan(slots)
        self._rows = replaced(self._rows, slots, first_rows)
        positions, inputs = depths + (tree.prompt_length - 1), owners // k
        last = int(positions.max())
        if last >= self._paths.shape[1]:
            self._paths = F.pad(self._paths, (0, _SPARE_TOKENS))
        entries, _ = tree.add(inputs, self._paths[self._open.flatten()])
        self._paths[owners, positions] = entries
        is_behind = torch.arange(last + 1, device=self.device) <= positions[:, None]
        paths = self._paths[owners, : last + 1] * is_behind
        self._predict(self.decoder.expand(tokens, inputs, entries, paths, last - positions), depths)

    def _plan(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """Each slot's first row, and the slot, token, depth and guess `[4, N]` of every row."""
        spare = min(_LONGEST_DRAFT, _ROWS_WITH_DRAFTS // len(slots) - 1) if self.decoder.can_mix_depths else 0
        k, first_rows, rows = self._rows.shape[1], [], list[tuple[int, ...]]()
        fields = (each.take(slots).tolist() for each in (self._tokens, self._depths, self._contexts))
        for slot, token, depth, context in zip(slots.tolist(), *fields, strict=True):
            first_rows.append(len(rows))
            count = min(spare, self.max_length - depth - 1)
            for guess in (*self._drafts.guess(slot // k, context, count, self.eos_tokens), _NONE):
                rows.append((slot, token, depth, guess))
                token, depth = guess, depth + 1
        if len(rows) > min(len(slots), _LEAST_ROWS):
            rows += rows[-1:] * (-len(rows) % _ROW_MULTIPLE)
        return slots.new_tensor(first_rows), slots.new_tensor(rows).T.contiguous()

    def _predict(self, logits: Tensor, depths: Tensor) -> None:
        lengths = depths + self.decoder.prefill.request.prompts.shape[1]
        scores = processed_by_row(logits, self.processors, lengths.tolist())
        self._next_tokens = NextTokens(scores, self._rows, self.temperature, blocks=self.blocks)

    def _follow(self, beam: Nodes, step: Step) -> None:
        before = self._rows, self._tokens, self._contexts, self._depths, beam.log_probs
        rows, tokens, contexts, depths, log_probs = (each.gather(1, step.parents) for each in before)
        grew = rows >= 0
        self._drafts.learn(contexts, step.tokens, (step.nodes.log_probs - log_probs).where(grew, -math.inf))
        self._tokens, self._depths = step.tokens.where(grew, tokens), depths + grew
        self._contexts = extended(contexts, step.tokens).where(grew, contexts)
        self._paths = self._paths.index_select(0, (step.parents + self._first_slots).flatten())

        self.active = step.grew(self.active)
        for token in self.eos_tokens:
            self.active &= self._tokens != token
        self._open = self.active & (self._depths < self.max_length)
        was_drafted = self._open & grew & (self._guesses[rows] == step.tokens)
        self._rows = (rows + 1).where(was_drafted, _NONE)
