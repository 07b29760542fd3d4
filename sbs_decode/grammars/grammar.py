"""The set of texts that an output must belong to."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

from sbs_decode.errors import GrammarError, InputTypeError
from sbs_decode.extras import import_extra
from sbs_decode.grammars import schemas
from sbs_decode.grammars.catalogue import DEFINITION_PREFIX, Catalogue, Items
from sbs_decode.grammars.lark import depth_of, without_lexer
from sbs_decode.grammars.vocabulary import byte_vocabulary
from sbs_decode.text.strings import is_valid_text

FEW_TEXTS, _LONGEST_COUNTED = 20_000, 2_000
_MAX_RULE_DEPTH = 300  # a longer chain could overflow llguidance's stack

# By default llguidance allows one tokenisation of a fixed string, which would leave out part of its mass.
_ALL_TOKENISATIONS = '\n%llguidance {"no_forcing": true}\n'
_AS_JSON_DUMPS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_CHOICES, _NOTES = "start: CHOICE\nCHOICE: ", "\n// sbs-decode: "
# The defaults bound the latency of a server. These leave room for a list of some 100,000 choices.
_LIMITS = {"initial_lexer_fuel": 10**9, "step_lexer_fuel": 10**8, "max_grammar_size": 10**7}
_POSITION_AND_PREAMBLE = r"^at \d+\(\d+\): (invalid regex .* parse error: |failed to compile JSON schema: )?"
_ALLOWED = re.compile(b"[^\0]")
# What llguidance advises is about options of its own.
_ADVICE = {
    "oneOf constraints are not supported.*": "oneOf can be enforced only if its branches differ in type or "
    "in a required constant: use anyOf, or give each branch such a constant",
    "no tokenizer - can't validate.*": 'a grammar describes text, so write a token in quotes, as "<think>"',
}


@dataclass(frozen=True)
class Grammar:
    """Built by one of the class methods, which need no model and refuse a faulty definition."""

    definition: str
    """In llguidance's variant of Lark, with any schema in a last comment, or the digest of a catalogue."""
    catalogue: Catalogue | None = field(default=None, compare=False, repr=False, kw_only=True)
    """The trie that `tokens` has built."""

    @classmethod
    def json_schema(cls, schema: Any, *, free_whitespace: bool = False) -> Grammar:
        """JSON that fits a schema, given as a dict, a JSON text or a pydantic model.

        An object has the properties that it lists, in their order, and others only if `additionalProperties`
        allows them. The text is spaced as by `json.dumps`, unless `free_whitespace` is set.
        """
        schema = schemas.parsed(schema)
        try:
            schemas.validator(schema)
            tight = schemas.tightened(schema := schemas.standard(schema))
        except RecursionError:
            raise GrammarError(f"the JSON schema nests too deep: the limit is {schemas.MAX_DEPTH}") from None
        # This shows that the branches of each oneOf exclude one another, and not just once they are closed.
        cls._checked("JSON schema", f"start: %json {json.dumps(schemas.with_branches_inlined(schema))}")
        options = {"whitespace_flexible": True} if free_whitespace else _AS_JSON_DUMPS
        options = schema.get("x-guidance", options) | {"json_allow_general_unicode_escapes": True}
        tight |= {"x-guidance": options | {"coerce_one_of": "oneOf" in json.dumps(schema)}}
        notes = _NOTES + json.dumps({"schema": schema})
        return cls._checked(
            "JSON schema", f"start: %json {json.dumps(tight)}{notes}", "falling back to anyOf"
        )

    @classmethod
    def regex(cls, pattern: str) -> Grammar:
        """Texts that match the pattern from start to end. It may not look around or refer back."""
        _check_strings("the pattern", [pattern])
        return cls._checked("pattern", f"start: /{import_extra('llguidance').regex_to_lark(pattern, '')}/")

    @classmethod
    def choice(cls, texts: Iterable[str], *, eos: bool = True) -> Grammar:
        """Exactly one of the texts.

        With `eos=False` an output ends with its text, so that the probability of stopping there does not
        count, as in multiple-choice benchmarks. No text may then begin another.
        """
        if isinstance(texts, str):
            raise InputTypeError("the choices must be a list of strings, not one string")
        if not (texts := list(texts)):
            raise GrammarError("the list of choices is empty")
        _check_strings("each choice", texts)
        for first, second in () if eos else pairwise(sorted({*texts})):
            if second.startswith(first):
                raise GrammarError(
                    f"with eos=False the choice {first!r} ends the output, so {second!r} is out of reach: "
                    "end each choice with a mark, such as a full stop or a line break"
                )
        literals = (json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") for text in texts)
        notes = "" if eos or texts == [""] else _NOTES + json.dumps({"eos": False})
        return cls._checked("list of choices", _CHOICES + " | ".join(literals) + notes)

    @classmethod
    def lark(cls, rules: str) -> Grammar:
        """A context-free grammar in Lark's notation, whose rule `start` derives the texts."""
        _check_strings("the grammar", [rules])
        if depth_of(rules) > _MAX_RULE_DEPTH:
            raise GrammarError(f"the grammar has a chain of more than {_MAX_RULE_DEPTH} definitions")
        as_given = cls._checked("grammar", rules)
        for form in without_lexer(rules):
            with suppress(GrammarError):
                return cls._checked("grammar", form)
        return as_given

    @property
    def has_few_texts(self) -> bool:
        """Whether it is a choice or has up to 20,000 texts. A sample is then conditional by default."""
        if not self.is_text:
            return False
        spaced = self.definition.replace('"whitespace_flexible": true', '"whitespace_flexible": false')
        return self.definition.startswith(_CHOICES) or _has_few_texts(spaced)

    @property
    def is_text(self) -> bool:
        return not self.definition.startswith(DEFINITION_PREFIX)

    @property
    def needs_eos(self) -> bool:
        return self._notes.get("eos", True)

    def fits(self, text: str) -> bool:
        """Whether the whole text is valid. Under a schema, the jsonschema library must agree."""
        matcher = self._byte_matcher.deep_copy()
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting() and self._validator(text)

    @classmethod
    def tokens(cls, items: Items) -> Grammar:
        """One of a catalogue's items and then EOS. They are sequences of token ids, or a tensor `[N, L]`."""
        catalogue = Catalogue(items)
        return cls(catalogue.definition, catalogue=catalogue)

    def matcher(self, vocabulary: Any) -> Any:
        """llguidance's matcher at the start of the text."""
        source = self.definition + _ALL_TOKENISATIONS
        return import_extra("llguidance").LLMatcher(vocabulary, source, log_level=0, limits=_limits())

    def __getstate__(self) -> dict[str, Any]:
        return {"definition": self.definition, "catalogue": self.catalogue}  # a matcher cannot be pickled

    @cached_property
    def _notes(self) -> dict[str, Any]:
        return json.loads(self.definition.partition(_NOTES)[2] or "{}")

    @cached_property
    def _byte_matcher(self) -> Any:
        return self.matcher(byte_vocabulary())

    @cached_property
    def _validator(self) -> Callable[[str], bool]:
        return schemas.validator(self._notes["schema"]) if "schema" in self._notes else lambda text: True

    @classmethod
    def _checked(cls, kind: str, definition: str, harmless: str = "\0") -> Grammar:
        validate = import_extra("llguidance").LLMatcher.validate_grammar_with_warnings
        # A warning means that something was ignored, which would change the set of texts.
        is_error, messages = validate(definition + _ALL_TOKENISATIONS, limits=_limits())
        if messages := [each for each in messages if is_error or harmless not in each]:
            raise GrammarError(f"the {kind} cannot be used: {_one_line(messages[0], kind == 'grammar')}")
        return cls(definition)


@lru_cache(256)
def _has_few_texts(definition: str) -> bool:
    """Walk the texts byte by byte. Where ASCII may stand only it counts, or a year would have 10^11 texts."""
    matcher = Grammar(definition).matcher(byte_vocabulary())
    waiting: list[tuple[int, list[int]]] = [(0, [])]
    count = length = 0
    while waiting:
        start, read = waiting.pop()
        matcher.rollback(length - start)  # a copy would copy the lexer too
        matcher.consume_tokens(read)
        length, count = start + len(read), count + matcher.is_accepting()
        if not matcher.is_stopped():
            mask = matcher.compute_logit_bias()
            found = [*_ALLOWED.finditer(mask, 0, 128)] or _ALLOWED.finditer(mask, 128, 256)
            waiting += [(length, [each.start()]) for each in found]
        if count + len(waiting) > FEW_TEXTS or length > _LONGEST_COUNTED or matcher.is_error():
            return False
    return True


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
    for theirs, ours in _ADVICE.items():
        message = re.sub(theirs, ours, message)
    return message if has_own_lines else re.sub(_POSITION_AND_PREAMBLE, "", message)
