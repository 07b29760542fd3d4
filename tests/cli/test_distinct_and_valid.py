"""`sample` gives distinct texts, and holds them to a schema or a pattern."""

import json
import math
import re

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from toys import tiny_llama
from transformers import PreTrainedTokenizerFast

from sbs_decode import Samples
from sbs_decode.jobs.model import TextModel

SHORT = ("1", "--seed", 0, "--max-new-tokens", 4)


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """A model that can spell 11 in two ways."""
    backend = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": 1, "1": 2, "2": 3, "11": 4}, "2"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.WhitespaceSplit(), decoders.Fuse()
    folder = tmp_path_factory.mktemp("digits")
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>").save_pretrained(
        folder
    )
    tiny_llama(max_position_embeddings=32, initializer_range=0.1).save_pretrained(folder)
    return folder


def texts(record):
    return [each["text"] for each in record["samples"]]


def test_texts_are_distinct_unless_tokens_are_asked_for(run, digits):
    _, [by_text], _ = run(digits, *SHORT, "-k", 15)
    _, [by_tokens], _ = run(digits, *SHORT, "-k", 15, "--distinct", "tokens")
    unique = [*dict.fromkeys(texts(by_tokens))]
    assert len(unique) < len(set(texts(by_text))) == 15
    assert texts(by_text)[: len(unique)] == unique
    for record in (by_text, by_tokens):
        assert sum(each["weight"] for each in record["samples"]) == pytest.approx(1)
        masses = [record["log_unsampled_mass"], *(each["log_mass"] for each in record["samples"])]
        assert sum(map(math.exp, masses)) == pytest.approx(1)
        assert record["threshold"] < record["samples"][-1]["gumbel"]


def test_an_input_that_reaches_the_cap_says_so(run, command, digits):
    options = (digits, *SHORT, "-k", 15, "--max-draws", 15)
    status, [record], err = run(*options)
    assert (status, record["capped"]) == (0, True)
    assert len(record["samples"]) < 15
    assert "--max-draws left 1 of the inputs" in err
    assert "no more texts within --max-draws" in command("sample", *options, "--format", "table")[1]


@pytest.mark.parametrize("mode", ["--conditional", "--no-conditional"])
def test_a_pattern_holds(run, digits, mode):
    _, [record], _ = run(digits, *SHORT, "--regex", "1{1,2}2?", mode)
    assert sorted(texts(record)) == ["1", "11", "112", "12"]
    assert sum(each["weight"] for each in record["samples"]) == pytest.approx(1)
    total = sum(math.exp(each["log_mass"]) for each in record["samples"])
    assert total == pytest.approx(record["acceptance"] if mode == "--conditional" else 1)
    assert (record["settings"]["regex"], record["settings"]["conditional"]) == ("1{1,2}2?", "no" not in mode)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_holds(command, digits, tmp_path, encoding):
    schema = tmp_path / "schema.json"
    schema.write_text(
        json.dumps({"type": "integer", "minimum": 12, "maximum": 30}, indent=1), encoding, newline="\r\n"
    )
    _, table, _ = command("sample", digits, *SHORT, "--json-schema", schema, "--format", "table")
    rows = re.findall(r"^ +\d +\S+ +(\S+) +(\d+)", table, re.MULTILINE)
    assert sorted(text for _, text in rows) == ["12", "21", "22"]
    assert sum(float(probability) for probability, _ in rows) == pytest.approx(1, abs=1e-3)
    assert "among valid outputs" in table


@pytest.mark.parametrize("distinct", ["text", "tokens"])
@pytest.mark.parametrize("mode", ["--conditional", "--no-conditional"])
def test_the_table_brackets_each_probability_and_calls_a_weight_a_weight(
    command, run, digits, mode, distinct
):
    options = (digits, *SHORT, "--regex", "[12]{3}", mode, "--distinct", distinct)
    whole, drawn = (run(*options, "-k", k)[1][0]["samples"] for k in (999, 2))
    truth = {str(each[distinct]): each["weight"] for each in whole}
    _, table, _ = command("sample", *options, "-k", 2, "--format", "table")
    assert ("weight" in table) == (mode == "--conditional")
    rows = re.findall(r"(0\.\d{4})(?: to (\S+))? +[12]{3}", table)
    for (low, high), each in zip(rows, drawn, strict=True):
        assert float(low) - 1e-4 <= truth[str(each[distinct])] <= float(high or low) + 1e-4
        assert bool(high) == (mode == "--conditional" or distinct == "text")


def test_a_line_with_its_own_schema_may_fail_alone_and_is_tried_again(run, digits, tmp_path):
    schemas = [{"type": "integer", "minimum": 111, "maximum": 222}, {"const": 2}]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("".join(json.dumps({"text": "1", "schema": each}) + "\n" for each in schemas))
    options = digits, "-f", source, "--field", "text", "--json-schema-field", "schema", "-k", 4, "-o", out
    options += "--max-new-tokens", 5
    status, _, err = run(*options, "--max-expansions", 4)
    failed, kept = map(json.loads, out.read_text().splitlines())
    assert (status, failed["samples"], [each["text"] for each in kept["samples"]]) == (1, [], ["2"])
    assert all("stuck at '" in each for each in (err, failed["error"]))
    assert run(*options)[0] == 0
    first, second = map(json.loads, out.read_text().splitlines())
    assert [111 <= int(each["text"]) <= 222 for each in first["samples"]] == [True] * 4
    assert second == kept


def test_a_failed_line_is_never_left_out_of_a_mean(command, digits, tmp_path):
    schemas = [{"type": "integer", "minimum": 111, "maximum": 222}, {"const": 2}]
    source, drawn, scores = (tmp_path / f"{name}.jsonl" for name in ("in", "drawn", "scores"))
    source.write_text("".join(json.dumps({"text": "1", "schema": each, "y": "2"}) + "\n" for each in schemas))
    options = "--field", "text", "--json-schema-field", "schema", "-k", 4, "--max-new-tokens", 5
    metric, tight = ("--reference-field", "y", "--metric", "exact"), ("--max-expansions", 4)

    assert command("sample", digits, "-f", source, *options, *tight, "-o", drawn)[0] == 1
    status, out, err = command("score", drawn, *metric)
    assert (status, out) == (1, "")
    assert "line 1 failed" in err
    with pytest.raises(ValueError, match="line 1 failed"):
        Samples.load(drawn)

    evaluate = "evaluate", digits, source, *options, *metric, "-o", scores
    assert command(*evaluate, *tight)[0] == 1
    assert [json.loads(line)["line"] for line in scores.read_text().splitlines()] == [2]
    assert command(*evaluate)[0] == 0
    mean = json.loads(scores.read_text().splitlines()[-1])
    assert (mean["sentences"], mean["exact"]["value"]) == (2, pytest.approx(0.5))


def test_the_budget_names_the_line_and_the_flags_and_may_grow_on_resuming(run, digits, tmp_path):
    options = (digits, *SHORT, "--regex", "[12]{3}", "-o", tmp_path / "out.jsonl")
    status, _, err = run(*options, "--max-expansions", 3)
    assert status == 1
    assert re.search("line 1 needs .* --max-expansions .* --no-conditional,", err)
    assert run(*options)[0] == run(*options, "--max-expansions", 9999)[0] == 0
    assert "regex was" in run(*options, "--regex", "1")[2]


@pytest.mark.parametrize(
    ("options", "schema", "message"),
    [
        (["--regex", "(1"], None, "the pattern cannot be used: unclosed group"),
        (["--json-schema", "absent.json"], None, "absent.json: No such file"),
        ([], "", "schema.json: the JSON schema is not valid JSON"),
        ([], "[" * 10**5, "not valid JSON"),
        ([], '{"type": "int"}', "schema.json: the JSON schema cannot be used: at $.type, 'int'"),
        (["--regex", "1"], "{}", "not allowed with"),
        (["--no-conditional"], None, "give one"),
        (["--max-expansions", "5"], None, "--max-expansions needs"),
        (["--max-draws", "9"], None, "too few for -k 10"),
        (["--max-draws", "20", "--distinct", "tokens"], None, "needs --distinct text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_one_line_before_the_model_loads(run, tmp_path, monkeypatch, options, schema, message):
    monkeypatch.delattr(TextModel, "load")
    if schema is not None:
        (tmp_path / "schema.json").write_text(schema)
        options = [*options, "--json-schema", tmp_path / "schema.json"]
    status, _, err = run("t5", "a", *options)
    assert status != 0
    assert message in err
    assert err.count("\n") == 1
