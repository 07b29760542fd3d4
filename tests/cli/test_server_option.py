"""`--server`, against a stand-in whose folder holds no weights."""

import json

import pytest

import sbs_decode

LINES = ["a", "b", "", "ab", "ca"]


@pytest.fixture
def served(vllm_server, tmp_path):
    """The arguments that follow the subcommand."""
    (tmp_path / "in.txt").write_text("\n".join(LINES))
    return ["tiny", "--server", vllm_server.url, "-k", 3, "--seed", 0, "--max-new-tokens", 3]


def test_sample_gives_the_models_probabilities(run, served, tiny_checkpoint, tmp_path):
    status, records, _ = run(*served, "-f", tmp_path / "in.txt", "--temperature", 0.5, "--stop", "c")
    assert status == 0
    assert [len({row["text"] for row in record["samples"]}) for record in records] == [3, 3, 0, 3, 3]
    assert records[0]["settings"]["served_model"] == "tiny"

    model, tokenizer, _ = tiny_checkpoint
    settings = {"max_new_tokens": 3, "temperature": 0.5, "stop_strings": "c", "tokenizer": tokenizer}
    everything = sbs_decode.sample(model, **tokenizer("ab", return_tensors="pt"), k=150, **settings)
    distribution = {tuple(row["tokens"]): row["log_prob"] for row in everything.records()}
    for row in records[3]["samples"]:
        assert row["log_prob"] == pytest.approx(distribution[tuple(row["tokens"])], abs=1e-4)


def test_evaluate_estimates_the_entropy_too(command, served, tmp_path):
    status, out, _ = command("evaluate", served[0], tmp_path / "in.txt", tmp_path / "in.txt", *served[1:])
    mean = json.loads(out.splitlines()[-1])
    assert (status, mean["sentences"]) == (0, 4)
    assert mean["entropy"]["value"] > 0


def test_a_failed_run_keeps_its_lines_and_resumes(command, served, vllm_server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret-0123")
    arguments = ["sample", *served, "-f", tmp_path / "in.txt", "--batch-size", 1, "-o"]
    command(*arguments, tmp_path / "whole.jsonl")
    vllm_server.interfere = lambda handler, body: (
        body.get("prompt", [0])[0] == 4 and handler.answer(503, str(handler.headers))
    )
    status, _, error = command(*arguments, tmp_path / "out.jsonl")
    assert (status, error.count("\n")) == (1, 1)
    assert "status 503" in error
    assert {1, 2} <= {json.loads(line)["line"] for line in (tmp_path / "out.jsonl").read_text().splitlines()}

    vllm_server.interfere, vllm_server.seen[:] = lambda handler, body: False, []
    assert command(*arguments, tmp_path / "out.jsonl")[0] == 0
    assert not any(body.get("prompt") == [2] for *_, body in vllm_server.seen)
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert "secret-0123" not in error + (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--top-p", 0.9], "--top-p cannot be used with vLLM"),
        (["--min-new-tokens", 2], "--min-new-tokens cannot be used with vLLM"),
        (["--dtype", "float16"], "leave out --device and --dtype"),
        (["--checkpoint", "./nowhere"], "cannot read the tokenizer"),
        (["--max-new-tokens", 22], "line 1 has 3 tokens"),
    ],
)
def test_what_the_server_cannot_do_is_named(run, served, options, message):
    status, records, error = run(served[0], "aaa", *served[1:], *options)
    assert (status, records) == (1, [])
    assert message in error


def test_the_model_is_a_served_name_or_its_source(run, served, vllm_server):
    assert run(vllm_server.fake.folder, "a", *served[1:])[0] == 0
    assert "there is no model 'other'" in run("other", "a", *served[1:])[2]
