"""Token ids, texts or chat messages as the tokens of prompts."""

import numbers
from collections.abc import Mapping
from typing import Any

from sbs_decode.errors import InputError, InputTypeError, PositionLimitError
from sbs_decode.search.checks import as_python
from sbs_decode.text.languages import Languages
from sbs_decode.text.prompts import Prompter
from sbs_decode.vllm.engine import VLLM


def encode_prompts(engine: VLLM, inputs: Any, attention_mask: Any, max_new_tokens: int) -> list[list[int]]:
    """One list of tokens per input. As with `tokenizer(text)`, a text may spell special tokens."""
    if isinstance(inputs, Mapping) and "input_ids" in inputs:
        inputs, attention_mask = inputs["input_ids"], inputs.get("attention_mask", attention_mask)
    inputs = _plain(inputs)
    if isinstance(inputs, str) or (
        isinstance(inputs, list) and inputs and not isinstance(inputs[0], str | list)
    ):
        inputs = [inputs]  # a single text, list of ids or conversation
    if not isinstance(inputs, list) or not inputs:
        raise InputTypeError("pass a list of prompts, each a text, a list of token ids or a list of messages")
    if attention_mask is not None:
        rows = zip(inputs, _plain(attention_mask), strict=True)
        inputs = [[token for token, is_text in zip(*row, strict=True) if is_text] for row in rows]

    prompter = Prompter(engine.tokenizer, Languages(), special_tokens=True)
    vocab_size, room = engine.vocab_size, engine.backend.max_length - max_new_tokens
    prompts = [_encode(prompter, index, content) for index, content in enumerate(inputs)]
    for index, prompt in enumerate(prompts):
        if not prompt:
            raise InputError(f"input {index} has no tokens")
        if not 0 <= min(prompt) <= max(prompt) < vocab_size:
            raise InputError(f"input {index} holds a token outside the vocabulary of {vocab_size}")
        if len(prompt) > room:
            raise PositionLimitError(
                f"vLLM serves {engine.backend.max_length} positions, too few for the {len(prompt)} tokens of "
                f"input {index} and {max_new_tokens} new ones: shorten it or lower `max_new_tokens`"
            )
    return prompts


def _encode(prompter: Prompter, index: int, content: Any) -> list[int]:
    if isinstance(content, list) and all(isinstance(token, numbers.Integral) for token in content):
        return [*map(int, content)]
    is_chat = isinstance(content, list) and all(
        isinstance(message, dict) and "role" in message for message in content
    )
    if not (isinstance(content, str) or (is_chat and isinstance(content[-1].get("content"), str))):
        raise InputTypeError(f"input {index} is not a text, a list of token ids or a list of text messages")
    try:
        return prompter(index, content).ids
    except InputError as error:
        raise InputError(f"input {index}: {error.__cause__}") from error


def _plain(value: Any) -> Any:
    """Tuples, arrays and tensors as lists, also inside a list."""
    return [*map(_plain, value)] if isinstance(value, list | tuple) else as_python(value)
