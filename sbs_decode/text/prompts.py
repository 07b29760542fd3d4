"""From a user's text or chat messages to the tokens of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import TemplateError

from sbs_decode.errors import InputError
from sbs_decode.estimators.metrics import composed
from sbs_decode.text.languages import Languages, with_marian_tag
from sbs_decode.text.literal import LiteralTokenizer

MAX_CHARACTERS = 1_000_000

Content = str | list[dict[str, Any]]
"""One input: a text, or chat messages."""


class Prompt(NamedTuple):
    line: int
    """Its place in the input, counted from 1."""
    ids: list[int]


@dataclass(frozen=True)
class Prompter:
    tokenizer: Any
    languages: Languages
    prefix: str = ""
    """Goes in front of the text, or of the last message. It may hold special tokens."""
    chat: bool = False
    """Whether to send a text as a user's message. Messages always go through the chat template."""
    system: str | None = None
    special_tokens: bool = False
    """Whether an input may hold special tokens. Otherwise their spelling is plain text."""

    def __post_init__(self) -> None:
        if (self.chat or self.system is not None) and not self.tokenizer.chat_template:
            setting = "`chat`" if self.system is None else "`system`"
            raise InputError(f"{setting} needs a model with a chat template, and this one has none")

    def __call__(self, line: int, content: Content) -> Prompt:
        try:
            return Prompt(line, self._tokenize(content))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from error

    def _tokenize(self, content: Content) -> list[int]:
        if isinstance(content, str) and (self.chat or self.system is not None):
            content = [{"role": "user", "content": content}]
        if isinstance(content, list) and self.system is not None:
            if content[0]["role"] == "system":
                raise InputError("it has a system message of its own, so leave out `system`")
            content = [{"role": "system", "content": self.system}, *content]

        # An accent saved apart from its letter would give a byte-level model other tokens.
        content = _map_texts(composed, content)
        texts: list[str] = []
        _map_texts(texts.append, content)
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
        is_text = isinstance(content, str)  # a chat template writes its own BOS
        if self.special_tokens or not any(map(self._literal.holds_special, texts)):
            return self.tokenizer.encode(self._render(content), add_special_tokens=is_text, verbose=False)
        return self._literal.encode(self._render(_map_texts(self._literal.escape, content)), is_text)

    def _render(self, content: Content) -> str:
        if isinstance(content, str):
            return with_marian_tag(self.prefix + content, self.tokenizer, self.languages)
        if not self.tokenizer.chat_template:
            raise InputError("messages need a model with a chat template, and this one has none")
        *earlier, last = content
        messages = [*earlier, last | {"content": self.prefix + last["content"]}]
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template refuses it: {error}") from error

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.tokenizer)


def _map_texts(function: Callable[[str], Any], value: Any) -> Any:
    """Apply a function to every string, since a template may also write out roles, names and tool calls."""
    if isinstance(value, dict):
        return {key: _map_texts(function, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(function, each) for each in value]
    return function(value) if isinstance(value, str) else value
