"""A transformers model as a step function: one prefill per input, then one row per open prefix."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from sbs_decode.hf.caches import Move, beam_cache, follow
from sbs_decode.hf.request import Request
from sbs_decode.hf.rows import RowGroups, SharedRows
from sbs_decode.prefixes import Prefixes


class Stepper:
    """Gives the raw next-token logits of prefixes. It can be searched more than once on one prefill."""

    def __init__(self, request: Request) -> None:
        self.model = request.model
        self.batch_size = len(request.prompts)
        self.kwargs = dict(request.model_kwargs)
        self.first_logits = self._absorb(self.model._prefill(request.prompts, request.config, self.kwargs))
        self.prefilled_kwargs = self.kwargs

    def __call__(self, prefixes: Prefixes, input_ids: Tensor) -> Tensor:
        """The logits `[N, V]` after `input_ids`, the prompts and the prefixes joined."""
        if prefixes.tokens.shape[1] == 0:
            self.rows = self.batch_size
            self.kwargs = {
                name: beam_cache(value) if name in ALL_CACHE_NAMES else value
                for name, value in self.prefilled_kwargs.items()
            }
            return self.first_logits.clone()

        device = input_ids.device
        move = Move(prefixes.parents.to(device), RowGroups(prefixes.inputs.to(device), self.batch_size))
        self.kwargs = {name: self._follow(name, value, move) for name, value in self.kwargs.items()}
        self.rows = len(input_ids)
        new_tokens = 1 if self.kwargs["use_cache"] else None
        inputs = self.model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=new_tokens, **self.kwargs
        )
        return self._absorb(self.model(**inputs, return_dict=True))

    def _absorb(self, outputs: ModelOutput) -> Tensor:
        self.kwargs = self.model._update_model_kwargs_for_generation(
            outputs, self.kwargs, is_encoder_decoder=self.model.config.is_encoder_decoder
        )
        return outputs.logits[:, -1].contiguous()

    def _follow(self, name: str, value: Any, move: Move) -> Any:
        """Bring one model argument into the order of the next step."""
        if value is None:
            return None
        if name in ALL_CACHE_NAMES:
            return follow(value, move, self.model)
        if name == "encoder_outputs":
            return self._follow_encoder(move)
        if isinstance(value, SharedRows):
            return SharedRows(value.shared, move.groups)
        if not isinstance(value, Tensor):
            return value
        row_dim = 1 if name == "position_ids" and value.ndim == 3 else 0  # multimodal rotary positions
        if value.ndim == 0 or value.shape[row_dim] != self.rows:
            return value
        if value is self.prefilled_kwargs.get(name) and value.is_floating_point() and value.ndim > 2:
            # Features and embeddings are large, and most models do not read them again.
            return SharedRows(value, move.groups) if self.rows == self.batch_size else value
        return value.index_select(row_dim, move.parents.to(value.device))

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
