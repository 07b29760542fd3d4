"""Borrow the preparation that `generate` does: inputs, encoder pass, processors and stopping criteria."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    ForcedEOSTokenLogitsProcessor,
    GenerationConfig,
    MaxLengthCriteria,
    StopStringCriteria,
)
from transformers.generation import GenerateDecoderOnlyOutput

from sbs_decode.errors import InputError, UnsupportedError
from sbs_decode.hf import compat
from sbs_decode.hf.generate.adapters import Adapters, remove_adapter_hooks
from sbs_decode.hf.generate.caches import copy_of, is_cache
from sbs_decode.hf.generate.settings import (
    check_unchanged,
    has_length_limit,
    passed_or_default,
    sampler_settings,
    settings_in_force,
    with_settings,
)
from sbs_decode.hf.generate.whisper import for_one_window
from sbs_decode.hf.limits import default_max_new_tokens, hard_position_limit, position_limit
from sbs_decode.hf.quirks import quirks

Result = TypeVar("Result")


@dataclass
class Request:
    """What `generate` hands to a decoding loop, with one row per input."""

    model: Any
    """The model that decodes, which in a composite model may be an inner one."""
    prompts: Tensor
    """`[B, P]`: the decoder's tokens so far."""
    config: GenerationConfig
    processors: list[Any]
    criteria: list[Any]
    model_kwargs: dict[str, Any]
    sources: Tensor
    """The model's main input: the encoder's, if there is one."""
    adapters: Adapters
    settings: dict[str, Any]
    """The generation settings in force."""
    has_default_limit: bool
    foreign_code: str | None = None
    """The name of a hook or patch, which makes the model run as it would in `generate`."""

    @property
    def max_new_tokens(self) -> int:
        return self.settings["max_new_tokens"]

    @property
    def prompt_length(self) -> int:
        """The positions that the prompts take, which may have come as embeddings."""
        embeddings = None if self.model.config.is_encoder_decoder else self.model_kwargs.get("inputs_embeds")
        return (self.prompts if embeddings is None else embeddings).shape[1]

    @property
    def pad_token_id(self) -> int:
        """As in `generate`, the first EOS stands in for a missing pad token."""
        return _first_token(self.config.pad_token_id, self.config.eos_token_id)

    @property
    def prompt_mask(self) -> Tensor | None:
        name = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        return self.model_kwargs.get(name)

    @cached_property
    def padding(self) -> list[int]:
        """How many pad positions each prompt starts with."""
        mask = self.prompt_mask
        return [0] * len(self.prompts) if mask is None else mask.bool().int().argmax(1).tolist()


class DecodingLoop:
    """The `custom_generate` callable that runs a job in place of the stock loop.

    The job runs inside `generate`, since wrappers such as PEFT's set the model up only for that long. It
    returns one ended sequence per input. If those do not come back from `generate` as they are, the model's
    output is more than the decoded tokens.
    """

    def __init__(self, job: Callable[[Request], Any], model: Any, arguments: dict[str, Any]) -> None:
        self.job, self.model, self.arguments = job, model, arguments
        self.settings = sampler_settings(arguments)
        self.has_length_limit = has_length_limit(model, arguments)
        self.output: Any = None

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> Any:
        if self.output is not None or quirks(self.model).needs_own_loop(self.model, self.arguments):
            raise _has_later_stage(self.model)
        if input_ids.ndim != 2 or compat.has_own_loop(model):
            raise _own_loop(model)
        check_unchanged(generation_config, self.settings, self.model)
        max_length = min(each.max_length for each in stopping_criteria if type(each) is MaxLengthCriteria)
        request = Request(
            model,
            input_ids,
            generation_config,
            logits_processor,
            stopping_criteria,
            model_kwargs,
            inputs_tensor,
            Adapters.take_over(model, len(input_ids)),
            settings_in_force(generation_config, self.model, self.arguments, input_ids.shape[1], max_length),
            not self.has_length_limit,
        )
        _check_padding(request)
        _check_layers(model, generation_config.use_cache)
        if request.has_default_limit:
            _fit_into_positions(request)
        self.result = self.job(request)

        ended = F.pad(
            input_ids, (0, 1), value=_first_token(generation_config.eos_token_id, request.pad_token_id)
        )
        self.output = GenerateDecoderOnlyOutput(ended) if generation_config.return_dict_in_generate else ended  # type: ignore[arg-type]
        return self.output

    def __deepcopy__(self, memo: Any) -> "DecodingLoop":  # PEFT copies the arguments of `generate`
        return self


def with_request(model: Any, job: Callable[[Request], Result], arguments: dict[str, Any]) -> Result:
    """Run `job` on what `model.generate(**arguments)` prepares."""
    loop = DecodingLoop(job, model, arguments)
    prepared = _prepare_arguments(model, arguments, loop)
    inputs = [prepared.pop("inputs")] if "inputs" in prepared else []
    try:
        output = model.generate(*inputs, **prepared, custom_generate=loop)
    finally:
        remove_adapter_hooks(model)
    if loop.output is None:
        raise _own_loop(model)
    if output is not loop.output and not quirks(model).loops_over_audio(model):
        raise _has_later_stage(model)
    return loop.result


def _prepare_arguments(model: Any, arguments: dict[str, Any], loop: DecodingLoop) -> dict[str, Any]:
    settings = dict(loop.settings)
    # Some models write into the token ids, and all write into a cache.
    prepared = {name: copy_of(value) if is_cache(name, value) else value for name, value in arguments.items()}
    prepared |= (
        {"input_ids": arguments["input_ids"].clone()} if arguments.get("input_ids") is not None else {}
    )
    prepared.pop("dtype", None)
    # With a custom loop, `generate` drops the tokenizer that its own stop-string criterion needs.
    tokenizer = prepared.pop("tokenizer", None)
    if tokenizer is not None and (stop_strings := passed_or_default("stop_strings", model, arguments)):
        others = arguments.get("stopping_criteria") or []
        prepared["stopping_criteria"] = [StopStringCriteria(tokenizer, stop_strings), *others]
        settings["stop_strings"] = None
    if not loop.has_length_limit:
        limit = default_max_new_tokens(position_limit(model), model.config.is_encoder_decoder)
        settings["max_length" if quirks(model).loops_over_audio(model) else "max_new_tokens"] = limit
    prepared = with_settings(model, prepared, settings)
    return (
        prepared | for_one_window(model, arguments, settings)
        if quirks(model).loops_over_audio(model)
        else prepared
    )


def token_ids(setting: Any) -> list[int]:
    """The tokens of a setting that may hold none, one or several."""
    return [] if setting is None else torch.as_tensor(setting).flatten().tolist()


def _first_token(*choices: Any) -> int:
    """The first token of the first choice that has one, or 0."""
    return next((token for choice in choices for token in token_ids(choice)), 0)


def _fit_into_positions(request: Request) -> None:
    """Lower the default length limit to the room that the prompts leave."""
    positions = hard_position_limit(request.model)
    room = math.inf if positions is None else max(1, positions - request.prompt_length + 1)
    if room < request.max_new_tokens:
        request.settings["max_new_tokens"] = room
        for processor in request.processors:
            if type(processor) is ForcedEOSTokenLogitsProcessor:
                processor.max_length = request.prompts.shape[1] + request.max_new_tokens


def _check_padding(request: Request) -> None:
    mask = request.prompt_mask
    if mask is None or mask.all():
        return
    if request.model.config.is_encoder_decoder:
        raise InputError(
            "padding in `decoder_input_ids` would shift the decoder's positions: "
            "put decoder prompts of equal length in each batch"
        )
    if not mask[:, -1].all():
        raise InputError(
            f"input {int(mask[:, -1].int().argmin())} ends in padding, so its continuation would follow pad "
            'tokens: pad on the left, with `tokenizer.padding_side = "left"`'
        )


def _check_layers(model: Any, uses_cache: Any) -> None:
    """Refuse the changes after which a token's probability would depend on how the search runs the model."""
    for module in model.modules():
        if type(module).__module__.startswith("peft.tuners.lily.layer") and not module.disable_adapters:
            raise UnsupportedError(
                "a Lily adapter averages its router over all tokens of a pass, so the rows of a beam would "
                "change each other's probabilities: use another kind of adapter"
            )
    stacks = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList) and each]
    firsts = {vars(module).get("layer_idx") for stack in stacks for module in stack[0].modules()} - {None}
    if uses_cache and firsts and 0 not in firsts:
        raise UnsupportedError(
            f"the first layer has layer_idx={firsts.pop()}, and transformers reads the cache's length from "
            "layer 0: after deleting layers, set each remaining attention's `layer_idx` to its new place"
        )


def _own_loop(model: Any) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} has its own decoding loop, which cannot be replaced")


def _has_later_stage(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"{type(model).__name__}.generate goes on after decoding, to another stage or other outputs, "
        "which a sample would lack: sample from its text model, or ask it for text only"
    )
