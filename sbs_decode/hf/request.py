"""Borrow the preparation that `generate` does: inputs, encoder pass, processors and stopping criteria."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor
from transformers import Cache, GenerationConfig, MaxLengthCriteria, StopStringCriteria
from transformers.generation.utils import ALL_CACHE_NAMES

from sbs_decode.hf.settings import passed, sampler_arguments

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

    @property
    def max_new_tokens(self) -> int:
        limit = min(each.max_length for each in self.criteria if type(each) is MaxLengthCriteria)
        return limit - self.prompts.shape[1]

    @property
    def pad_token_id(self) -> int:
        """As in `generate`, the first EOS stands in for a missing pad token."""
        pad = self.config._pad_token_tensor
        return 0 if pad is None else int(pad)


class _Done(BaseException):
    """Leaves `generate` at once, since what its overrides do afterwards assumes one row per input."""


class Decoder:
    """The `custom_generate` callable that runs a job in place of the decoding loop."""

    def __init__(self, job: Callable[[Request], Any]) -> None:
        self.job = job

    def __call__(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> None:
        request = Request(
            model, input_ids, generation_config, logits_processor, stopping_criteria, model_kwargs
        )
        _check_prompts(request)
        raise _Done(self.job(request))


def with_request(model: Any, job: Callable[[Request], Result], arguments: dict[str, Any]) -> Result:
    """Run `job` on what `model.generate(**arguments)` prepares."""
    arguments = sampler_arguments(arguments)
    for name in ALL_CACHE_NAMES:
        if isinstance(arguments.get(name), Cache):
            arguments[name] = copy.deepcopy(arguments[name])  # the caller's stays usable
    inputs = [arguments.pop("inputs")] if "inputs" in arguments else []
    # With a custom loop, `generate` drops the tokenizer that its own stop-string criterion needs.
    tokenizer = arguments.pop("tokenizer", None)
    stop_strings = passed("stop_strings", arguments) or model.generation_config.stop_strings
    if stop_strings and tokenizer is not None:
        criteria = [StopStringCriteria(tokenizer, stop_strings), *(arguments.get("stopping_criteria") or [])]
        arguments |= {"stop_strings": None, "stopping_criteria": criteria}
    try:
        model.generate(*inputs, **arguments, custom_generate=Decoder(job))
    except _Done as done:
        return done.args[0]
    raise NotImplementedError(
        f"{type(model).__name__}.generate has its own decoding loop, which cannot be replaced"
    )


def _check_prompts(request: Request) -> None:
    if request.prompts.ndim != 2:
        raise NotImplementedError(f"{type(request.model).__name__} generates several tokens per step")
    name = "decoder_attention_mask" if request.model.config.is_encoder_decoder else "attention_mask"
    mask = request.model_kwargs.get(name)
    if mask is not None and mask.ndim == 2 and not mask[:, -1].all():
        raise ValueError(
            f"input {int(mask[:, -1].int().argmin())} ends in padding, so its continuation would follow pad "
            'tokens: pad on the left, with `tokenizer.padding_side = "left"`'
        )
