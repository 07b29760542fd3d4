"""Next-token distributions as two-level trees: first a block of about √V tokens, then a token in it.

A search that picks k blocks and then k tokens touches 2k√V values in float64 instead of kV.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Rows are summed a few at a time, so that the temporaries stay in the processor's cache.
_CPU_CHUNK_ELEMENTS = 2**19
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
# A term this many halvings below a block's largest is lost in the sum; smaller ones are slow to compute.
_NEGLIGIBLE_LOG2 = -100.0


class NextTokens:
    """softmax(logits / temperature) for N prefixes, given their logits `[N, V]`.

    Methods take `rows`, indices into the N prefixes. Row -1 stands for a finished sequence. Its one
    child is itself, as token 0 of block 0 with probability 1, so that it needs no special case.
    Results are float64 on `device`.
    """

    def __init__(self, logits: Tensor, temperature: float = 1.0, device: torch.device | None = None) -> None:
        self.logits = logits
        self.temperature = temperature
        self.device = device or logits.device
        self.vocab_size = logits.shape[-1]
        self.block_size = math.isqrt(self.vocab_size - 1) + 1

        budget = _CPU_CHUNK_ELEMENTS if logits.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS
        chunks = logits.split(max(1, budget // self.vocab_size))
        peaks, totals, moments = (
            torch.cat([self._sum_blocks(chunk) for chunk in chunks], 1).to(self.device).double()
        )
        log_peaks = (peaks - peaks.amax(-1, keepdim=True)) / temperature
        log_masses = log_peaks + totals.log()
        block_log_probs = log_masses.log_softmax(-1)
        peak_log_probs = block_log_probs - totals.log()
        surprisal = -peak_log_probs - math.log(2) * moments / totals

        self.is_defined = ~block_log_probs[:, 0].isnan()
        """`[N]`: False where the logits hold NaN or +inf, or mask every token."""
        self._entropies = F.pad((log_masses.softmax(-1) * surprisal).nansum(-1), (0, 1))
        self._block_log_probs = torch.cat([block_log_probs, self._only_child(block_log_probs)])
        self._peak_log_probs = peak_log_probs

    def block_log_probs(self, rows: Tensor) -> Tensor:
        """log p(block | prefix), `[..., blocks]`."""
        return self._block_log_probs[rows]

    def peak_log_probs(self, rows: Tensor) -> Tensor:
        """log p(the block's likeliest token | prefix), `[..., blocks]`."""
        return torch.cat([self._peak_log_probs, self._block_log_probs[-1:]])[rows]

    def log_probs_within(self, rows: Tensor, blocks: Tensor) -> Tensor:
        """log p(token | prefix, block), `[..., block_size]`, for tokens from `block * block_size` on."""
        tokens = blocks[..., None] * self.block_size + torch.arange(self.block_size, device=self.device)
        places = rows.clamp(min=0)[..., None] * self.vocab_size + tokens.clamp(max=self.vocab_size - 1)
        logits = self.logits.take(places.to(self.logits.device)).to(self.device).double()
        logits.masked_fill_(tokens >= self.vocab_size, -math.inf)
        log_probs = logits.div_(self.temperature).log_softmax(-1)
        log_probs.nan_to_num_(nan=-math.inf, neginf=-math.inf)  # a block with no allowed token
        return torch.where(rows[..., None] < 0, self._only_child(log_probs), log_probs)

    def entropies(self, rows: Tensor) -> Tensor:
        """The entropy of the next token in nats, `[...]`."""
        return self._entropies[rows]

    def _sum_blocks(self, logits: Tensor) -> Tensor:
        """Each block's largest logit, Σ 2^x and Σ x·2^x, where x is log2(p / the block's largest p).

        Scaling each block by its own largest term keeps its mass from underflowing at any temperature.
        """
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        padding = logits.new_full((len(logits), -self.vocab_size % self.block_size), -math.inf)
        blocks = torch.cat([logits, padding], -1).unflatten(-1, (-1, self.block_size))
        peaks = blocks.amax(-1, keepdim=True)
        exponents = blocks.sub_(peaks.nan_to_num(neginf=0.0)).mul_(math.log2(math.e) / self.temperature)
        terms = exponents.clamp_(min=_NEGLIGIBLE_LOG2).exp2()
        return torch.stack([peaks[..., 0], terms.sum(-1), exponents.mul_(terms).sum(-1)])

    @staticmethod
    def _only_child(like: Tensor) -> Tensor:
        return F.pad(like.new_zeros(1, 1), (0, like.shape[-1] - 1), value=-math.inf)
