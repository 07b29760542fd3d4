"""The inputs of `sample`, given as texts, chat messages or token ids, as the tokens of prompts."""

import numbers
from typing import Any

from sbs_decode.errors import InputError, InputTypeError
from sbs_decode.search.checks import as_python
from sbs_decode.text.languages import Languages
from sbs_decode.text.prompts import Prompter, turn_ends


def encode_inputs(
    tokenizer: Any, inputs: Any, attention_mask: Any = None
) -> tuple[list[list[int]], list[int]]:
    """The tokens of each input and, if any input is a chat, those that end a turn.

    As with `tokenizer(text)`, a text may spell special tokens.
    """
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

    prompter = Prompter(tokenizer, Languages(), special_tokens=True)
    prompts = [_encode(prompter, index, content) for index, content in enumerate(inputs)]
    if [] in prompts:
        raise InputError(f"input {prompts.index([])} has no tokens")
    is_chat = any(isinstance(each, list) and isinstance(each[0], dict) for each in inputs)
    return prompts, turn_ends(tokenizer) if is_chat else []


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
