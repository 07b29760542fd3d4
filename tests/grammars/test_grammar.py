"""Grammars allow exactly the token sequences whose text they hold, under every kind of tokenizer."""

import itertools
import json
import re

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from sbs_decode import Grammar
from sbs_decode.errors import GrammarError, InputTypeError
from sbs_decode.grammars.matching import GrammarConstraint
from sbs_decode.text.decoding import TextDecoder

EOS = 1
_BYTE_FALLBACK = [
    decoders.Replace("▁", " "),
    decoders.ByteFallback(),
    decoders.Fuse(),
    decoders.Strip(" ", 1),
]
KINDS = {
    "byte level": (decoders.ByteLevel(), "a b ab Ġ Ġa Ġb Ã © Ã©"),
    "metaspace": (decoders.Metaspace(), "a b ab ▁ ▁a ▁b é"),
    "byte fallback": (decoders.Sequence(_BYTE_FALLBACK), "a b ab ▁ ▁a ▁b <0xC3> <0xA9> <0x20>"),
    "word piece": (decoders.WordPiece(cleanup=False), "a b ab ##a ##b ##é"),
}


def tokenizer_of(decoder, pieces):
    backend = Tokenizer(
        models.WordLevel({piece: id for id, piece in enumerate(["<pad>", "</s>", *pieces])}, "<pad>")
    )
    backend.decoder = decoder
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def constraint_of(grammar, tokenizer, prompt=(), eos_tokens=(EOS,), openers=()):
    decoder = TextDecoder(tokenizer)
    return GrammarConstraint(
        [grammar], tokenizer, lambda _, tokens: decoder(prompt, tokens), eos_tokens, openers
    )


def allows(constraint, tokens, vocab_size):
    state = constraint.start(0)
    for token in tokens:
        if not constraint.allowed([state], vocab_size)[0, token]:
            return False
        state = constraint.advance(state, token)
    return True


@pytest.mark.parametrize("prompt", [(), (2,)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_allowed_sequences_are_those_whose_text_matches(kind, prompt):
    tokenizer = tokenizer_of(KINDS[kind][0], KINDS[kind][1].split())
    pattern, size = "(ab| b|a b|aé| aé)", len(tokenizer)
    constraint, decoder = constraint_of(Grammar.regex(pattern), tokenizer, prompt), TextDecoder(tokenizer)
    sequences = [tokens for length in range(4) for tokens in itertools.product(range(2, size), repeat=length)]
    expected = {tokens for tokens in sequences if re.fullmatch(pattern, decoder(prompt, tokens))}
    assert len(expected) > 3
    assert {tokens for tokens in sequences if allows(constraint, (*tokens, EOS), size + 3)} == expected
    assert not constraint.allowed([constraint.start(0)], size + 3)[0, [0, size]].any()


def test_a_tokenizer_of_plain_bytes():
    tokenizer = transformers.ByT5Tokenizer()
    constraint = constraint_of(Grammar.choice(["é ü"]), tokenizer)
    assert [allows(constraint, tokenizer.encode(text), len(tokenizer)) for text in ("é ü", "é u")] == [
        True,
        False,
    ]


def test_openers_and_ordinary_end_tokens():
    tokenizer = tokenizer_of(decoders.Fuse(), "a.")
    constraint = constraint_of(Grammar.regex(r"a\.?a\."), tokenizer, eos_tokens=[3], openers=[0])
    assert allows(constraint, (0, 2, 2, 3), 4)
    assert not any(allows(constraint, tokens, 4) for tokens in [(0, 0), (2, 0), (2, 3), (2, 2, 1)])


def test_an_item_that_is_a_special_token_is_text():
    tokenizer = tokenizer_of(decoders.Fuse(), "a")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<item>"]})
    assert allows(constraint_of(Grammar.choice(["<item>"]), tokenizer), (3, EOS), 4)


def test_the_unknown_token_may_stand_in_free_text_only():
    tokenizer = tokenizer_of(decoders.Fuse(), ["a", "<unk>"])
    tokenizer.add_special_tokens({"unk_token": "<unk>"})
    free, fixed = (constraint_of(Grammar.regex(pattern), tokenizer) for pattern in ("a.*a", "aa"))
    assert allows(free, (2, 3, 2, EOS), 4)
    assert allows(fixed, (2, 2, EOS), 4)
    assert not any(allows(fixed, tokens, 4) for tokens in [(3,), (2, 3), (2, 2, 3)])
    assert not any(allows(free, tokens, 4) for tokens in [(3,), (2, 0), (2, 3, EOS)])


@pytest.fixture(scope="module")
def holds(smollm):
    tokenizer = smollm[1]

    def holds(grammar, text):
        constraint = constraint_of(grammar, tokenizer, eos_tokens=[tokenizer.eos_token_id])
        pieces = [token for letter in text for token in tokenizer.encode(letter)]
        verdicts = {
            allows(constraint, [*tokens, tokenizer.eos_token_id], len(tokenizer))
            for tokens in (tokenizer.encode(text), pieces)
        }
        assert len(verdicts) == 1, "all tokenisations of a text must count"
        return verdicts.pop()

    return holds


@given(st.lists(st.text('a"\\/|\n\x7f é😀', max_size=4), min_size=2, max_size=4, unique=True))
def test_choices_are_taken_literally(holds, texts):
    grammar = Grammar.choice(texts[1:])
    assert [holds(grammar, text) for text in texts] == [False] + [True] * len(texts[1:])


@pytest.mark.parametrize(
    "pattern", [r"^\d{2}/\w$", r"(?i)ab|a", r"a\/b?", "a\nb", "", r"[^a]*", r"a.b", "a #b"]
)
def test_patterns_match_as_in_python(holds, pattern):
    for text in ["", "12/é", "12/", "AB", "a", "a/", "a/b", "a\nb", "a #b", "ab"]:
        assert holds(Grammar.regex(pattern), text) == bool(re.fullmatch(pattern, text)), text


def test_a_schema_has_one_text_per_value_unless_whitespace_is_free(holds):
    schema = {"type": "object", "properties": {"city": {"enum": ["Zürich"]}, "n": {"type": "array"}}}
    value = {"city": "Zürich", "n": [1, 2]}
    plain, indented = (json.dumps(value, ensure_ascii=False, indent=indent) for indent in (None, 1))
    assert holds(Grammar.json_schema(schema), plain)
    assert not holds(Grammar.json_schema(json.dumps(schema)), indented)
    assert holds(Grammar.json_schema(schema, free_whitespace=True), indented)
    assert not holds(Grammar.json_schema(schema), '{"city": "Bern"}')


def test_a_context_free_grammar(holds):
    grammar = Grammar.lark('start: "(" start ")" | "hello"  // nested')
    assert [holds(grammar, text) for text in ("((hello))", "((hello)", "hello)")] == [True, False, False]


def test_a_long_list_of_choices(holds):
    grammar = Grammar.choice(f"item {number**2}" for number in range(20_000))
    assert [holds(grammar, f"item {number}") for number in (12345**2, 12345**2 + 1)] == [True, False]


@pytest.mark.parametrize(
    ("build", "argument", "message"),
    [
        (Grammar.regex, "(a", "the pattern cannot be used: unclosed group$"),
        (Grammar.regex, "a(?=b)", "look-ahead"),
        (Grammar.regex, re.compile("a"), "must be a string"),
        (Grammar.json_schema, "{", "not valid JSON"),
        (Grammar.json_schema, "[]", "must be an object"),
        (Grammar.json_schema, {"type": "objct"}, "cannot be used: .*objct"),
        (Grammar.json_schema, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (Grammar.json_schema, {"$ref": "other.json"}, "other.json"),
        (Grammar.choice, [], "empty"),
        (Grammar.choice, "yes", "not one string"),
        (Grammar.choice, ["\udc80"], "Unicode"),
        (Grammar.lark, "start: b\nb: c", r'at 2\(4\): unknown name: "c"'),
    ],
)
def test_a_faulty_definition_is_one_line(build, argument, message):
    with pytest.raises((GrammarError, InputTypeError), match=message) as caught:
        build(argument)
    assert "\n" not in str(caught.value)
