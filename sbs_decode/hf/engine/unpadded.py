"""Decoding for models that padding would mislead: the inputs of each length run apart, unpadded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sbs_decode.core.layouts import Prefixes
from sbs_decode.hf.engine.padding import unpadded_requests
from sbs_decode.hf.generate.request import Request


class UnpaddedDecoders:
    """Acts as one decoder, through one for each length of prompt."""

    def __init__(self, request: Request, decoder_for: Callable[[Request], Any]) -> None:
        self._parts = [_Part(inputs, decoder_for(part)) for inputs, part in unpadded_requests(request)]
        self.device = self._parts[0].decoder.device

    def __call__(self, prefixes: Prefixes) -> Tensor:
        prefixes = Prefixes(*(field.cpu() for field in prefixes))
        steps = [step for part in self._parts if (step := part.step(prefixes))]
        rows, logits = map(torch.cat, zip(*steps, strict=True))
        return logits[rows.argsort().to(logits.device)]


class _Part:
    def __init__(self, inputs: Tensor, decoder: Callable[[Prefixes], Tensor]) -> None:
        self.inputs = self.rows = inputs
        self.decoder: Any = decoder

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
