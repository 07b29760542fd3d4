"""Left-padded batches for models that padding would mislead: inputs of each length run apart, unpadded."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sbs_decode.core.prefixes import Prefixes
from sbs_decode.errors import InputError
from sbs_decode.hf.engine.caches import copy_of, is_cache
from sbs_decode.hf.engine.stepping import Stepper
from sbs_decode.hf.generate.request import Request

# A model that takes `position_ids` is taken to ignore padding, and any other not to. These are the
# exceptions, which scripts/sweep_architectures.py finds.
_RIGHT_WITHOUT_POSITIONS = {"bloom", "falcon_mamba", "mamba", "mamba2", "mpt"}
_WRONG_WITH_POSITIONS = {"git", "recurrent_gemma", "reformer"}

_PER_TOKEN = ("attention_mask", "inputs_embeds", "position_ids", "token_type_ids")
_PER_INPUT = ("encoder_attention_mask", "encoder_hidden_states", "pixel_values")


def is_misled_by_padding(request: Request) -> bool:
    if not any(request.padding):
        return False
    config = request.model.config.get_text_config(decoder=True)
    # PEFT's virtual tokens go in front of the padding.
    has_virtual_tokens = "prepare_inputs_for_generation" in vars(request.model)
    if has_virtual_tokens or _rescales_positions(config, request):
        return True
    if "position_ids" in request.model_kwargs:
        return config.model_type in _WRONG_WITH_POSITIONS
    return config.model_type not in _RIGHT_WITHOUT_POSITIONS


def _rescales_positions(config: Any, request: Request) -> bool:
    """Whether rotary frequencies will change with the length of the batch's longest row."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("dynamic", "longrope"):
        return False
    limit = rope.get("original_max_position_embeddings", config.max_position_embeddings)
    return request.prompts.shape[1] + request.max_new_tokens > limit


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


class UnpaddedSteppers:
    """Acts as one `Stepper`, through one for each length of prompt."""

    def __init__(self, request: Request) -> None:
        self.groups = [_Group(*part) for part in unpadded_requests(request)]
        self.device = self.groups[0].stepper.device

    def __call__(self, prefixes: Prefixes, input_ids: Tensor) -> Tensor:
        steps = [step for group in self.groups if (step := group.step(prefixes, input_ids))]
        rows, logits = map(torch.cat, zip(*steps, strict=True))
        return logits[rows.argsort().to(logits.device)]


class _Group:
    def __init__(self, inputs: Tensor, request: Request) -> None:
        self.inputs = self.rows = inputs
        self.prompt_length = request.prompts.shape[1]
        self.stepper = Stepper(request)

    def step(self, prefixes: Prefixes, input_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """The group's rows among the prefixes, and their logits."""
        rows = torch.isin(prefixes.inputs.cpu(), self.inputs).nonzero()[:, 0]
        if not len(rows):
            return None
        tokens, inputs, parents = (field.cpu() for field in prefixes.select(rows))
        own = Prefixes(
            tokens, torch.searchsorted(self.inputs, inputs), torch.searchsorted(self.rows, parents)
        )
        self.rows = rows
        return rows, self.stepper(own, input_ids[rows, -self.prompt_length - tokens.shape[1] :])
