"""The logits along given sequences, with a gradient: in windows, in one pass, or else step by step."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import ModelOutput

from sbs_decode.errors import UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.engine.padding import is_misled_by_padding, rescales_positions, unpadded_requests
from sbs_decode.hf.engine.prefill import Prefill
from sbs_decode.hf.engine.tree import can_use_tree
from sbs_decode.hf.engine.windows import SharedPrefixes, Window, forced_windows, is_one_pass_cheaper
from sbs_decode.hf.generate.arguments import is_sharded
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.hf.generate.request import Request
from sbs_decode.hf.quirks import quirks


class ForcedStep(NamedTuple):
    step: int
    rows: Tensor
    """Rows that have a token at this step."""
    prefixes: Tensor
    """For each of them, its row of `logits`, which is the same for rows with the same prefix."""
    logits: Tensor


def forced_steps(request: Request, tokens: Tensor, lengths: Tensor) -> Iterator[ForcedStep]:
    """The logits before `tokens` `[N, T]`, whose rows come input by input. A row's steps come in order."""
    parts = [(torch.arange(len(request.prompts)), request)]
    for inputs, part in unpadded_requests(request) if is_misled_by_padding(request) else parts:
        rows = torch.arange(len(tokens)).view(len(request.prompts), -1)[inputs].flatten().to(tokens.device)
        shared = SharedPrefixes(tokens[rows], lengths[rows], len(inputs))
        for window in _windows(part, shared) if shared.leaders else ():
            places = {row: place for place, row in enumerate(window.rows)}
            for step, logits in enumerate(window.logits.unbind(1)[: len(shared.leaders)], window.start):
                pairs = [(row, places[leader]) for row, leader in shared.leaders[step].items()]
                unfinished, prefixes = torch.tensor(pairs, device=tokens.device).T
                yield ForcedStep(step, rows[unfinished], prefixes, logits)


def _windows(request: Request, shared: SharedPrefixes) -> Iterator[Window]:
    model = request.model
    # Sharded processes must all make the same number of passes.
    may_share = _can_teacher_force(request) and not compat.has_own_steps(model) and not is_sharded(model)
    should_share = may_share and not request.foreign_code and not is_one_pass_cheaper(request, shared)
    if should_share and request.model_kwargs["use_cache"] and can_use_tree(prefill := Prefill(request)):
        yield from forced_windows(prefill, shared)
    else:
        yield Window(0, [*range(len(shared.tokens))], _for_all_rows(request, shared.tokens))


def _can_teacher_force(request: Request) -> bool:
    # Activated LoRA counts its tokens from the end of each pass.
    is_activated = "alora_offsets" in request.adapters.per_input
    return quirks(request.model).can_teacher_force and not rescales_positions(request) and not is_activated


def _for_all_rows(request: Request, tokens: Tensor) -> Tensor:
    """`[N, T, V]`, with nothing shared between rows."""
    model, kwargs = request.model, dict(request.model_kwargs)
    if model.config.is_encoder_decoder:  # expanding writes into it, and it may be the caller's
        kwargs["encoder_outputs"] = type(kwargs["encoder_outputs"])(**kwargs["encoder_outputs"])
    copies = len(tokens) // len(request.prompts)
    request.adapters.follow(torch.arange(len(tokens)) // copies)
    prompts, kwargs = compat.repeat_inputs(model, request.prompts, kwargs, copies)
    ids = torch.cat([prompts, tokens[:, :-1]], 1)
    if _can_teacher_force(request):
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
