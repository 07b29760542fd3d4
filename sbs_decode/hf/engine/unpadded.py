"""Decoding for models that padding would mislead: the inputs of each length run apart, unpadded."""

import torch
from torch import Tensor

from sbs_decode.hf.engine.padding import unpadded_requests
from sbs_decode.hf.engine.prefill import Prefill
from sbs_decode.hf.engine.rows import RowDecoder
from sbs_decode.hf.generate.request import Request
from sbs_decode.search.prefixes import Prefixes


class UnpaddedDecoders:
    """Acts as one decoder, through one for each length of prompt."""

    def __init__(self, request: Request) -> None:
        self._parts = [
            _Part(inputs, RowDecoder(Prefill(part))) for inputs, part in unpadded_requests(request)
        ]
        self.prefill = self._parts[0].decoder.prefill

    def __call__(self, prefixes: Prefixes) -> Tensor:
        prefixes = Prefixes(*(field.cpu() for field in prefixes))
        steps = [step for part in self._parts if (step := part.step(prefixes))]
        rows, logits = map(torch.cat, zip(*steps, strict=True))
        return logits[rows.argsort().to(logits.device)]


class _Part:
    def __init__(self, inputs: Tensor, decoder: RowDecoder) -> None:
        self.inputs = self.rows = inputs
        self.decoder = decoder

    def step(self, prefixes: Prefixes) -> tuple[Tensor, Tensor] | None:
        """The part's rows among the prefixes, and their logits."""
        rows = torch.isin(prefixes.inputs, self.inputs).nonzero()[:, 0]
        if not len(rows):
            return None
        tokens, inputs, parents = prefixes.select(rows)
        own = Prefixes(
            tokens, torch.searchsorted(self.inputs, inputs), torch.searchsorted(self.rows, parents)
        )
        self.rows = rows
        return rows, self.decoder(own)
