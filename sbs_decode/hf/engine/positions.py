"""A decoder's positions: rows at different ones in one pass, and rows beyond the last."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.limits import hard_position_limit, past_the_limit, position_limit
from sbs_decode.hf.quirks import quirks
from sbs_decode.search.engine import Runner
from sbs_decode.search.prefixes import Trie
from sbs_decode.search.table import Array


def position_embedding(model: Any) -> nn.Module | None:
    """The one module that is told the cache's length, where that is known to be all that reads it."""
    if not quirks(model).embeds_cache_length:
        return None
    found = [
        module for name, module in model.get_decoder().named_modules() if name.endswith("embed_positions")
    ]
    return found[0] if len(found) == 1 else None


@contextmanager
def shortened(embedding: nn.Module, length: int, depth_offsets: Tensor) -> Iterator[None]:
    """Within this, each row gets the embedding of `length` less its offset."""
    thread = threading.get_ident()  # a model that cannot be cloned may be serving others

    def by_row(module: nn.Module, args: Any, kwargs: dict[str, Any], output: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return output
        output = output.reshape(-1, 1, output.shape[-1])
        for offset in set(depth_offsets.tolist()) - {0}:
            earlier = [each - offset if type(each) is int and each == length else each for each in args]
            own = module.forward(*earlier, **{name: each - offset for name, each in kwargs.items()})
            is_own = (depth_offsets == offset).to(output.device)[:, None, None]
            output = torch.where(is_own, own.reshape(-1, 1, own.shape[-1]), output)
        return output

    with embedding.register_forward_hook(by_row, with_kwargs=True):
        yield


class PositionGuard:
    """Wraps a runner, to name the cause when a pass fails beyond the last position. Many models can go on."""

    runner: Runner

    def __init__(self, request: Request) -> None:
        self._request, self.hard_limit = request, hard_position_limit(request.model)

    @property
    def mixes_depths(self) -> bool:
        return self.runner.mixes_depths

    def logits(self, trie: Trie, wanted: Array, live: Array | None) -> tuple[Array, Tensor]:
        with self.within(trie.inputs[wanted], trie.lengths[wanted]):
            return self.runner.logits(trie, wanted, live)

    def fits(self, positions: int | None) -> bool:
        return (
            positions is None or self._request.prompt_length + self._request.max_new_tokens - 1 <= positions
        )

    @contextmanager
    def within(self, inputs: Array, depths: Array) -> Iterator[None]:
        request, depth = self._request, int(depths.max())
        length = request.prompt_length + depth
        # On CUDA, a lookup past the end of a table would kill the process's context.
        if self.hard_limit is not None and length > self.hard_limit:
            prompts, depths = np.broadcast_arrays(
                request.prompt_length - np.array(request.padding)[inputs], depths
            )
            if (prompts + depths)[row := (prompts + depths).argmax()] > self.hard_limit:
                raise past_the_limit(request.model, prompts[row], depths[row] + 1)
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if length <= (position_limit(request.model) or length) or "memory" in str(error):
                raise
            raise past_the_limit(request.model, request.prompt_length, depth + 1) from error
