"""Texts and chat messages as the arguments of `generate`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sbs_decode.hf.generate.request import token_ids
from sbs_decode.hf.generate.settings import passed
from sbs_decode.text.inputs import encode_inputs


def with_prompts(model: Any, inputs: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    tokenizer = getattr(arguments["tokenizer"], "tokenizer", arguments["tokenizer"])  # a processor holds one
    prompts, ends = encode_inputs(tokenizer, inputs, arguments.get("attention_mask"))
    return with_turn_ends(arguments, model.generation_config, ends) | padded(model, tokenizer, prompts)


def padded(model: Any, tokenizer: Any, prompts: Sequence[list[int]]) -> dict[str, Any]:
    """The prompts as arguments of `generate`, padded on the side that the model needs."""
    side = "right" if model.config.is_encoder_decoder else "left"
    rows = [*map(torch.tensor, prompts)]

    def pad(rows: list[Tensor], value: int) -> Tensor:
        return pad_sequence(rows, True, value, side).to(model.device)

    return {
        "input_ids": pad(rows, tokenizer.pad_token_id or 0),
        "attention_mask": pad([torch.ones_like(row) for row in rows], 0),
    }


def with_turn_ends(arguments: dict[str, Any], checkpoint: Any, ends: Sequence[int]) -> dict[str, Any]:
    """Add the tokens that end a turn to the checkpoint's EOS, unless the caller has chosen the ends."""
    if not ends or "eos_token_id" in arguments or passed("eos_token_id", arguments) is not None:
        return arguments
    return arguments | {"eos_token_id": [*dict.fromkeys([*token_ids(checkpoint.eos_token_id), *ends])]}
