import json

import pytest
from tiny_commands import LINES, draws


@pytest.fixture
def saved(tmp_path):
    def save(*records):
        lines = [each if isinstance(each, str) else json.dumps(each) for each in records]
        (tmp_path / "data").write_text("\n".join(lines), encoding="utf-8")
        return tmp_path / "data"

    return save


def test_a_field_is_read_like_a_line_and_the_others_are_carried(run, saved):
    data = saved(
        *({"id": number, "text": line, "meta": {"tags": ["é"]}} for number, line in enumerate(LINES))
    )
    _, records, _ = run("t5", "-f", data, "--field", "text", "--seed", 0)
    assert draws(records) == draws(run("t5", "-f", "lines.txt", "--seed", 0)[1])
    assert [(each["id"], each["input"], each["meta"]) for each in records] == [
        (number, line, {"tags": ["é"]}) for number, line in enumerate(LINES)
    ]


def test_no_carried_field_replaces_one_of_ours(run, saved):
    theirs = {"line": "x", "input_line": "y", "format_version": 9, "score": float("nan")}
    _, [record], _ = run("t5", "-f", saved({"input": "a"} | theirs), "--field", "input")
    assert [record[name] for name in ("line", "input", "format_version")] == [1, "a", 1]
    carried = ("input_input_line", "input_line", "input_format_version", "score")
    assert [record[name] for name in carried] == ["x", "y", 9, None]


def test_messages_and_a_system_message_go_through_the_template(run, saved):
    messages = [{"role": "system", "content": "a a"}, {"role": "user", "content": "c"}]
    expected = draws(run("llama", "b a a b c c", "--seed", 0)[1])
    assert draws(run("llama", "c", "--system", "a a", "--seed", 0)[1]) == expected
    _, records, _ = run("llama", "-f", saved({"chat": messages}), "--field", "chat", "--seed", 0)
    assert (draws(records), records[0]["input"]) == (expected, messages)


def test_evaluate_reads_both_sides_from_one_file(command, saved):
    def figures(*arguments):
        out = command("evaluate", "t5", *arguments, "--seed", 0, "-k", 3, "--max-new-tokens", 3)[1]
        return [json.loads(line)["chrf"] for line in out.splitlines()]

    data = saved(*({"translation": {"en": line, "fr": line[::-1]}} for line in LINES))
    found = figures(data, data, "--field", "translation.en", "--reference-field", "translation.fr")
    assert (len(found), found) == (7, figures("lines.txt", "references.txt"))
    assert "with --reference-field" in command("evaluate", "t5", data, data, "--field", "translation.en")[2]


@pytest.mark.parametrize("lines", [[{"text": "a"}], ["", {"text": "a"}, '{"te'], ["[", {"text": "a"}, "]"]])
def test_json_is_never_taken_for_prompts(run, saved, lines):
    status, records, err = run("t5", "-f", saved(*lines))
    assert (status, records) == (1, [])
    assert "holds JSON: name the field to read with --field" in err


@pytest.mark.parametrize("line", ["{a} b", "[1]", "[a] b", "{}", "5", '"a"'])
def test_text_that_only_looks_like_json_is_text(run, saved, line):
    assert run("t5", "-f", saved(line), "-k", 1)[1][0]["input"] == line


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ("a b", "is not a JSON object"),
        ("[" * 100_000, "is not a JSON object"),
        ({"prompt": "a"}, "has no field 'text', only 'prompt'"),
        ({"text": None}, "has null in 'text', which must be a text, or a list of messages"),
        ({"text": [{"from": "human", "value": "a"}]}, "has [{"),
        ({"text": [{"role": "assistant", "content": "a"}]}, "ends with the assistant's message"),
        ({"text": "\ud83d"}, "holds half of a surrogate pair"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_a_bad_record_is_named_by_its_line(run, saved, second, cause):
    data = saved({"text": "a"}, second)
    status, records, err = run("llama", "-f", data, "--field", "text")
    assert (status, records) == (1, [])
    assert f"line 2 of {data} {cause}" in err


@pytest.mark.parametrize("value", [0.5, "yes"])
@pytest.mark.parametrize("name", ["acceptance", "mbr", "capped", "samples"])
def test_a_users_field_changes_no_other_format(command, run, saved, name, value):
    def written(fields):
        arguments = ["t5", "-f", saved({"text": "a"} | fields), "--field", "text", "--seed", 0, "-k", 2]
        formats = [command("sample", *arguments, "--format", each) for each in ("table", "nbest")]
        return formats, run(*arguments)[1][0]

    (formats, record), (expected, plain) = written({name: value}), written({})
    assert formats == expected
    assert (record[f"input_{name}"], record.get(name)) == (value, plain.get(name))


def test_the_last_line_may_lack_a_second_reference(command, tmp_path):
    for name, text in {
        "source": "a\nb\n",
        "first": "a b\nc\n",
        "second": "a\n\n",
        "swapped": "a\nc\n",
    }.items():
        (tmp_path / name).write_text(text)

    def second_line(*names):
        out = command("evaluate", "t5", *(tmp_path / name for name in names), "--seed", 0, "-k", 3)[1]
        return json.loads(out.splitlines()[1])["chrf"]

    assert second_line("source", "first", "second") == second_line("source", "swapped")
