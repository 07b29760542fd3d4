"""A transformers model as a step function: one prefill per input, then one row per open prefix."""

import copy
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.generation.utils import MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL

from sbs_decode.core.prefixes import Prefixes
from sbs_decode.errors import InputError, UnsupportedError
from sbs_decode.hf.engine.caches import Move, beam_cache, follow, is_cache
from sbs_decode.hf.engine.rows import RowGroups, SharedRows
from sbs_decode.hf.generate.request import Request

_STATELESS = (Tensor, int, float, str, list, tuple, dict, type(None))
# In transformers 5.17 these have faults of their own, in masks, positions or the reordering of caches.
_FAULTY_BEFORE_5_27 = {"deepseek_v4", "doge", "git", "qwen4_exp", "qwen4_exp_text"}


class Stepper:
    """Gives the raw next-token logits of prefixes. It can be searched more than once on one prefill."""

    def __init__(self, request: Request) -> None:
        _check_version(request.model)
        self.model, self.adapters = request.model, request.adapters
        self.batch_size = len(request.prompts)
        self.kwargs = dict(request.model_kwargs)
        if self.model.config.model_type == "rwkv":  # its cached step mixes the rows of a batch
            self.kwargs["use_cache"] = False
        if not self.kwargs["use_cache"] and any(is_cache(*each) for each in self.kwargs.items()):
            raise InputError(
                f"{type(self.model).__name__} runs without a cache here, so it cannot take yours"
            )

        self.adapters.follow(torch.arange(self.batch_size))
        before = _stored_on_modules(self.model)
        self.first_logits = self._absorb(self.model._prefill(request.prompts, request.config, self.kwargs))
        self.device = self.first_logits.device
        self.prefilled_kwargs = self.kwargs
        self.prefilled_state = {
            place: value
            for place, value in _stored_on_modules(self.model).items()
            if value is not before.get(place) and value.shape[:1] == (self.batch_size,)
        }
        self.per_row = {name for name, value in self.kwargs.items() if self._has_row_per_input(name, value)}
        self.is_cached = self.kwargs["use_cache"] and any(is_cache(*each) for each in self.kwargs.items())
        self._check_can_follow()

    def __call__(self, prefixes: Prefixes, input_ids: Tensor) -> Tensor:
        """The logits `[N, V]` after `input_ids`, the prompts and the prefixes joined."""
        if prefixes.tokens.shape[1] == 0:
            self.state = self.prefilled_state
            self.kwargs = {
                name: beam_cache(value, self.model) if is_cache(name, value) else value
                for name, value in self.prefilled_kwargs.items()
            }
            return self.first_logits.clone()

        device = input_ids.device
        move = Move(prefixes.parents.to(device), RowGroups(prefixes.inputs.to(device), self.batch_size))
        self.kwargs = {name: self._follow(name, value, move) for name, value in self.kwargs.items()}
        self.adapters.follow(prefixes.inputs)
        for (module, name), value in move.apply(self.state).items():
            setattr(module, name, value)
        inputs = self.model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=1 if self.is_cached else None, **self.kwargs
        )
        outputs = self.model(**inputs, return_dict=True)
        self.state = {place: getattr(*place) for place in self.state}
        return self._absorb(outputs)

    def _absorb(self, outputs: Any) -> Tensor:
        self.kwargs = self.model._update_model_kwargs_for_generation(
            outputs, self.kwargs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )
        return outputs.logits[:, -1].contiguous()

    def _has_row_per_input(self, name: str, value: Any) -> bool:
        return (
            torch.is_tensor(value)
            and value.ndim > 0
            and value.shape[_row_dim(name, value)] == self.batch_size
        )

    def _check_can_follow(self) -> None:
        model_name = type(self.model).__name__
        for name, value in self.kwargs.items():
            if not isinstance(value, _STATELESS) and not is_cache(name, value):
                raise UnsupportedError(f"{model_name} keeps state in `{name}`, which cannot follow a beam")
            is_media = name in MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL and value is not None and len(value)
            if is_media and not self.is_cached and not self.model.config.is_encoder_decoder:
                raise InputError(f"`{name}` can be read only once per input, so it needs `use_cache=True`")

    def _follow(self, name: str, value: Any, move: Move) -> Any:
        """Bring one model argument into the order of the next step."""
        if is_cache(name, value):
            return follow(value, move, self.model)
        if name == "encoder_outputs" and value is not None:
            return self._follow_encoder(move)
        if name not in self.per_row or value is None:
            return value
        if isinstance(value, SharedRows):
            return SharedRows(value.shared, move.groups)
        if value is self.prefilled_kwargs[name] and value.is_floating_point() and value.ndim > 2:
            return SharedRows(value, move.groups)  # features are large, and seldom read again
        return value.index_select(_row_dim(name, value), move.parents.to(value.device))

    def _follow_encoder(self, move: Move) -> Any:
        prefilled = self.prefilled_kwargs["encoder_outputs"]

        def share(value: Any) -> Any:
            is_per_input = torch.is_tensor(value) and value.shape[:1] == (self.batch_size,)
            return SharedRows(value, move.groups) if is_per_input else value

        if not isinstance(prefilled, dict):
            return tuple(map(share, prefilled))
        outputs = copy.copy(prefilled)
        for name, value in prefilled.items():
            outputs[name] = share(value)
        return outputs


def _check_version(model: Any) -> None:
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if model.config.model_type in _FAULTY_BEFORE_5_27 and version < (5, 27):
        raise UnsupportedError(f"{type(model).__name__} needs transformers 5.27 or later to score rightly")


def _row_dim(name: str, value: Tensor) -> int:
    return 1 if name == "position_ids" and value.ndim == 3 else 0  # multimodal rotary positions


def _stored_on_modules(model: nn.Module) -> dict[tuple[nn.Module, str], Tensor]:
    """Tensors held as plain attributes, where models such as RecurrentGemma keep part of their cache."""
    return {
        (module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is Tensor
    }
