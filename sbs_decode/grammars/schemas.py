"""A JSON schema as llguidance needs it to give the intended texts, and a validator that is independent."""

import json
import math
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from fractions import Fraction
from typing import Any

import regex

from sbs_decode.errors import GrammarError
from sbs_decode.extras import import_extra

MAX_DEPTH = 100
"""llguidance follows references by recursion, and a long chain of them would overflow its stack."""

_WRAPPERS = ("schema", "json_schema", "function", "parameters", "input_schema")
_BRANCHES = ("allOf", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions", "schemas")
_DATA = ("const", "enum", "default", "examples", "x-guidance")
_LOCATIONS = ("$defs", "definitions", "$id", "id", "$anchor", "$schema", "$ref")
_ANNOTATIONS = {"title", "description", "default", "examples", "$comment", "x-guidance", *_LOCATIONS}
_PARSED_EXACTLY = Context(prec=15)  # llguidance may round a number with more digits
_SMALLEST = 1e-30  # stands in for the next float after 0, which has 324 digits
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9]...|.[1-9]..|..[1-9].|...[1-9])"
_DATE = f"({_YEAR}-(0[^2]-..|1.-..|02-([01].|2[0-8]))|{_LEAP_YEAR}-02-29)"
# llguidance allows the year 0, a leap day in any year, and a leap second in any minute.
_CALENDAR = {"date": f"^{_DATE}", "time": "^......[0-5]", "date-time": f"^{_DATE}.......[0-5]"}


def parsed(schema: Any) -> dict[str, Any]:
    """The schema in a JSON text, a dict, a pydantic model, or a chat API's tool or response format."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    try:
        text = schema if isinstance(schema, str | bytes) else json.dumps(schema)
        schema = json.loads(text)
    except (RecursionError, TypeError, ValueError) as error:
        raise GrammarError(f"the JSON schema is not valid JSON: {error}") from error
    if not isinstance(schema, dict):
        raise GrammarError(f"the JSON schema must be an object, got {json.dumps(schema)[:40]}")
    keywords = schema.keys() & import_extra("jsonschema").Draft202012Validator.VALIDATORS
    inner = [schema[name] for name in _WRAPPERS if isinstance(schema.get(name), dict)]
    if inner and keywords <= {"type"}:
        return parsed(inner[0])
    if not keywords and (unknown := schema.keys() - _ANNOTATIONS):
        raise GrammarError(f"the JSON schema would allow any JSON, since {min(unknown)!r} is no keyword")
    return schema


def standard(node: Any, is_schema: bool = True) -> Any:
    """A valid schema with OpenAPI's and pydantic's own keywords in standard ones, which both checks read."""
    if not isinstance(node, dict):
        return [*map(standard, node)] if isinstance(node, list) else node
    if not is_schema:
        return {name: standard(each) for name, each in node.items()}
    new = {name: each if name in _DATA else standard(each, name not in _NAMED) for name, each in node.items()}
    if new.get("uniqueItems") is False:  # llguidance refuses it even so
        del new["uniqueItems"]
    if version := regex.fullmatch("uuid([1-8])", str(new.get("format"))):
        pattern = f"^.{{14}}{version[1]}.{{4}}[89abAB]"
        new |= {"format": "uuid", "allOf": [*new.get("allOf", ()), {"pattern": pattern}]}
    match new:
        case {"discriminator": {"propertyName": str(tag)}}:  # a tag with a default is not listed as required
            new["required"] = [*dict.fromkeys([*new.get("required", ()), tag])]
    if new.get("nullable") is not True:
        return new
    keywords = {"additionalItems", *import_extra("jsonschema").Draft202012Validator.VALIDATORS}
    inner = {name: new.pop(name) for name in [*new] if name in keywords}
    return new | {"anyOf": [inner, {"type": "null"}]}


def validator(schema: dict[str, Any]) -> Callable[[str], bool]:
    """Whether jsonschema finds a text valid, under the schema's draft or else the latest that it fits."""
    library = import_extra("jsonschema")
    drafts = [library.Draft202012Validator, library.Draft7Validator, library.Draft4Validator]
    drafts.insert(0, library.validators.validator_for(schema, drafts[0]))
    faults = (next(each(each.META_SCHEMA).iter_errors(schema), None) for each in drafts)
    if (fault := next(faults)) is None:
        draft = drafts[0]
    elif not (draft := next((each for each in drafts[1:] if next(faults) is None), None)):
        raise GrammarError(f"the JSON schema cannot be used: at {fault.json_path}, {fault.message:.200}")

    def keyword(kind: str, holds: Callable[[Any, Any], Any]) -> Callable[..., list[Any]]:
        return lambda own, wanted, value, _: (
            [library.ValidationError("")] if own.is_type(value, kind) and not holds(wanted, value) else []
        )

    # In floats 0.07 is no multiple of 0.01, and `re` knows no classes such as \p{L}.
    exact = {
        "multipleOf": keyword("number", lambda step, value: Fraction(str(value)) % Fraction(str(step)) == 0),
        "pattern": keyword("string", regex.search),
    }
    checker = library.validators.extend(draft, exact)(
        {name: value for name, value in schema.items() if name != "$schema"},
        format_checker=drafts[1].FORMAT_CHECKER,
        registry=import_extra("referencing").Registry(),  # the default one would fetch addresses
    )

    def is_valid(text: str) -> bool:
        try:
            return checker.is_valid(json.loads(text))
        except (RecursionError, ValueError):
            return False

    return is_valid


def tightened(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema with its objects closed, and with bounds and dates in forms that llguidance gets right."""
    definitions: dict[str, Any] = {}
    target = _resolver(schema)

    def parts(*nodes: Any) -> dict[int, Any]:
        """These subschemas, and those within them that describe the same value."""
        found, waiting = {}, [(node, 0) for node in nodes]
        for node, depth in waiting:
            _check_depth(depth)
            if isinstance(node, dict) and id(node) not in found:
                found[id(node)] = node
                waiting += [(each, depth + 1) for name in _BRANCHES for each in node.get(name, ())]
                waiting += [(target(node), depth + 1)] if "$ref" in node else []
        return found

    def rewritten(node: Any, others: dict[int, Any], depth: int) -> Any:
        """`others` describe the same value, so the properties that they list are not invented."""
        _check_depth(depth)
        if isinstance(node, list):
            return [rewritten(each, others, depth) for each in node]
        if not isinstance(node, dict):
            return node
        new = {name: value for name, value in node.items() if name not in _LOCATIONS}
        group = parts(node) | others
        rest = [each for each in group.values() if each is not node]

        def beside(*excluded: Any) -> dict[int, Any]:
            own = parts(*excluded).keys() - others.keys()
            return {key: each for key, each in group.items() if key not in own and _shapes(each)}

        for name in node.keys() & {"items", "prefixItems", "additionalItems", "additionalProperties"}:
            new[name] = rewritten(node[name], parts(*(each.get(name) for each in rest)), depth + 1)
        for name in node.keys() & {"properties", "patternProperties"}:
            new[name] = {
                key: rewritten(value, parts(*(each.get(name, {}).get(key) for each in rest)), depth + 1)
                for key, value in node[name].items()
            }
        for name in filter(node.get, _BRANCHES):
            new[name] = [
                rewritten(each, beside(each) if name == "allOf" else beside(*node[name]), depth + 1)
                for each in node[name]
            ]
        if "$ref" in node:  # a definition is closed anew for each set of subschemas that it is joined with
            around = beside(inner := target(node))
            number = numbers.setdefault((id(inner), *sorted(around)), str(len(numbers)))
            if number not in definitions:
                definitions[number] = True
                definitions[number] = rewritten(inner, around, depth + 1)
            new = {"$ref": f"#/$defs/{number}"} | new
        _close(new, [*group.values()])
        if extra := [*_exact_forms(new)]:
            new["allOf"] = [*new.get("allOf", ()), *extra]
        return new

    numbers: dict[tuple[int, ...], str] = {}
    return rewritten(schema, {}, 0) | {"$defs": dict(sorted(definitions.items()))}


def with_branches_inlined(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance follows no reference when it checks that the branches of a oneOf exclude one another."""
    target = _resolver(schema)

    def inlined(node: dict[str, Any]) -> dict[str, Any]:
        if isinstance(branches := node.get("oneOf"), list):
            node["oneOf"] = [
                target(each) if isinstance(each, dict) and [*each] == ["$ref"] else each for each in branches
            ]
        return node

    return json.loads(json.dumps(schema), object_hook=inlined)


def _resolver(schema: dict[str, Any]) -> Callable[[dict[str, Any]], Any]:
    """Gives the subschema that a node's `$ref` names."""
    resource = import_extra("referencing.jsonschema").DRAFT202012.create_resource(schema)
    resolver = import_extra("referencing").Registry().resolver_with_root(resource)

    def target(node: dict[str, Any]) -> Any:
        try:
            return resolver.lookup(node["$ref"]).contents
        except import_extra("referencing.exceptions").Unresolvable:
            raise GrammarError(f"the JSON schema does not hold its $ref {node['$ref']!r}") from None

    return target


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise GrammarError(f"the JSON schema nests more than {MAX_DEPTH} levels deep, counting each $ref")


def _shapes(node: dict[str, Any]) -> bool:
    return any(name.lower().endswith(("properties", "items", "required", "enum", "const")) for name in node)


def _close(node: dict[str, Any], group: list[dict[str, Any]]) -> None:
    """Allow only the properties that the group names, unless one of it asks for more."""
    names = [name for each in group for key in ("properties", "required") for name in each.get(key, ())]
    is_open = any(
        each.get("additionalProperties", False) is not False
        or each.get("minProperties", 0) > len({*names})
        or each.keys() & {"const", "enum"}
        or each.get("patternProperties", node.get("patternProperties")) != node.get("patternProperties")
        for each in group
    )
    if "properties" in node and "additionalProperties" not in node and not is_open:
        node["properties"] |= {name: True for name in names if name not in node["properties"]}
        node["additionalProperties"] = False


def _exact_forms(node: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Subschemas to add to the node. They take the place of its bounds."""
    for name in node.keys() & {"const", "enum"}:
        json.loads(json.dumps(node[name]), parse_int=lambda digits, name=name: _check_digits(name, digits))  # type: ignore[misc]
    if node.get("format") in _CALENDAR:
        yield {"pattern": _CALENDAR[node["format"]]}
    if node.get("type") == "integer":
        return
    bounds = {}
    for name, strict, sign in (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1)):
        ends, end = [node.pop(name)] if name in node else [], node.pop(strict, False)
        if end is not False:  # llguidance lets some exclusive bounds through. In draft 4 they are flags.
            end = ends[0] if end is True else end
            inside = _PARSED_EXACTLY.next_toward(Decimal(str(end)), Decimal(sign * math.inf))
            ends.append(float(inside) if end else sign * _SMALLEST)
        if ends:
            bounds[name] = sign * max(sign * each for each in ends)
    # It also misses the numbers whose digits begin those of a bound, such as 0.9 up to 0.99.
    digits = [f"{Decimal(str(end)):f}".partition(".") for end in bounds.values()]
    short = {float(f"{whole}.{part[:size]}") for whole, _, part in digits for size in range(len(part))}
    low, high = bounds.get("minimum", -math.inf), bounds.get("maximum", math.inf)
    if bounds:
        yield {"anyOf": [bounds, *({"const": each + 0.0} for each in sorted(short) if low <= each <= high)]}


def _check_digits(keyword: str, digits: str) -> None:
    if abs(int(digits)) > 2**53:
        raise GrammarError(
            f"the JSON schema cannot be used: {keyword} holds {digits}, and integers past 2**53 cannot be "
            "enforced exactly: make it a string"
        )
