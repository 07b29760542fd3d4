"""Against a real vLLM on the CPU. `make test-vllm` starts its server and runs this file."""

import json
import math
import os
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from toys import assert_follows, assert_rescores, drawn, ordered_pair_distribution

import sbs_decode
from sbs_decode.cli import main

ROOT = Path(__file__).parents[2]
CHAT = [{"role": "user", "content": "What is the capital of France?"}]
TEXTS = ["The capital of France is", "Once upon a time"]


@pytest.fixture(scope="module")
def engine():
    return sbs_decode.VLLM(os.environ["VLLM_URL"])


def from_transformers(smollm, text, **settings):
    """{tokens: log p} of a distribution that has at most 30 sequences."""
    model, tokenizer = smollm
    samples = sbs_decode.sample(
        model, **tokenizer(text, return_tensors="pt"), k=30, tokenizer=tokenizer, **settings
    )
    assert samples.threshold.item() == -math.inf
    return dict(zip(drawn(samples)[0], samples.log_probs[0].tolist(), strict=False))


@pytest.mark.parametrize("temperature", [0.1, 0.3, 1.0])
def test_rows_are_distinct_and_have_the_log_probs_of_transformers(engine, smollm, temperature):
    model, tokenizer = smollm
    prompts = [tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]]
    prompts += tokenizer(TEXTS)["input_ids"]
    samples = sbs_decode.sample(
        engine, [CHAT, *TEXTS], k=8, seed=0, temperature=temperature, max_new_tokens=12
    )
    longer = sbs_decode.extend(engine, samples, prompts, n=3)
    assert longer.valid.all()
    assert drawn(longer.head(8)) == drawn(samples)
    assert_rescores(model, prompts, longer, temperature, tolerance=1e-3)
    total = longer.log_probs.logsumexp(1).logaddexp(longer.log_unsampled_mass)
    assert torch.allclose(total, torch.zeros_like(total), atol=1e-3)


def test_a_tiny_unsampled_mass_is_precise(engine, smollm):
    model, tokenizer = smollm
    text = "The United States of"
    samples = sbs_decode.sample(engine, text, k=30, seed=0, temperature=0.2, max_new_tokens=1)
    with torch.no_grad():
        log_probs = (model(**tokenizer(text, return_tensors="pt")).logits[0, -1].double() / 0.2).log_softmax(
            0
        )
    left = log_probs.index_fill(0, samples.tokens.flatten(), -math.inf).logsumexp(0).item()
    assert left < math.log(1e-12)
    assert samples.log_unsampled_mass.item() == pytest.approx(left, abs=4e-3)


@pytest.mark.parametrize(
    "settings", [{"stop_strings": ["is Paris", ". "]}, {"eos_token_id": [30, 260]}], ids=str
)
def test_the_whole_support_is_that_of_transformers(smollm, settings):
    settings = settings | {"top_k": 3, "max_new_tokens": 3}
    expected = from_transformers(smollm, TEXTS[0], **settings)
    engine = sbs_decode.VLLM(os.environ["VLLM_URL"], top_log_probs=1)
    samples = sbs_decode.sample(engine, TEXTS[0], k=30, seed=0, **settings)
    assert len(expected) < 27
    assert dict(zip(drawn(samples)[0], samples.log_probs[0].tolist(), strict=False)) == pytest.approx(
        expected, abs=1e-3
    )


def test_pairs_follow_the_distribution(smollm):
    settings = {"top_k": 3, "max_new_tokens": 2, "temperature": 0.7}
    engine = sbs_decode.VLLM(os.environ["VLLM_URL"], top_log_probs=1)
    samples = sbs_decode.sample(engine, "I like", k=2, repeats=300, seed=0, **settings)
    assert_follows(
        [*map(tuple, drawn(samples))],
        ordered_pair_distribution(from_transformers(smollm, "I like", **settings)),
    )


def test_a_seed_repeats_the_sample_and_texts_can_be_selected(engine):
    settings = {"k": 3, "seed": 1, "max_new_tokens": 6, "temperature": 0.5}
    settings |= {"distinct_by": lambda text: text.split()[0], "accept": lambda index, text: "." not in text}
    samples, again = (sbs_decode.sample(engine, "My pet is", **settings) for _ in range(2))
    [texts] = samples.texts(engine.tokenizer)
    assert len({text.split()[0] for text in texts if "." not in text}) == 3
    assert again.sequences.equal(samples.sequences)


@pytest.mark.parametrize(("count", "length", "k"), [(200, 40, 2), (2, 300, 8), (3, 2100, 1)])
def test_a_load_beyond_one_step_leaves_the_server_up(engine, smollm, count, length, k):
    prompts = torch.randint(100, 40_000, (count, length), generator=torch.Generator().manual_seed(0))
    samples = sbs_decode.sample(engine, prompts, k=k, seed=0, max_new_tokens=2)
    assert samples.valid.all()
    assert_rescores(smollm[0], prompts[-1:].tolist(), samples.select([count - 1]), tolerance=1e-2)


def test_the_manuals_example():
    [example, *_] = re.findall(
        r"^```py\n(.*?)^```", (ROOT / "docs/how-to/vllm.md").read_text("utf-8"), re.DOTALL | re.MULTILINE
    )
    namespace = {}
    exec(example.replace("http://127.0.0.1:8000", os.environ["VLLM_URL"]), namespace)
    assert namespace["samples"].weights().sum().item() == pytest.approx(1, abs=1e-3)


def test_the_command(capsys):
    options = ["--server", os.environ["VLLM_URL"], "-k", "3", "--max-new-tokens", "5", "--temperature", "0.2"]
    assert main(["sample", "HuggingFaceTB/SmolLM2-135M-Instruct", *TEXTS, *options]) == 0
    records = [*map(json.loads, capsys.readouterr().out.splitlines())]
    assert [len({row["text"] for row in record["samples"]}) for record in records] == [3, 3]


IN_PROCESS = """
import json, sys, vllm, sbs_decode
llm = vllm.LLM(
    "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", max_model_len=256, enforce_eager=True,
    logprobs_mode=sys.argv[1],
)
engine, texts = sbs_decode.VLLM(llm), json.loads(sys.argv[2])
samples = sbs_decode.sample(engine, texts, k=6, seed=0, temperature=0.2, max_new_tokens=8, stop_strings=".")
sbs_decode.extend(engine, samples, texts, n=2)
assert len(llm.generate(texts, vllm.SamplingParams(max_tokens=1))) == len(texts)
fields = {name: samples[name].tolist() for name in ("tokens", "lengths", "log_probs")}
open(sys.argv[3], "w").write(json.dumps(fields))
"""


def run_in_process(mode, path):
    python = Path(os.environ["VLLM_PYTHON"])
    variables = {
        "PYTHONPATH": str(ROOT),
        "LD_PRELOAD": str(python.parents[1] / "lib/libiomp5.so"),
    }
    variables |= {"PATH": f"{python.parent}:{os.environ['PATH']}", "VLLM_CPU_KVCACHE_SPACE": "1"}
    command = [python, "-c", IN_PROCESS, mode, json.dumps(TEXTS), path]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)


def test_an_engine_in_the_process(smollm, tmp_path):
    result = run_in_process("processed_logprobs", tmp_path / "samples.json")
    assert result.returncode == 0, result.stderr[-3000:]
    fields = json.loads((tmp_path / "samples.json").read_text())
    samples = SimpleNamespace(**{name: torch.tensor(each) for name, each in fields.items()})
    assert (samples.lengths > 0).all()
    assert_rescores(smollm[0], smollm[1](TEXTS)["input_ids"], samples, 0.2, tolerance=1e-3)


def test_the_default_mode_names_the_flag(tmp_path):
    assert "--logprobs-mode processed_logprobs" in run_in_process("raw_logprobs", tmp_path / "none").stderr
