"""Which models left padding would mislead, and their requests without it."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.errors import InputError
from sbs_decode.hf.generate.caches import copy_of, is_cache
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.quirks import quirks

_PER_TOKEN = ("attention_mask", "inputs_embeds", "position_ids", "token_type_ids")
_PER_INPUT = ("encoder_attention_mask", "encoder_hidden_states", "pixel_values")


def is_misled_by_padding(request: Request) -> bool:
    if not any(request.padding):
        return False
    # PEFT's virtual tokens go in front of the padding.
    has_virtual_tokens = "prepare_inputs_for_generation" in vars(request.model)
    if has_virtual_tokens or rescales_positions(request) or _passes_a_chunk(request):
        return True
    ignores_padding = quirks(request.model).ignores_padding
    return "position_ids" not in request.model_kwargs if ignores_padding is None else not ignores_padding


def _passes_a_chunk(request: Request) -> bool:
    """Llama 4 scales its queries by the cache's length, padding included, from its first chunk's end on."""
    config = request.model.config.get_text_config(decoder=True)
    sizes = filter(None, (getattr(config, name, None) for name in ("attention_chunk_size", "floor_scale")))
    return any(request.prompt_length + request.max_new_tokens >= size for size in sizes)


def rescales_positions(request: Request) -> bool:
    """Whether rotary frequencies will change with the length of the batch's longest row."""
    config = request.model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return any(
        request.prompt_length + request.max_new_tokens
        > each.get("original_max_position_embeddings", config.max_position_embeddings)
        for each in by_layer_type or [rope]
        if each.get("rope_type") in ("dynamic", "longrope")
    )


def unpadded_requests(request: Request) -> list[tuple[Tensor, Request]]:
    """For each length of prompt, the indices of its inputs and their request without padding."""
    parts = []
    for padding in sorted(set(request.padding)):
        inputs = (torch.tensor(request.padding) == padding).nonzero()[:, 0]
        kwargs = {name: _unpadded(name, request, inputs, padding) for name in request.model_kwargs}
        prompts, adapters = request.prompts[inputs, padding:], request.adapters.select(inputs)
        parts.append((inputs, replace(request, prompts=prompts, model_kwargs=kwargs, adapters=adapters)))
    return parts


def _unpadded(name: str, request: Request, inputs: Tensor, padding: int) -> Any:
    value = request.model_kwargs[name]
    if isinstance(value, int | float | str | None) or (isinstance(value, dict) and not value):
        return value
    if is_cache(name, value) and hasattr(value, "get_seq_length") and not value.get_seq_length():
        return copy_of(value)
    if name in _PER_TOKEN and len(value) == len(request.prompts):
        return value[inputs, padding:]
    if name in _PER_INPUT and len(value) == len(request.prompts):
        return value[inputs]
    raise InputError(
        f"padding would change the scores of {type(request.model).__name__}, and `{name}` cannot be "
        "split to avoid it: put prompts of equal length in each batch"
    )
