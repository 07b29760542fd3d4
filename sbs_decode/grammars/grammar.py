"""The set of texts that an output must belong to."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from sbs_decode.errors import GrammarError, InputTypeError
from sbs_decode.extras import import_extra
from sbs_decode.grammars.catalogue import Catalogue, Items
from sbs_decode.text.strings import is_valid_text

# By default llguidance allows one tokenisation of a fixed string, which would leave out part of its mass.
_ALL_TOKENISATIONS = '\n%llguidance {"no_forcing": true}\n'
_AS_JSON_DUMPS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# The defaults bound the latency of a server. These leave room for a list of some 100,000 choices.
_LIMITS = {"initial_lexer_fuel": 10**9, "step_lexer_fuel": 10**8, "max_grammar_size": 10**7}
_POSITION_AND_PREAMBLE = r"^at \d+\(\d+\): (invalid regex .* parse error: |failed to compile JSON schema: )?"


@dataclass(frozen=True)
class Grammar:
    """Built by one of the class methods, which need no model and refuse a faulty definition."""

    definition: str
    """In llguidance's variant of Lark, or the digest of a catalogue."""
    catalogue: Catalogue | None = field(default=None, compare=False, repr=False, kw_only=True)
    """The trie that `tokens` has built."""

    @classmethod
    def json_schema(
        cls, schema: Mapping[str, Any] | str | bytes, *, free_whitespace: bool = False
    ) -> Grammar:
        """JSON that fits the schema, with properties in the schema's order.

        It is spaced as by `json.dumps`, so that a value has one text, unless `free_whitespace` is set.
        """
        try:
            schema = json.loads(schema if isinstance(schema, str | bytes) else json.dumps(schema))
        except (RecursionError, TypeError, ValueError) as error:
            raise GrammarError(f"the JSON schema is not valid JSON: {error}") from error
        if not isinstance(schema, dict):
            raise GrammarError(f"the JSON schema must be an object, got {json.dumps(schema)[:40]}")
        schema = {"x-guidance": {} if free_whitespace else _AS_JSON_DUMPS} | schema
        return cls._checked("JSON schema", f"start: %json {json.dumps(schema)}")

    @classmethod
    def regex(cls, pattern: str) -> Grammar:
        """Texts that match the pattern from start to end. It may not look around or refer back."""
        _check_strings("the pattern", [pattern])
        return cls._checked("pattern", f"start: /{import_extra('llguidance').regex_to_lark(pattern, '')}/")

    @classmethod
    def choice(cls, texts: Iterable[str]) -> Grammar:
        """Exactly one of the texts."""
        if isinstance(texts, str):
            raise InputTypeError("the choices must be a list of strings, not one string")
        if not (texts := list(texts)):
            raise GrammarError("the list of choices is empty")
        _check_strings("each choice", texts)
        literals = (json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in texts)
        return cls._checked("list of choices", f"start: CHOICE\nCHOICE: {' | '.join(literals)}")

    @classmethod
    def lark(cls, rules: str) -> Grammar:
        """A context-free grammar in Lark's notation, whose rule `start` derives the texts."""
        _check_strings("the grammar", [rules])
        return cls._checked("grammar", rules)

    @classmethod
    def tokens(cls, items: Items) -> Grammar:
        """One of a catalogue's items and then EOS. They are sequences of token ids, or a tensor `[N, L]`."""
        catalogue = Catalogue(items)
        return cls(catalogue.definition, catalogue=catalogue)

    def matcher(self, vocabulary: Any) -> Any:
        """llguidance's matcher at the start of the text."""
        source = self.definition + _ALL_TOKENISATIONS
        return import_extra("llguidance").LLMatcher(vocabulary, source, log_level=0, limits=_limits())

    @classmethod
    def _checked(cls, kind: str, definition: str) -> Grammar:
        validate = import_extra("llguidance").LLMatcher.validate_grammar_with_warnings
        # A warning means that something was ignored, which would change the set of texts.
        if messages := validate(definition + _ALL_TOKENISATIONS, limits=_limits())[1]:
            raise GrammarError(f"the {kind} cannot be used: {_one_line(messages[0], kind == 'grammar')}")
        return cls(definition)


def _limits() -> Any:
    return import_extra("llguidance").LLParserLimits(**_LIMITS, verbose_errors=False)


def _check_strings(name: str, values: list[Any]) -> None:
    for value in values:
        if not isinstance(value, str):
            raise InputTypeError(f"{name} must be a string, got {value!r}")
        if not is_valid_text(value):
            raise GrammarError(f"{name} must be valid Unicode, got {value!r}")


def _one_line(message: str, has_own_lines: bool) -> str:
    """The message without its indented excerpts, and with a position only if the user wrote the Lark."""
    message = " ".join(line.removeprefix("error: ") for line in message.splitlines() if line[:1].strip())
    return message if has_own_lines else re.sub(_POSITION_AND_PREAMBLE, "", message)
