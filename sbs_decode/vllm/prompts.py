"""Refuse the prompts that an engine cannot take."""

from collections.abc import Sequence

from sbs_decode.errors import InputError, PositionLimitError
from sbs_decode.vllm.engine import VLLM


def check_prompts(engine: VLLM, prompts: Sequence[list[int]], max_new_tokens: int) -> None:
    vocab_size, room = engine.vocab_size, engine.backend.max_length - max_new_tokens
    for index, prompt in enumerate(prompts):
        if not 0 <= min(prompt) <= max(prompt) < vocab_size:
            raise InputError(f"input {index} holds a token outside the vocabulary of {vocab_size}")
        if len(prompt) > room:
            raise PositionLimitError(
                f"vLLM serves {engine.backend.max_length} positions, too few for the {len(prompt)} tokens of "
                f"input {index} and {max_new_tokens} new ones: shorten it or lower `max_new_tokens`"
            )
