"""From a user's text or chat messages to the tokens of a prompt."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from jinja2 import TemplateError

from sbs_decode.errors import InputError
from sbs_decode.text.languages import Languages, with_marian_tag
from sbs_decode.text.literal import LiteralTokenizer
from sbs_decode.text.strings import composed

Content = str | list[dict[str, Any]]
"""One input: a text, or chat messages."""

MAX_CHARACTERS = 1_000_000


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

    def __call__(
        self, line: int, content: Content, template_arguments: dict[str, Any] | None = None
    ) -> Prompt:
        try:
            return Prompt(line, self._tokenize(content, template_arguments or {}))
        except InputError as error:
            raise InputError(f"line {line}: {error}") from error

    def _tokenize(self, content: Content, arguments: dict[str, Any]) -> list[int]:
        if isinstance(content, str) and (self.chat or self.system is not None):
            content = [{"role": "user", "content": content}]
        if isinstance(content, list) and self.system is not None:
            if content[0]["role"] == "system":
                raise InputError("it has a system message of its own, so leave out `system`")
            content = [{"role": "system", "content": self.system}, *content]

        is_text = isinstance(content, str)  # a chat template writes its own BOS
        # An accent saved apart from its letter would give a byte-level model other tokens.
        parts = _map_texts(composed, [content, {} if is_text else arguments])
        texts: list[str] = []
        _map_texts(texts.append, parts)
        if sum(map(len, texts)) > MAX_CHARACTERS:
            raise InputError(f"it is longer than the limit of {MAX_CHARACTERS:,} characters")
        if self.special_tokens or not any(map(self._literal.holds_special, texts)):
            ids = self.tokenizer.encode(self._render(*parts), add_special_tokens=is_text, verbose=False)
        else:
            ids = self._literal.encode(self._render(*_map_texts(self._literal.escape, parts)), is_text)
        return self._framed_once(ids) if is_text else ids

    def _render(self, content: Content, arguments: dict[str, Any]) -> str:
        if isinstance(content, str):
            return with_marian_tag(self.prefix + content, self.tokenizer, self.languages)
        if not self.tokenizer.chat_template:
            raise InputError("messages need a model with a chat template, and this one has none")
        apply = self.tokenizer.apply_chat_template
        if own := arguments.keys() & inspect.signature(apply).parameters.keys() - {"tools", "documents"}:
            raise InputError(f"its chat_template_kwargs set {min(own)}, which is no variable of a template")
        *earlier, last = content
        messages = [*earlier, last | {"content": self.prefix + last["content"]}]
        render = partial(apply, messages, add_generation_prompt=True, tokenize=False)
        try:
            prompt = render(**arguments)
            if "tools" in arguments and prompt == render(**arguments | {"tools": None}):
                raise TemplateError("it has no place for tools, so remove or rename the field 'tools'")
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the model's chat template refuses it: {error}") from error
        return prompt

    def _framed_once(self, ids: list[int]) -> list[int]:
        """Take back the BOS or EOS that the tokenizer added, if the text spelled its own."""
        before, after = self._frame
        if before and ids[:before] == ids[before : 2 * before]:
            ids = ids[before:]
        return ids[:-after] if after and ids[-after:] == ids[-2 * after : -after] else ids

    @cached_property
    def _frame(self) -> tuple[int, int]:
        """How many tokens the tokenizer adds before a text, and after it."""
        is_added = self.tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        return (is_added.index(0), is_added[::-1].index(0)) if 0 in is_added else (0, 0)

    @cached_property
    def _literal(self) -> LiteralTokenizer:
        return LiteralTokenizer(self.tokenizer)


def turn_ends(tokenizer: Any) -> list[int]:
    """The tokens that end an assistant's turn: the tokenizer's EOS, and what the template puts after one."""
    if not tokenizer.chat_template:
        return []
    ends = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply0"}]
    with suppress(TemplateError, TypeError, ValueError):  # some templates take other turns only
        rest = tokenizer.apply_chat_template(messages, tokenize=False).partition("Reply0")[2].lstrip()
        added = tokenizer.added_tokens_decoder.items()
        ends += [token for token, spelling in added if rest.startswith(spelling.content)]
    return ends


def _map_texts(function: Callable[[str], Any], value: Any) -> Any:
    """Apply a function to every string, since a template may also write out roles, keys and tool calls."""
    if isinstance(value, dict):
        return {function(key): _map_texts(function, each) for key, each in value.items()}
    if isinstance(value, list):
        return [_map_texts(function, each) for each in value]
    return function(value) if isinstance(value, str) else value
