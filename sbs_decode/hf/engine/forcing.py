"""The logits along given sequences, with a gradient: in one pass, or step by step where that differs."""

from typing import Any

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.errors import UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.engine.padding import is_misled_by_padding, rescales_positions, unpadded_requests
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.quirks import quirks


def forced_logits(request: Request, tokens: Tensor) -> Tensor:
    """`[N, T, V]`: the logits before each of `tokens` `[N, T]`, whose rows come input by input."""
    if not is_misled_by_padding(request):
        return _for_one_batch(request, tokens)
    rows_by_input = torch.arange(len(tokens)).reshape(len(request.prompts), -1)
    groups = [(rows_by_input[inputs].flatten(), part) for inputs, part in unpadded_requests(request)]
    logits = torch.cat([_for_one_batch(part, tokens[rows]) for rows, part in groups])
    return logits[torch.cat([rows for rows, _ in groups]).argsort()]


def _for_one_batch(request: Request, tokens: Tensor) -> Tensor:
    model, kwargs = request.model, dict(request.model_kwargs)
    if model.config.is_encoder_decoder:  # expanding writes into it, and it may be the caller's
        kwargs["encoder_outputs"] = type(kwargs["encoder_outputs"])(**kwargs["encoder_outputs"])
    copies = len(tokens) // len(request.prompts)
    request.adapters.follow(torch.arange(len(tokens)) // copies)
    prompts, kwargs = compat.repeat_inputs(model, request.prompts, kwargs, copies)
    ids = torch.cat([prompts, tokens[:, :-1]], 1)
    if quirks(model).can_teacher_force and not rescales_positions(request):
        return _in_one_pass(model, ids, tokens.shape[1], kwargs)
    # A recurrent cache overwrites its state in place, which the backward pass still needs.
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def save(tensor: Tensor) -> Tensor:
        return tensor.detach() if tensor.untyped_storage().data_ptr() in weights else tensor.detach().clone()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        return _step_by_step(request, ids, kwargs)


def _in_one_pass(model: Any, ids: Tensor, count: int, kwargs: dict[str, Any]) -> Tensor:
    kwargs = {name: value for name, value in kwargs.items() if not is_cache(name, value)}
    for _ in range(count - 1):  # masks and positions grow as they would in decoding
        kwargs = compat.next_step_kwargs(model, ModelOutput(), kwargs)
    if not model.config.is_encoder_decoder and (embeddings := kwargs.get("inputs_embeds")) is not None:
        generated = model.get_input_embeddings()(ids[:, ids.shape[1] - count + 1 :])
        kwargs["inputs_embeds"] = torch.cat([embeddings, generated], 1)
    inputs = model.prepare_inputs_for_generation(
        ids, is_first_iteration=True, **kwargs | {"use_cache": False}
    )
    if "logits_to_keep" in inputs:  # some models set their own
        inputs["logits_to_keep"] = count
    logits = model(**inputs, return_dict=True).logits[:, -count:]
    if logits.shape[1] != count:
        raise UnsupportedError(f"{type(model).__name__} does not score a whole sequence in one pass")
    return logits


def _step_by_step(request: Request, ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
    model, start = request.model, request.prompts.shape[1]
    outputs = compat.prefill(model, ids[:, :start], request.config, kwargs)
    logits = [outputs.logits[:, -1]]
    for end in range(start + 1, ids.shape[1] + 1):
        kwargs = compat.next_step_kwargs(model, outputs, kwargs)
        is_cached = kwargs["use_cache"] and any(is_cache(*each) for each in kwargs.items())
        inputs = model.prepare_inputs_for_generation(
            ids[:, :end], next_sequence_length=1 if is_cached else None, **kwargs
        )
        outputs = model(**inputs, return_dict=True)
        logits.append(outputs.logits[:, -1])
    return torch.stack(logits, 1)
