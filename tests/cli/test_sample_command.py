import io
import json
import math
import os
import signal
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_commands import LINES, WORDS, draws, ids, tiny_tokenizer
from toys import assert_follows, model_distribution, ordered_pair_distribution, tiny_llama

from sbs_decode.cli import sample
from sbs_decode.cli.formats import Format
from sbs_decode.cli.tables import samples_table
from sbs_decode.jobs.memory import Halving
from sbs_decode.jobs.model import Prompt, TextModel, batches

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_records_hold_each_lines_own_distribution_in_input_order(run, tiny_models, name):
    options = ["-k", 30, "--max-new-tokens", 2, "--temperature", 0.7, "--prefix", "c ", "--batch-size", 4]
    status, records, err = run(name, "--file", "lines.txt", "--distinct", "tokens", *options)
    assert (status, err) == (0, "")
    assert [(record["line"], record["input"]) for record in records] == list(enumerate(LINES, 1))
    assert records.pop(2)["samples"] == []
    for record in records:
        distribution = model_distribution(tiny_models[name], ids("c " + record["input"]), 2, temperature=0.7)
        found = {tuple(each["tokens"]): each["log_prob"] for each in record["samples"]}
        assert found == pytest.approx(distribution, abs=1e-4)
        assert record["threshold"] is record["log_unsampled_mass"] is None
        for each in record["samples"]:
            assert each["text"].split() == [WORDS[token] for token in each["tokens"] if token > 1]
            assert each["truncated"] == (each["tokens"][-1] != 1)
            assert each["weight"] == pytest.approx(math.exp(each["log_prob"]), abs=1e-6)


def test_equal_lines_get_independent_samples_without_replacement(run, tiny_models):
    _, records, _ = run(
        "llama", *["a b"] * 1500, "-k", 2, "--max-new-tokens", 2, "--seed", 0, "--distinct", "tokens"
    )
    distribution = ordered_pair_distribution(model_distribution(tiny_models["llama"], ids("a b"), 2))
    assert_follows([tuple(pair) for pair in draws(records)], distribution)


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_the_recorded_seed_repeats_a_run_at_any_batch_size(run, name):
    _, records, _ = run(name, "-f", "lines.txt")
    seed = records[0]["settings"]["seed"]
    assert draws(run(name, "-f", "lines.txt", "--seed", seed, "--batch-size", 1)[1]) == draws(records)
    assert draws(run(name, "-f", "lines.txt", "--seed", seed + 1)[1]) != draws(records)


def test_shards_of_a_file_get_independent_noise_from_one_seed(run, tmp_path):
    uniform = tiny_llama(max_position_embeddings=32, tie_word_embeddings=False)
    uniform.lm_head.weight.data.zero_()
    uniform.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    options = ["-k", 1, "--max-new-tokens", 1, "--seed", 0]
    first, second = (draws(run(tmp_path, *[text] * 400, *options)[1]) for text in "ab")
    pairs = [(one[0][0], other[0][0]) for one, other in zip(first, second, strict=True)]
    assert_follows(pairs, dict.fromkeys(product(range(5), repeat=2), 1 / 25))


def test_arguments_files_and_standard_input_agree(run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\r\n".join(LINES).encode("utf-16"))))
    from_file = run("t5", "--seed", 0, "-f", "lines.txt")
    assert run("t5", "--seed", 0, *LINES) == from_file
    assert run("t5", "--seed", 0, "--encoding", "utf-16") == from_file


def test_format_version_1_keeps_its_fields(run):
    _, [record], _ = run("llama", "a", "--seed", 3, "--top-k", 4)
    assert (record["format_version"], record["model"]) == (1, "llama")
    assert record.keys() >= {"line", "input", "samples", "threshold", "log_unsampled_mass", "versions"}
    assert record["samples"][0].keys() >= {"text", "log_prob", "weight", "truncated", "gumbel", "tokens"}
    sampling = {"k": 10, "seed": 3, "temperature": 1.0, "top_k": 4, "max_new_tokens": 16}
    assert record["settings"] == sampling | {
        "prefix": "",
        "chat": False,
        "dtype": "float32",
        "distinct": "text",
        "bos_token_id": 2,
        "eos_token_id": 1,
        "pad_token_id": 0,
    }


@pytest.mark.parametrize("option", [["--top-k", 1], ["--top-p", 0.01], ["--min-p", 1]])
def test_the_strictest_cut_leaves_the_greedy_output(run, option):
    _, [record], _ = run("llama", "a", *option)
    assert [each["log_prob"] for each in record["samples"]] == [pytest.approx(0, abs=1e-6)]


def test_chat_applies_the_template(run):
    assert draws(run("llama", "a", "--chat", "--seed", 0)[1]) == draws(run("llama", "b a c", "--seed", 0)[1])


@pytest.mark.download
def test_backslash_n_stops_at_a_line_break(run):
    options = ["--stop", r"\n", "--top-k", 1, "--max-new-tokens", 8]
    _, [record], _ = run("HuggingFaceTB/SmolLM2-135M-Instruct", "one\ntwo\nthree\nfour\nfive\nsix", *options)
    assert [each["text"] for each in record["samples"]] == ["\n"]


@pytest.mark.download
def test_an_output_ends_at_a_stop_string(run):
    text = "translate English to French: The house is small, but the garden is beautiful."
    _, [record], _ = run("google-t5/t5-small", text, "--stop", ",", "-k", 2, "--top-k", 1)
    [greedy] = record["samples"]
    assert (greedy["text"], greedy["truncated"]) == ("La maison est petite,", False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./missing", "a"], "'./missing': there is no such folder"),
        (["no-tokenizer", "a"], "no tokenizer files"),
        (["speech", "a"], "a whisper model does not generate text from text"),
        (["cut-off", "a"], "cannot load the model 'cut-off'"),
        (["one-layer-short", "a"], "lacks weights"),
        (["t5", "-f", "missing.txt"], "missing.txt: No such file"),
        (["t5", "-f", "empty.txt"], "empty.txt is empty"),
        (["t5", "-f", "lines.txt", "--encoding", "utf-9"], "unknown text encoding"),
        (["t5", "-f", "t5/model.safetensors"], "set --encoding to the one it has"),
        (["t5", "a", "-f", "lines.txt"], "not both"),
        (["t5", "lines.txt"], "read it with -f lines.txt"),
        (["t5", "-f", "lines.gz"], "lines.gz is a gzip file"),
        (["t5", "a", "--stop", ""], "--stop: must not be empty"),
        (["t5", "a", "--stop", r"\n"], r"no tokens that spell '\n'"),
        (["t5", "a", "--min-new-tokens", -1], "--min-new-tokens: must be an integer of at least 0"),
        (["t5", "a", "--set", "eos_token_id"], "--set: must be NAME=JSON"),
        (["t5", "a", "--set", "num_beams=4"], "num_beams is none of the settings min_length,"),
        (["t5", "a", "--set", 'min_length="4"'], "min_length must be a number of tokens"),
        (["t5", "a", "--set", "forced_bos_token_id=99"], "cannot run with {'forced_bos_token_id': 99}"),
        (["t5", "a", "--set", "bad_words_ids=[3]"], "cannot run with {'bad_words_ids': [3]}"),
        (["t5", "a", "--set", 'eos_token_id="a"'], "cannot run with {'eos_token_id': 'a'}"),
        (["t5", "a", "--set", "min_new_tokens=-1"], "min_new_tokens must be a number of tokens"),
        (["t5", "a", "--set", "stop_strings=5"], "cannot"),
        (["t5", "a", "--target-lang", "fr"], "no language tags"),
        (["t5", " "], "the input is empty"),
        (["t5", "caf\udce9"], "not valid text"),
        (["t5", "a", "-k", 0], "-k: must be an integer from 1 to 10,000"),
        (["t5", "a", "-k", 10**9], "-k: must be an integer from 1 to 10,000"),
        (["t5", "a", "--temperature", 0], "--temperature: must be a finite number above 0"),
        (["t5", "a", "--temperature", -1], "--temperature: must be"),
        (["t5", "a", "--temperature", "nan"], "--temperature: must be"),
        (["t5", "a", "--top-p", 1.5], "--top-p: must be"),
        (["t5", "a", "--device", "cuda:99"], "no device 'cuda:99'"),
        (["t5", "a", "--max-new-tokens", 33], "--max-new-tokens is 33, and the model allows 32"),
        (["t5", "a " * 32, "", "a " * 33], "line 3 has 33 tokens, and the model allows 1 to 32"),
        (["t5", "a" * 1_000_001], "line 1: it is longer than the limit"),
        (["llama", "a " * 16, "a " * 17], "line 2 has 17 tokens, which leaves 15"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(run, arguments, cause):
    status, records, err = run(*arguments)
    assert (status > 0, records) == (True, [])
    assert err.count("\n") == 1
    assert cause in err


def test_a_fault_of_the_program_keeps_its_traceback(run, monkeypatch):
    monkeypatch.setattr(TextModel, "inputs", lambda *args: int("bug"))
    with pytest.raises(ValueError, match="invalid literal"):
        run("t5", "a")


def test_a_failing_input_is_named_by_its_line(run, tmp_path):
    model = tiny_llama(max_position_embeddings=32, tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[WORDS.index("c")] = math.nan
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    status, _, err = run(tmp_path, "a a", "", "b b", "c", "--max-new-tokens", 1)
    assert status == 1
    assert err.startswith("sbs-decode: error: line 4 ")


@pytest.mark.parametrize(
    ("fail", "status", "message"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, ""),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
        (lambda: signal.raise_signal(signal.SIGHUP), 129, ""),
        (lambda: torch.empty(2**50), 1, "sbs-decode: error: out of memory: lower -k or --max-new-tokens"),
    ],
)
def test_a_run_that_ends_early_keeps_what_it_decoded(run, searches, default_signals, fail, status, message):
    arguments = ["t5", "-f", "lines.txt", "--seed", 0, "--batch-size", 2]
    _, whole, _ = run(*arguments)
    searches.clear()
    searches.before = lambda batch: len(searches) == 2 and fail()
    ended, records, err = run(*arguments)
    assert (ended, records, err.partition(",")[0]) == (status, whole[:3] + whole[4:6], message)


def test_a_signal_does_not_cut_the_writing_of_a_batch(run, monkeypatch, default_signals):
    def render(record):
        signal.raise_signal(signal.SIGTERM)
        return json.dumps(record) + "\n"

    monkeypatch.setattr("sbs_decode.cli.pipeline.JSON_LINES", Format(render))
    status, records, _ = run("t5", "a", "b", "c", "a b", "--batch-size", 3)
    assert (status, [record["line"] for record in records]) == (143, [1, 2, 3])


def test_an_ignored_hangup_stays_ignored(run, searches, default_signals):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    searches.before = lambda batch: signal.raise_signal(signal.SIGHUP)
    assert run("t5", "a")[0] == 0


def test_records_are_written_while_decoding_goes_on(run, searches, capsys):
    written = []
    searches.before = lambda batch: written.append(capsys.readouterr().out.count("\n"))
    run("t5", "a b c", "a b", "a", "--batch-size", 1)
    assert written == [0, 1, 1]


def test_running_out_of_memory_halves_the_batch_and_changes_no_draw(run, searches):
    arguments = ["llama", *["a b"] * 16, "--seed", 0, "--batch-size", 8]
    _, whole, _ = run(*arguments)
    searches.clear()
    tried = []
    searches.before = lambda batch: tried.append(len(batch)) or (len(batch) > 2 and torch.empty(2**50))
    status, records, err = run(*arguments)
    assert (status, err, draws(records)) == (0, "", draws(whole))
    assert tried == [8, 4, *[2] * 8]


@pytest.mark.parametrize(
    ("free_bytes", "size"), [(0, 16), (1, 1), (10**6, 23), (2 * 10**6, 47), (10**12, 50)]
)
def test_batches_follow_an_accelerators_free_memory(run, searches, monkeypatch, free_bytes, size):
    """A row takes 2,512 bytes: keys and values of 2 layers by 8 floats by 19 tokens, and 5 logits."""
    monkeypatch.setattr("sbs_decode.cli.pipeline.free_memory", lambda device: free_bytes)
    monkeypatch.setattr(Halving, "__call__", lambda self, batch: searches.append(batch) or [])
    run("llama", *["a b c"] * 50, "--max-new-tokens", 16)
    assert len(searches[0]) == size


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly(saved_models):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sbs_decode", "sample", saved_models / "t5", "a"]
    ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")


@pytest.mark.parametrize(("module", "extra"), [("sacrebleu", "metrics"), ("yaml", "experiments")])
def test_a_missing_dependency_names_its_extra(run, monkeypatch, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.setattr(sample, "run", lambda args: __import__(module))
    assert f'pip install ".[{extra}]"' in run("t5", "a")[2]


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "sbs_decode", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in ended.stderr.splitlines()}
    assert "argparse" in imported
    assert imported.isdisjoint({"torch", "transformers", "numpy", "pydantic", "yaml", "sacrebleu"})


def test_batches_group_similar_lengths():
    prompts = [Prompt(line, [0] * length) for line, length in enumerate([9, 1, 8, 2, 30], 1)]
    assert [{prompt.line for prompt in batch} for batch in batches(prompts, 4, 2)] == [{1, 3}, {2, 4}, {5}]


@given(st.lists(st.sampled_from([1, 30, 700, 5000, 10_000]), max_size=60), st.integers(1, 200))
def test_a_default_batch_allows_for_the_prompts_lengths(lengths, k):
    prompts = [Prompt(line, [0] * length) for line, length in enumerate(lengths, 1)]
    found = batches(prompts, k)
    assert sorted(prompt for batch in found for prompt in batch) == prompts
    for batch in found:
        padded = len(batch) * max(len(prompt.ids) for prompt in batch)
        assert len(batch) == 1 or (padded <= 8192 and len(batch) * k <= 160)


def test_one_long_prompt_leaves_the_other_batches_full():
    prompts = [Prompt(line, [0] * (20 if line > 1 else 5000)) for line in range(1, 34)]
    assert [*map(len, batches(prompts, 10))] == [1, 16, 16]


def test_the_table_shows_text_as_text():
    samples = [
        {"text": "[red]$x[/] :smile:", "log_mass": math.log(0.25), "truncated": False},
        {"text": "[red]$x[/] :smile:", "log_mass": math.log(0.125), "truncated": False},
        {"text": "a\nb\x1b[2J", "log_mass": -1000 * math.log(10), "truncated": True},
    ]
    record = {"line": 4, "input": "=[/b]", "samples": samples, "capped": False, "log_unsampled_mass": -0.47}
    table = samples_table(record | {"settings": {"seed": 7, "distinct": "tokens"}})
    assert [" ".join(line.split()) for line in table.strip().splitlines()] == [
        "4. =[/b]",
        "draw probability output",
        "1 0.2500 [red]$x[/] :smile:",
        "2 0.1250 [red]$x[/] :smile: [as 1, in other tokens]",
        r"3 1.0e-1000 a\nb\x1b[2J [cut off by --max-new-tokens]",
        "37.5% of all probability, seed 7",
    ]


@pytest.mark.download
def test_t5_small_translates_the_examples(run):
    options = ["--prefix", "translate English to French: ", "-k", 4, "--temperature", 0.5, "--seed", 0]
    _, records, _ = run("google-t5/t5-small", "-f", EXAMPLES / "sentences.en", *options)
    assert [len(set(each)) for each in draws(records)] == [4] * 7
    assert "La maison est petite, mais le jardin est beau." in [
        each["text"] for each in records[0]["samples"]
    ]
    assert "the model allows 1 to 512" in run("google-t5/t5-small", "house " * 512)[2]
