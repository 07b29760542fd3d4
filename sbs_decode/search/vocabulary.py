"""Next-token distributions as two-level trees: first a block of about √V tokens, then a token in it.

A search that picks k blocks and then k tokens touches 2k√V values in float64 instead of kV.
"""

from __future__ import annotations

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

# Rows are summed a few at a time, so that the temporaries stay in the processor's cache.
_CPU_CHUNK_ELEMENTS = 2**19
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
# A term this many halvings below a block's largest is lost in the sum; smaller ones are slow to compute.
_NEGLIGIBLE_LOG2 = -100.0


class Blocks:
    """A vocabulary cut into blocks of equal size, with tables on the device that holds the search's state."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.vocab_size, self.device = vocab_size, device
        self.size = math.isqrt(vocab_size - 1) + 1
        self.count = -(-vocab_size // self.size)
        ids = torch.arange(self.count * self.size, device=device).view(self.count, self.size)
        self.tokens = ids.clamp(max=vocab_size - 1)
        """`[count, size]`. The last token stands in for those past the end, which `padding` masks."""
        self.padding = (ids < vocab_size).double().log()
        self.only_child = (ids[0] == 0).double().log()
        self._kept: Tensor | None = None

    def scratch(self, logits: Tensor) -> Tensor:
        """`[2, rows, count, size]`, for as many rows as are summed at once, in at least float32."""
        dtype, shape = torch.promote_types(logits.dtype, torch.float32), (self.count, self.size)
        if not logits.is_cpu or torch.compiler.is_compiling():
            rows = min(len(logits), max(1, _ACCELERATOR_CHUNK_ELEMENTS // self.vocab_size))
            return logits.new_empty(2, rows, *shape, dtype=dtype)
        # A CPU keeps it, since fresh pages at every step are slow and fragment the heap.
        if self._kept is None or self._kept.dtype != dtype:
            self._kept = logits.new_empty(
                2, max(1, _CPU_CHUNK_ELEMENTS // self.vocab_size), *shape, dtype=dtype
            )
        return self._kept


class Predictions(NamedTuple):
    """What a tree keeps of the distribution at each beam slot, `[B, k]`."""

    rows: Tensor
    entropies: Tensor
    largest_logits: Tensor
    """Finite unless the logits hold NaN or +inf, or mask every token."""
    watched: Tensor | None = None
    """`[B, k, M]`, if asked for: the probabilities of M chosen tokens."""


class NextTokens:
    """softmax(logits / temperature) for the prefixes in a beam, given their logits `[N, V]`.

    `rows` `[B, k]` says which row of the logits each beam slot reads. Row -1 stands for a finished sequence.
    Its one child is itself, as token 0 of block 0 with probability 1, so that it needs no special case.
    Results are float64, on the device of `rows`.
    """

    def __init__(
        self,
        logits: Tensor,
        rows: Tensor,
        temperature: float = 1.0,
        depth: int = 0,
        blocks: Blocks | None = None,
    ) -> None:
        self.logits, self.rows, self.temperature = logits, rows, temperature
        self.depth = depth
        """In a beam, the number of tokens in each active prefix."""
        self.blocks = blocks or Blocks(logits.shape[-1], rows.device)

        self._peaks, totals, moments = self._sum_blocks().to(rows.device).double()
        self._log_totals = totals.log()
        self._block_log_probs = self._log_totals.add(self._peaks, alpha=1 / temperature).log_softmax(-1)
        surprisals = self._log_totals.addcdiv(moments, totals, value=-math.log(2)).sub_(self._block_log_probs)
        self.entropies = surprisals.mul_(self._block_log_probs.softmax(-1)).nansum(-1)
        """`[N]`, in nats."""
        self.largest_logits = self._peaks.amax(-1)

    def for_rows(self, rows: Tensor) -> NextTokens:
        """The same distributions, as seen by another beam."""
        view = copy.copy(self)
        view.rows = rows
        return view

    def block_log_probs(self, rows: Tensor) -> Tensor:
        """log p(block | prefix), `[..., blocks]`."""
        return self._per_block(self._block_log_probs, rows)

    def peak_log_probs(self, rows: Tensor) -> Tensor:
        """log p(the block's likeliest token | prefix), `[..., blocks]`."""
        return self._per_block(self._block_log_probs - self._log_totals, rows)

    def within(self, rows: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens of each block and log p(token | prefix, block), both `[..., block size]`."""
        rows, tokens, source = rows[..., None], self.blocks.tokens[blocks], self.logits.device
        logits = self.logits[rows.to(source), tokens.to(source)].to(rows.device)
        log_probs = self.blocks.padding[blocks].add_(logits, alpha=1 / self.temperature).log_softmax(-1)
        log_probs.nan_to_num_(nan=-math.inf, neginf=-math.inf)  # a block with no allowed token
        return tokens, torch.where(rows < 0, self.blocks.only_child, log_probs)

    def log_probs(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """log p(token | prefix), `[..., M]`. It is arbitrary for row -1."""
        rows, source = rows[..., None], self.logits.device
        logits = self.logits[rows.to(source), tokens.to(source)].to(rows.device)
        log_totals = self._log_totals.add(self._peaks, alpha=1 / self.temperature).logsumexp(-1)
        return log_totals[rows].neg().add(logits, alpha=1 / self.temperature)

    def probs(self, tokens: Tensor | None) -> Tensor | None:
        """Those of any tokens `[B, 1 or k, M]` at each slot, in float32. Ids out of range wrap around."""
        if tokens is None:
            return None
        return self.log_probs(self.rows, tokens % self.blocks.vocab_size).float().exp_()

    def predictions(self, watched: Tensor | None = None) -> Predictions:
        """For slots that are not active, the values are arbitrary."""
        rows = self.rows
        return Predictions(rows, self.entropies[rows], self.largest_logits[rows], self.probs(watched))

    def _per_block(self, table: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([table, self.blocks.only_child[None, : self.blocks.count]])[rows]

    def _sum_blocks(self) -> Tensor:
        """`[3, N, blocks]`: each block's largest logit, Σ 2^x and Σ x·2^x, with x = log2(p / its largest p).

        Scaling each block by its own largest term keeps its mass from underflowing at any temperature.
        """
        scratch, vocab_size, parts = self.blocks.scratch(self.logits), self.blocks.vocab_size, []
        for logits in self.logits.detach().split(scratch.shape[1]):
            chunk, terms = scratch[:, : len(logits)]
            chunk.flatten(1)[:, :vocab_size] = logits
            chunk.flatten(1)[:, vocab_size:].fill_(-math.inf)
            peaks = chunk.amax(-1, keepdim=True)
            exponents = chunk.sub_(peaks.nan_to_num(neginf=0.0)).mul_(math.log2(math.e) / self.temperature)
            torch.exp2(exponents.clamp_(min=_NEGLIGIBLE_LOG2), out=terms)
            parts.append(torch.stack([peaks[..., 0], terms.sum(-1), exponents.mul_(terms).sum(-1)]))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
