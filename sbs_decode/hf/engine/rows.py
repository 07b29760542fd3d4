"""Decoding with one cache row per prefix, by the model's own steps. It serves every architecture."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sbs_decode.hf import compat
from sbs_decode.hf.engine.attention import placeholder
from sbs_decode.hf.engine.prefill import Prefill, cache_parts
from sbs_decode.hf.engine.row_cache import Reordering, attend_to_parts, reorder, row_cache
from sbs_decode.hf.generate.caches import is_cache
from sbs_decode.search.prefixes import Prefixes


class RowDecoder:
    """Gives the raw next-token logits of prefixes. Empty prefixes start it again from the prefill."""

    def __init__(self, prefill: Prefill) -> None:
        self.prefill, self.model = prefill, prefill.model
        self._per_row = {
            name for name, value in prefill.kwargs.items() if self._has_row_per_input(name, value)
        }
        has_cross_cache = any(len(cache_parts(cache)) == 2 for cache in prefill.caches.values())
        self._unread = {"encoder_outputs"} if prefill.reads and has_cross_cache else set()
        """Large arguments that no step reads, so that they need not be repeated for each row."""
        if prefill.is_cached:
            self._unread |= {
                "inputs_embeds",
                *([] if compat.has_own_steps(self.model) else compat.media_names()),
            }

    def __call__(self, prefixes: Prefixes) -> Tensor:
        prefill, prompts = self.prefill, self.prefill.request.prompts
        if prefixes.tokens.shape[1] == 0:
            self._module_state = prefill.module_state
            self._inputs: Tensor | None = None
            self._kwargs = prefill.kwargs | {
                name: row_cache(cache, prefill) for name, cache in prefill.caches.items()
            }
            return prefill.logits.clone()

        tokens, inputs, parents = (field.to(prompts.device) for field in prefixes)
        self._follow(Reordering(parents, inputs, prefill.batch_size))
        arguments = self.model.prepare_inputs_for_generation(
            torch.cat([prompts[inputs], tokens], 1),
            next_sequence_length=1 if prefill.is_cached else None,
            **self._kwargs,
        )
        with prefill.router(attend_to_parts) if prefill.reads else nullcontext():
            outputs = self.model(**arguments, return_dict=True)
        self._module_state = {place: getattr(*place) for place in self._module_state}
        self._kwargs = compat.next_step_kwargs(self.model, outputs, self._kwargs)
        return outputs.logits[:, -1].contiguous()

    def _follow(self, reordering: Reordering) -> None:
        """Bring all that the model keeps per row into the order of the next step."""
        self.prefill.request.adapters.follow(reordering.inputs)
        for (module, name), value in self._module_state.items():
            setattr(module, name, reordering.apply(value))
        has_new_inputs = self._inputs is None or not torch.equal(self._inputs, reordering.inputs)
        self._inputs = reordering.inputs
        for name, value in self._kwargs.items():
            if is_cache(name, value):
                self._kwargs[name] = reorder(value, reordering, self.model)
            elif self._holds_features(name, value):
                if has_new_inputs:
                    self._kwargs[name] = features_by_row(
                        self.prefill, name, reordering.inputs, name in self._unread
                    )
            elif name in self._per_row and value is not None:
                self._kwargs[name] = reordering.apply(value, _row_dim(name, value))

    def _holds_features(self, name: str, value: Any) -> bool:
        """Whether an argument is large, and the same for all rows of an input."""
        is_fixed = name in self._per_row and not (
            compat.has_own_steps(self.model) and name not in self._unread
        )
        return value is not None and (
            name == "encoder_outputs" or (is_fixed and value.is_floating_point() and value.ndim > 2)
        )

    def _has_row_per_input(self, name: str, value: Any) -> bool:
        return (
            torch.is_tensor(value)
            and value.ndim > 0
            and value.shape[_row_dim(name, value)] == self.prefill.batch_size
        )


def features_by_row(
    prefill: Prefill, name: str, inputs: Tensor, is_unread: bool, length: int | None = None
) -> Any:
    """An argument with one row per input, or an encoder's outputs, for rows that belong to `inputs`.

    Features that no step reads become placeholders, of their own length or the one given.
    """

    def mapped(each: Any) -> Any:
        if not torch.is_tensor(each) or each.shape[:1] != (prefill.batch_size,):
            return each
        if is_unread and each.is_floating_point():
            return (
                placeholder(each, len(inputs), *each.shape[1:])
                if length is None
                else placeholder(each, len(inputs), length, *each.shape[2:])
            )
        return each.index_select(0, inputs.to(each.device))

    value = prefill.kwargs[name]
    if not isinstance(value, dict):
        return tuple(map(mapped, value)) if isinstance(value, tuple | list) else mapped(value)
    outputs = copy.copy(value)
    for name, each in value.items():
        outputs[name] = mapped(each)
    return outputs


def _row_dim(name: str, value: Tensor) -> int:
    return 1 if name == "position_ids" and value.ndim == 3 else 0  # multimodal rotary positions
