"""The benchmark's workloads: their inputs for each seed, and the calls that decode them."""

import json
import random
import tempfile
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from measuring import SMOLLM, T5
from transformers import AutoTokenizer

import sbs_decode
from sbs_decode import cli


class Workload(NamedTuple):
    model: str
    k: int
    temperature: float
    max_new_tokens: int
    sentences: int = 1
    max_words: int = 1000
    prompt_tokens: int = 0
    is_file: bool = False


WORKLOADS = {
    "batch": Workload(T5, 10, 0.5, 128, sentences=8),
    "single": Workload(T5, 10, 0.5, 128, max_words=12),
    "wide": Workload(T5, 250, 0.2, 128, max_words=20),
    "file": Workload(T5, 10, 0.5, 512, sentences=128, is_file=True),
    "long-prompt": Workload(SMOLLM, 16, 1.0, 32, prompt_tokens=512),
    "short-prompt": Workload(SMOLLM, 16, 1.0, 64, prompt_tokens=16),
}
STOCK = ("stock-sampling", "stock-beam", "stock-beam-sampling")
COMPILED, DEFAULT, OPTIMIZED = "compiled-sampling", "default", "optimized"
PREFIX = "translate English to French: "

# With that release on the path, the benchmark shows what has changed since. It draws only distinct tokens.
IS_FIRST_RELEASE = not hasattr(sbs_decode, "Grammar")

load_tokenizer = cache(AutoTokenizer.from_pretrained)


class Inputs(NamedTuple):
    tensors: dict[str, torch.Tensor]
    sentences: list[str]

    def ids(self):
        """Each input's tokens, without padding."""
        rows = zip(self.tensors["input_ids"], self.tensors["attention_mask"].bool(), strict=True)
        return [ids[mask].tolist() for ids, mask in rows]


def draw_inputs(workload, lines, seed, device):
    rng, tokenizer = random.Random(seed), load_tokenizer(workload.model)
    if workload.prompt_tokens:
        start = rng.randrange(len(lines))
        text = " ".join(lines[(start + i) % len(lines)] for i in range(100))
        tensors = tokenizer([text], return_tensors="pt", truncation=True, max_length=workload.prompt_tokens)
        return Inputs(dict(tensors.to(device)), [text])
    if workload.is_file:
        sentences = rng.sample(lines, min(workload.sentences, len(lines)))
    else:
        fitting = [line for line in lines if 5 <= len(line.split()) <= workload.max_words]
        sentences = rng.choices(fitting, k=workload.sentences)
    tensors = tokenizer([PREFIX + each for each in sentences], return_tensors="pt", padding=True)
    return Inputs(dict(tensors.to(device)), sentences)


def random_inputs(workload, seed, device):
    shape = (workload.sentences, workload.prompt_tokens or min(32, 2 * workload.max_words))
    ids = torch.randint(3, 32000, shape, generator=torch.Generator().manual_seed(seed)).to(device)
    return Inputs({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, [])


def generate(model, mode, workload, inputs, seed):
    beam = {"num_beams": workload.k, "length_penalty": 0.0}
    sampling = {"do_sample": True, "temperature": workload.temperature, "top_k": 0}
    ours = {"strategy": "stochastic_beam", "temperature": workload.temperature, "seed": seed}
    ours["return_dict_in_generate"] = True
    settings = dict(zip(STOCK, (sampling, beam, beam | sampling), strict=True))
    settings |= {DEFAULT: ours, OPTIMIZED: ours}
    settings[COMPILED] = sampling | {"cache_implementation": "static"}  # which `generate` compiles on a GPU
    torch.manual_seed(seed)
    sizes = {"num_return_sequences": workload.k, "max_new_tokens": workload.max_new_tokens}
    return model.generate(**inputs.tensors, **sizes, **settings[mode])


def sample_file(dtype, device, workload, inputs, seed):
    """The JSON Lines of `sbs-decode sample`, which loads the model and packs its weights."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "source.en")
        source.write_text("\n".join(inputs.sentences), encoding="utf-8")
        options = {"file": source, "prefix": PREFIX, "seed": seed, "device": device, "dtype": dtype}
        options |= {"temperature": workload.temperature, "max-new-tokens": workload.max_new_tokens}
        options |= {} if IS_FIRST_RELEASE else {"distinct": "tokens"}
        return run_command("sample", workload.model, f"-k{workload.k}", **options)


def run_command(*arguments, **options):
    """The lines that `sbs-decode` writes. It runs in this process, which has done its imports."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        with redirect_stdout(output):
            status = cli.main([*arguments, *(f"--{name}={value}" for name, value in options.items())])
        if status:
            raise SystemExit(status)
        output.seek(0)
        return output.readlines()


def sequences(output):
    """Each input's sampled tokens, from what `generate` or `sample_file` returned."""
    if isinstance(output, list):
        return [[each["tokens"] for each in json.loads(line)["samples"]] for line in output]
    rows = zip(output.tokens.tolist(), output.lengths.tolist(), strict=True)
    return [[ids[:length] for ids, length in zip(*row, strict=True)] for row in rows]
