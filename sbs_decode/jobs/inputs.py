"""The inputs of a run: lines of text, or a field of JSON Lines."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unicodedata import normalize

from sbs_decode.errors import InputError
from sbs_decode.jobs.files import FilePath, file_name
from sbs_decode.text.prompts import Content
from sbs_decode.text.strings import is_valid_text


class Input(NamedTuple):
    content: Content
    """It is empty for a blank line."""
    fields: dict[str, Any]
    """The other fields of its record."""
    template_arguments: dict[str, Any] | None = None
    """What its record holds for the chat template, beside the messages."""


def parse_inputs(lines: list[str], path: FilePath, field: str | None) -> list[Input]:
    """The lines of a file as they are, or the `field` of each."""
    if field is None:
        return [Input(text, {}) for text in _plain(lines, path, "field")]
    inputs = []
    for number, line in enumerate(lines, 1):
        with _naming(f"line {number} of {file_name(path)}"):
            inputs.append(_from_record(_record(line), field) if line else Input("", {}))
    if not any(each.content for each in inputs):
        raise InputError(f"the field {field!r} is blank in every line of {file_name(path)}")
    return inputs


def parse_references(
    files: Sequence[list[str]], paths: Sequence[FilePath], field: str | None
) -> list[list[str]]:
    """For each line of some aligned files, its references that are not blank."""
    groups: list[list[str]] = [[] for _ in range(len(files[0]) if files else 0)]
    for lines, path in zip(files, paths, strict=True):
        for index, line in enumerate(_plain(lines, path, "reference_field") if field is None else lines):
            if line and field is not None:
                with _naming(origin := f"line {index + 1} of {file_name(path)}"):
                    record = _record(line)
                groups[index] += references_in(record, field, origin)
            elif line:
                groups[index].append(line)
    return groups


def references_in(record: dict[str, Any], field: str, origin: str) -> list[str]:
    """The field holds a text or a number, or a list of them."""
    with _naming(origin):
        value, _ = _field(record, field)
        values = [each for each in (value if isinstance(value, list) else [value]) if each is not None]
        if not all(isinstance(each, str | int | float) and is_valid_text(str(each)) for each in values):
            raise InputError(
                f"has {json.dumps(value)[:60]} in {field!r}, and a reference is a text or a number"
            )
    # Data frames write the number 7 as 7.0.
    texts = (
        normalize("NFC", each) if isinstance(each, str) else json.dumps(each).removesuffix(".0")
        for each in values
    )
    return [text for text in texts if text.strip()]


@contextmanager
def _naming(origin: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{origin} {error}") from None


def _plain(lines: list[str], path: FilePath, setting: str) -> list[str]:
    if _is_json(lines):
        raise InputError(f"{file_name(path)} holds JSON: name the field to read with `{setting}`")
    return [normalize("NFC", line) for line in lines]


def _is_json(lines: list[str]) -> bool:
    """Whether the first line is a record or a list of them, or the whole file is."""
    first = next(line.lstrip() for line in lines if line)
    for text in (first, "\n".join(lines)) if first.startswith(("{", "[")) else ():
        value = _loads(text)
        if value and isinstance(value[0] if isinstance(value, list) else value, dict):
            return True
    return False


def _loads(text: str) -> Any:
    """The value, or None if it is not JSON. Numbers that JSON lacks, as Python's NaN, become null."""

    def finite(number: str) -> float | None:
        return float(number) if math.isfinite(float(number)) else None

    try:
        return json.loads(text, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError):
        return None


def _record(line: str) -> dict[str, Any]:
    if not isinstance(record := _loads(line), dict):
        raise InputError("is not a JSON object: JSON Lines hold one whole record on each line")
    return record


def _field(record: dict[str, Any], field: str) -> tuple[Any, dict[str, Any]]:
    """Its value, and the object that holds it."""
    value: Any = record
    siblings = record
    for name in [field] if field in record else field.split("."):
        if not isinstance(value, dict) or name not in value:
            raise InputError(
                f"has no field {field!r}, only {', '.join(map(repr, record)) or 'an empty record'}"
            )
        siblings, value = value, value[name]
    return value, siblings


def _from_record(record: dict[str, Any], field: str) -> Input:
    value, siblings = _field(record, field)
    if isinstance(value, str):
        value = normalize("NFC", value) if value.strip() else ""
    else:
        _check_messages(value, field)
    arguments = _template_arguments(siblings, is_chat=isinstance(value, list))
    if not is_valid_text(json.dumps([value, arguments], ensure_ascii=False)):
        raise InputError("holds half of a surrogate pair, which is no character")
    return Input(value, {name: each for name, each in record.items() if name != field}, arguments)


def _template_arguments(record: dict[str, Any], is_chat: bool) -> dict[str, Any]:
    """They have the names that vLLM's requests give them. Fields of another shape are the user's data."""
    tools, documents, others = (
        _loads(value) if isinstance(value, str) else value  # data sets keep nested fields as JSON texts
        for value in map(record.get, ("tools", "documents", "chat_template_kwargs"))
    )
    arguments = dict(others) if isinstance(others, dict) else {}
    for name, value in {"tools": tools, "documents": documents}.items():
        if isinstance(value, list) and all(isinstance(each, dict) for each in value):
            arguments |= {name: value} if value else {}
        elif is_chat and name == "tools" and record.get(name):
            raise InputError("has a field 'tools' that is no list of JSON objects, as a chat template needs")
    return arguments


def _check_messages(value: Any, field: str) -> None:
    def is_message(each: Any) -> bool:
        if not isinstance(each, dict) or not isinstance(each.get("role"), str):
            return False
        return isinstance(each.get("content"), str) or (each["role"] == "assistant" and "tool_calls" in each)

    if not (isinstance(value, list) and value and all(map(is_message, value))):
        raise InputError(
            f"has {json.dumps(value)[:60]} in {field!r}, which must be a text, or a list of messages "
            "that each have a text as their role and content"
        )
    if value[-1]["role"] == "assistant":
        raise InputError("ends with the assistant's message: remove it, since the model is to write it")
