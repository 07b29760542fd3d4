"""What a checkpoint adds to a run: its generation settings, its chat template and the ends of its turns."""

import json

import pytest
from tiny_commands import draws, ids, tiny_tokenizer
from toys import model_distribution, tiny_llama, tiny_t5

EVERYTHING = ["-k", 200, "--max-new-tokens", 3, "--distinct", "tokens", "--seed", 0]
TOOLS = [{"type": "function", "function": {"name": "a a"}}]
TEMPLATE = (
    "{% for each in tools or [] %}{{ each.function.name }} {% endfor %}"
    "{% for each in documents or [] %}{{ each.text }} {% endfor %}"
    "{% for each in messages %}b {{ each.content }} {% endfor %}{{ opener | default('c') }}"
)


@pytest.fixture
def checkpoint(tmp_path):
    def save(model, tokenizer=None, **settings):
        model.save_pretrained(tmp_path / "model")
        (tokenizer or tiny_tokenizer()).save_pretrained(tmp_path / "model")
        config = tmp_path / "model/generation_config.json"
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"_from_model_config": False} | settings)
        )
        return tmp_path / "model"

    return save


def probabilities(record):
    return pytest.approx({tuple(each["tokens"]): each["log_prob"] for each in record["samples"]}, abs=1e-4)


@pytest.mark.parametrize(
    ("setting", "recorded", "off"),
    [
        ({"min_length": 3}, {"min_new_tokens": 2}, ["--min-new-tokens", 0]),
        ({"min_new_tokens": 2}, None, ["--min-new-tokens", 0]),
        ({"min_new_tokens": 2}, None, ["--set", "min_length=null"]),
        ({"forced_bos_token_id": 3}, None, ["--set", "forced_bos_token_id=null"]),
        ({"forced_eos_token_id": 1}, None, ["--set", "forced_eos_token_id=null"]),
        ({"suppress_tokens": [2]}, None, ["--set", "suppress_tokens=null"]),
        ({"bad_words_ids": [[2, 3]]}, None, ["--set", "bad_words_ids=null"]),
        ({"sequence_bias": [[[2], 1.5]]}, None, ["--set", "sequence_bias=null"]),
    ],
)
def test_a_setting_is_recorded_and_can_be_turned_off_or_on(run, checkpoint, setting, recorded, off):
    folder, plain = checkpoint(tiny_t5(), **setting), model_distribution(tiny_t5(), ids("a"), 3)
    _, [record], notes = run(folder, "a", *EVERYTHING)
    [(name, value)] = (recorded or setting).items()
    assert record["settings"][name] == value
    assert ("sets min_new_tokens to 2" in notes) == (name == "min_new_tokens")
    assert probabilities(record) != plain
    assert probabilities(run(folder, "a", *EVERYTHING, *off)[1][0]) == plain
    _, [replayed], _ = run("t5", "a", *EVERYTHING, "--set", f"{name}={json.dumps(value)}")
    assert (replayed["samples"], replayed["settings"]) == (record["samples"], record["settings"])


def test_a_checkpoint_that_names_a_strategy_brings_no_unrecorded_setting(run, checkpoint):
    folder = checkpoint(
        tiny_t5(), strategy="stochastic_beam", do_sample=True, top_k=2, repetition_penalty=2.0
    )
    assert probabilities(run(folder, "a", *EVERYTHING)[1][0]) == model_distribution(tiny_t5(), ids("a"), 3)


def test_a_minimum_that_counts_the_prompt_counts_no_padding(run, checkpoint):
    _, records, _ = run(checkpoint(tiny_llama(), min_length=3), "a", "a b c a", *EVERYTHING)
    assert [min(map(len, each)) for each in draws(records)] == [3, 1]
    assert records[0]["settings"]["min_length"] == 3


@pytest.mark.parametrize("chat", [["--chat"], ["--system", "a"], ["--special-tokens"]])
def test_an_output_ends_with_the_tokenizers_eos_in_a_chat(run, checkpoint, chat):
    _, [record], _ = run(checkpoint(tiny_llama(), eos_token_id=0), "a", *chat, *EVERYTHING)
    assert record["settings"]["eos_token_id"] == [0, 1]
    assert not any({0, 1} & {*tokens[:-1]} for tokens in draws([record])[0])
    assert {"text": "", "truncated": False}.items() <= next(
        each for each in record["samples"] if each["tokens"] == [1]
    ).items()


def test_an_output_ends_with_the_token_that_the_template_ends_a_turn_with(run, checkpoint):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = "{% for each in messages %}b {{ each.content }} <end> {% endfor %}c"
    folder = checkpoint(tiny_llama(6), tokenizer)
    _, [record], _ = run(folder, "a", "--chat", *EVERYTHING)
    assert len(record["samples"]) == 2 + 4 * 2 + 4 * 4 * 6
    assert not any("<end>" in each["text"] for each in record["samples"])
    assert run(folder, "a", "-k", 1)[1][0]["settings"]["eos_token_id"] == 1


@pytest.mark.parametrize(
    ("fields", "rendered"),
    [
        ({"tools": TOOLS}, "a a b c c"),
        ({"tools": json.dumps(TOOLS)}, "a a b c c"),
        ({"tools": None, "documents": "my own"}, "b c c"),
        ({"tools": []}, "b c c"),
        ({"documents": [{"text": "b a"}]}, "b a b c c"),
        ({"chat_template_kwargs": {"opener": "a"}}, "b c a"),
    ],
)
@pytest.mark.parametrize("field", ["messages", "body.messages"])
def test_a_records_tools_reach_the_template(run, checkpoint, tmp_path, fields, rendered, field):
    tokenizer, record = tiny_tokenizer(), {"messages": [{"role": "user", "content": "c"}]} | fields
    tokenizer.chat_template = TEMPLATE
    (tmp_path / "data").write_text(json.dumps(record if field == "messages" else {"body": record}))
    _, [found], _ = run(
        checkpoint(tiny_llama(), tokenizer), "-f", tmp_path / "data", "--field", field, *EVERYTHING
    )
    assert probabilities(found) == model_distribution(tiny_llama(), ids(rendered), 3)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": TOOLS}, "has no place for tools"),
        ({"tools": "a hammer"}, "'tools' that is no list of JSON objects"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, "set chat_template, which is no variable"),
    ],
)
def test_what_cannot_reach_the_template_is_refused(run, tmp_path, fields, cause):
    (tmp_path / "data").write_text(json.dumps({"messages": [{"role": "user", "content": "c"}]} | fields))
    status, _, err = run("llama", "-f", tmp_path / "data", "--field", "messages")
    assert (status, cause in err, "line 1" in err) == (1, True, True)
