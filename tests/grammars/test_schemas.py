"""The texts of schemas and Lark grammars, with jsonschema as the oracle."""

import json
import pickle
import random
from decimal import Decimal
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from sbs_decode import Grammar
from sbs_decode.errors import GrammarError
from sbs_decode.grammars.vocabulary import byte_vocabulary


def lets_through(grammar, text):
    """Whether the mask alone allows the text."""
    matcher = grammar.matcher(byte_vocabulary())
    return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()


def compiled(schema):
    try:
        return Grammar.json_schema(schema)
    except GrammarError as error:
        assume("nsatisfiable" not in str(error))
        raise


ends = st.integers(-1200, 1200).map(lambda n: n / 1000) | st.integers(-3, 3)
bounds = st.dictionaries(
    st.sampled_from(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]), ends, max_size=2
)
leaves = st.one_of(
    st.builds(lambda kind, own: {"type": kind} | own, st.sampled_from(["number", "integer"]), bounds),
    st.sampled_from(["date", "time", "date-time", "uuid"]).map(
        lambda name: {"type": "string", "format": name}
    ),
    st.sampled_from([{"type": "string", "maxLength": 3}, {"enum": [1.5, "é", None]}, {"type": "boolean"}]),
)
schemas = st.recursive(
    leaves,
    lambda inner: st.one_of(
        inner.map(lambda each: {"type": "array", "items": each, "maxItems": 2}),
        st.lists(inner, min_size=2, max_size=2).map(lambda each: {"anyOf": each}),
        st.dictionaries(st.sampled_from("abc"), inner).map(
            lambda each: {"type": "object", "properties": each, "required": [*each][:1]}
        ),
    ),
    max_leaves=4,
)


@settings(max_examples=60, deadline=None)
@given(schemas)
def test_random_walks_end_in_valid_texts(schema):
    grammar, rng = compiled(schema), random.Random(0)
    oracle = jsonschema.Draft202012Validator(
        schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER
    )
    for _ in range(8):
        matcher, text = grammar.matcher(byte_vocabulary()), b""
        while len(text) < 400 and not (matcher.is_accepting() and rng.random() < 0.4):
            if not (allowed := [at for at, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]):
                break
            text += bytes([rng.choice(allowed)])
            matcher.consume_token(text[-1])
        if matcher.is_accepting():
            assert oracle.is_valid(json.loads(text)), text
            assert grammar.fits(text.decode())


@settings(max_examples=60, deadline=None)
@given(bounds)
def test_exactly_the_valid_numbers_have_their_shortest_spelling(own):
    grammar = compiled(schema := {"type": "number"} | own)
    near = {round(end + step, size) for end in own.values() for size in range(4) for step in (-0.1, 0, 0.01)}
    for number in {0, *near}:
        text = f"{Decimal(str(number + 0)).normalize():f}"
        assert lets_through(grammar, text) == jsonschema.Draft202012Validator(schema).is_valid(number), text


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


class Fish(pydantic.BaseModel):
    kind: Literal["fish"] = "fish"


class Bird(pydantic.BaseModel):
    kind: Literal["bird"] = "bird"
    ring: pydantic.UUID4 | None = None


class Keeper(pydantic.BaseModel):
    pet: Fish | Bird = pydantic.Field(discriminator="kind")


UUID = '"123e4567-e89b-{}2d3-{}456-426614174000"'
NULLABLE = {"nullable": True}
A, B = ({"type": "object", "properties": {name: {"type": "integer"}}} for name in "ab")
BASE = {"$ref": "#/$defs/a"}
INHERITED = {"properties": {"x": BASE, "y": {"allOf": [BASE, B]}}, "$defs": {"a": A}}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.001", "0"),
        ({"type": "number", "minimum": 0, "maximum": 0.99}, "0.9", "1"),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, "0.5", "0"),
        ({"type": "number", "multipleOf": 0.01}, "0.07", "0.075"),
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "string", "format": "date-time"}, '"2000-02-29T10:00:59Z"', '"1900-02-29T10:00:59Z"'),
        ({"type": "string"}, json.dumps("café"), "1"),
        ({"name": "f", "schema": A, "strict": True}, '{"a": 1}', "1"),
        ({"type": "function", "function": {"name": "f", "parameters": A}}, '{"a": 1}', '{"b": 1}'),
        (A | {"additionalProperties": True}, '{"a": 1, "b": 1}', "1"),
        (A | {"required": ["b"]}, '{"a": 1, "b": 1}', '{"b": 1, "c": 1}'),
        ({"type": "object"}, '{"z": 1}', "1"),
        ({"anyOf": [A, B]}, '{"b": 1}', '{"a": 1, "b": "x"}'),
        (INHERITED, '{"x": {"a": 1}, "y": {"a": 1, "b": 2}}', '{"x": {"a": 1, "b": 2}}'),
        ({"oneOf": [BASE, {"type": "null"}], "$defs": {"a": A}}, "null", '{"b": 1}'),
        ({"type": "array", "items": {"const": 1}, "uniqueItems": False}, "[1, 1]", "[2]"),
        (Owner, '{"pet": {"kind": "dog", "friends": [{"kind": "dog"}]}}', '{"pet": {"kind": "cat", "x": 1}}'),
        (Keeper, '{"pet": {"kind": "fish"}}', '{"pet": {}}'),
        (Keeper, f'{{"pet": {{"kind": "bird", "ring": {UUID.format(4, "a")}}}}}', '{"pet": {"ring": null}}'),
        ({"type": "string", "format": "uuid4"}, UUID.format(4, 8), UUID.format(1, 8)),
        ({"type": "string", "format": "uuid7"}, UUID.format(7, "B"), UUID.format(7, "c")),
        ({"const": {"type": "string"} | NULLABLE}, '{"type": "string", "nullable": true}', "null"),
        ({"type": "string", "nullable": False}, '"a"', "null"),
        ({"properties": {"enum": {"type": "string"} | NULLABLE}}, '{"enum": null}', '{"enum": 1}'),
        (BASE | NULLABLE | {"$defs": {"a": A}}, "null", '{"b": 1}'),
    ],
)
def test_the_mask_of_a_schema(schema, valid, invalid):
    grammar = Grammar.json_schema(schema)
    assert grammar.fits(valid)
    assert not lets_through(grammar, invalid)


@pytest.mark.parametrize(
    ("inner", "valid", "invalid"),
    [
        ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29"'),
        ({"type": "integer", "exclusiveMinimum": 0, "maximum": 9}, "1", "0"),
        ({"type": "integer", "minimum": 0.5, "maximum": 9}, "9", "1.5"),
        ({"type": "string", "enum": ["a"]}, '"a"', '"b"'),
        ({"type": "array", "items": {"type": "boolean"} | NULLABLE}, "[true, null]", "[1]"),
        (B, '{"b": 1}', '{"a": 1}'),
        ({"$ref": "#/components/a"}, '{"a": null}', '{"b": 1}'),
        ({"oneOf": [{"$ref": "#/components/a"}, {"type": "string"}]}, '{"a": 1}', "1"),
    ],
)
def test_nullable_adds_null_and_nothing_else(inner, valid, invalid):
    components = {"a": A | {"properties": {"a": {"type": "integer"} | NULLABLE}}}
    grammar = Grammar.json_schema({"properties": {"x": inner | NULLABLE}, "components": components})
    assert all(grammar.fits(f'{{"x": {text}}}') for text in ("null", valid))
    assert not lets_through(grammar, f'{{"x": {invalid}}}')


def test_what_the_mask_lets_through_is_validated_also_from_a_record():
    grammar, text = Grammar.json_schema(A | {"additionalProperties": True}), r'{"a": 1, "\u0061": "x"}'
    assert lets_through(grammar, text)
    assert not any(each.fits(text) for each in (grammar, Grammar(grammar.definition)))
    assert pickle.loads(pickle.dumps(grammar)) == grammar


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2000)} | {"2000": A}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Grammar.json_schema({"enum": [1234567890123456789]}), "enum holds 1234567890123456789"),
        (lambda: Grammar.json_schema({"$ref": "#/$defs/0", "$defs": CHAIN}), "more than 100 levels"),
        (lambda: Grammar.json_schema({"oneOf": [A, B]}), "use anyOf"),
        (lambda: Grammar.json_schema({"oneOf": [BASE, B], "$defs": {"a": A}}), "use anyOf"),
        (lambda: Grammar.json_schema({"age": "integer"}), "'age' is no keyword"),
        (lambda: Grammar.lark("".join(f"a{n}: a{n + 1}\n" for n in range(3000))), "more than 300"),
        (lambda: Grammar.lark('start: <think> "a"'), "in quotes"),
        (lambda: Grammar.choice(["1", "10"], eos=False), "'10' is out of reach"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(GrammarError, match=message):
        build()


@pytest.mark.parametrize(
    ("rules", "text"),
    [
        ('start: ("New" | "New York") " Times"', "New Times"),
        ('?start: word "ab" // a comment\nword: /a+/', "aab"),
        ('start: "(" start ")" | ("New" | "New York") " Times\\n"', "(New Times\n)"),
        ('start: "a" "b"\n%ignore " "', "a b"),
    ],
)
def test_the_lexer_loses_no_text(rules, text):
    assert [Grammar.lark(rules).fits(each) for each in (text, text[:-1])] == [True, False]


def test_which_grammars_have_few_texts():
    enums = {"type": "object", "properties": {name: {"enum": ["yes", "né"]} for name in "abc"}}
    few = [Grammar.regex(r" ?\d{4}"), Grammar.json_schema(enums, free_whitespace=True), Grammar.choice(["a"])]
    free = [*map(Grammar.regex, (r"\d{5}", "a*b", ".{0,9}")), *map(Grammar.json_schema, (A, Owner))]
    assert [each.has_few_texts for each in few + free] == [True] * len(few) + [False] * len(free)
