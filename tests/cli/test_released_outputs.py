"""Within a format version, no field is removed or changed."""

import json
from pathlib import Path

import pytest

from sbs_decode.cli import main

RELEASED = Path(__file__).parents[1] / "format_1"
COMMANDS = {"sample": "-f source.txt", "evaluate": "source.txt reference.txt"}


def fields(value, path=""):
    """The path and the type of every value."""
    if isinstance(value, dict):
        return {field for name, each in value.items() for field in fields(each, f"{path}.{name}")}
    if isinstance(value, list):
        return {field for each in value for field in fields(each, f"{path}[]")}
    return {(path, float if value is None else type(value))}  # null stands for an infinity


@pytest.mark.parametrize("command", COMMANDS)
def test_todays_records_have_every_released_field(command, monkeypatch, capsys):
    monkeypatch.chdir(RELEASED)
    assert main(f"{command} model {COMMANDS[command]} -k 2 --seed 0 --max-new-tokens 4".split()) == 0
    today, released = capsys.readouterr().out, Path(f"{command}.jsonl").read_text()
    for new, old in zip(*(map(json.loads, text.splitlines()) for text in (today, released)), strict=True):
        assert fields(new) >= fields(old)
        assert new["settings"].items() >= old.get("settings", {}).items()
        unchanged = old.keys() & {"format_version", "kind", "line", "input", "model", "sentences"}
        assert {name: new[name] for name in unchanged} == {name: old[name] for name in unchanged}
