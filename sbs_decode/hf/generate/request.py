"""Borrow the preparation that `generate` does: inputs, encoder pass, processors and stopping criteria."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, MaxLengthCriteria, StopStringCriteria

from sbs_decode.errors import InputError, UnsupportedError
from sbs_decode.hf.engine.caches import copy_of, is_cache
from sbs_decode.hf.generate.adapters import Adapters, remove_adapter_hooks
from sbs_decode.hf.generate.settings import (
    check_unchanged,
    passed_or_shipped,
    sampler_settings,
    settings_in_force,
    with_settings,
)
from sbs_decode.hf.generate.whisper import check_one_window, is_whisper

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
    """The generation settings in force, but for `max_new_tokens`."""

    @property
    def max_new_tokens(self) -> int:
        limit = min(each.max_length for each in self.criteria if type(each) is MaxLengthCriteria)
        return limit - self.prompts.shape[1]

    @property
    def pad_token_id(self) -> int:
        """As in `generate`, the first EOS stands in for a missing pad token."""
        pad = self.config._pad_token_tensor
        return 0 if pad is None else int(pad)

    @property
    def prompt_mask(self) -> Tensor | None:
        name = "decoder_attention_mask" if self.model.config.is_encoder_decoder else "attention_mask"
        return self.model_kwargs.get(name)

    @property
    def padding(self) -> list[int]:
        """How many pad positions each prompt starts with."""
        mask = self.prompt_mask
        return [0] * len(self.prompts) if mask is None else mask.bool().int().argmax(1).tolist()


class Decoder:
    """The `custom_generate` callable that runs a job in place of the decoding loop.

    It returns itself. If that does not come back from `generate` untouched, the model's output is more
    than the decoded tokens.
    """

    sequences = None  # SeamlessM4T looks this up before it returns text as it is

    def __init__(self, job: Callable[[Request], Any], model: Any, arguments: dict[str, Any]) -> None:
        self.job, self.model, self.arguments = job, model, arguments
        self.settings = sampler_settings(arguments)
        self.results: list[Any] = []

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        inputs_tensor: Tensor,
        **model_kwargs: Any,
    ) -> "Decoder":
        if input_ids.ndim != 2 or type(model)._sample is not GenerationMixin._sample:
            raise _own_loop(model)
        check_unchanged(generation_config, self.settings, self.model)
        request = Request(
            model,
            input_ids,
            generation_config,
            logits_processor,
            stopping_criteria,
            model_kwargs,
            inputs_tensor,
            Adapters.take_over(model, len(input_ids)),
            settings_in_force(generation_config, self.model, self.arguments, input_ids.shape[1]),
        )
        _check_padding(request)
        self.results.append(self.job(request))
        return self

    def __deepcopy__(self, memo: Any) -> "Decoder":  # PEFT copies the arguments of `generate`
        return self


def with_request(model: Any, job: Callable[[Request], Result], arguments: dict[str, Any]) -> Result:
    """Run `job` on what `model.generate(**arguments)` prepares."""
    if is_whisper(model):
        check_one_window(model, arguments)
    decoder = Decoder(job, model, arguments)
    prepared = _prepare_arguments(model, arguments, decoder.settings)
    inputs = [prepared.pop("inputs")] if "inputs" in prepared else []
    try:
        is_whole_output = model.generate(*inputs, **prepared, custom_generate=decoder) is decoder
    except Exception:
        if not decoder.results:
            raise
        is_whole_output = False
    finally:
        remove_adapter_hooks(model)

    if not decoder.results:
        raise _own_loop(model)
    if len(decoder.results) > 1 or not (is_whole_output or is_whisper(model)):
        raise UnsupportedError(
            f"{type(model).__name__}.generate goes on after decoding, to another stage or other outputs, "
            "which a sample would lack: sample from its text model, or ask it for text only"
        )
    return decoder.results[0]


def _prepare_arguments(model: Any, arguments: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    arguments = {
        name: copy_of(value) if is_cache(name, value) else value for name, value in arguments.items()
    }
    # With a custom loop, `generate` drops the tokenizer that its own stop-string criterion needs.
    tokenizer = arguments.pop("tokenizer", None)
    if tokenizer is not None and (stop_strings := passed_or_shipped("stop_strings", model, arguments)):
        others = arguments.get("stopping_criteria") or []
        arguments["stopping_criteria"] = [StopStringCriteria(tokenizer, stop_strings), *others]
        settings = settings | {"stop_strings": None}
    arguments = with_settings(model, arguments, settings)
    if is_whisper(model):  # it ignores the temperature in a config
        arguments["temperature"] = settings["temperature"]
    return arguments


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


def _own_loop(model: Any) -> UnsupportedError:
    return UnsupportedError(f"{type(model).__name__} has its own decoding loop, which cannot be replaced")
