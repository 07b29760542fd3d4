"""Rows at different positions in one pass, for decoders that embed the cache's length as the position."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sbs_decode.hf.quirks import quirks


def position_embedding(model: Any) -> nn.Module | None:
    """The one module that is told the cache's length, where that is known to be all that reads it."""
    if not quirks(model).embeds_cache_length:
        return None
    found = [
        module for name, module in model.get_decoder().named_modules() if name.endswith("embed_positions")
    ]
    return found[0] if len(found) == 1 else None


@contextmanager
def shortened(embedding: nn.Module, length: int, shortfalls: Tensor) -> Iterator[None]:
    """Within this, each row gets the embedding of `length` less its shortfall."""
    thread = threading.get_ident()  # a model that cannot be cloned may be serving others

    def by_row(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return output
        output = output.reshape(-1, 1, output.shape[-1])
        for shortfall in set(shortfalls.tolist()) - {0}:
            earlier = [each - shortfall if type(each) is int and each == length else each for each in args]
            own = module.forward(*earlier, **{name: each - shortfall for name, each in kwargs.items()})
            is_own = (shortfalls == shortfall).to(output.device)[:, None, None]
            output = torch.where(is_own, own.reshape(-1, 1, own.shape[-1]), output)
        return output

    with embedding.register_forward_hook(by_row, with_kwargs=True):
        yield
