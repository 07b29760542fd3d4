"""Build the step that `optimize` compiles for an H100, without one, and check the generated code.

With --interpret, Triton's interpreter runs the kernels on the CPU, and the sample must be the eager one.
The exit status is 1 if a case failed.
"""

import argparse
import os
import re
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = str(int("--interpret" in sys.argv))  # it is read when Triton is imported

import absent_gpu
import torch
import transformers
import triton
from tokenizers import Tokenizer, models, pre_tokenizers

import sbs_decode
from sbs_decode.hf import compat
from sbs_decode.hf.engine import clone, fixed_rows, plan

EOS = 1
INDUCTOR_OPTIONS = fixed_rows.COMPILE_OPTIONS["options"]
_LAYERS = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "head_dim": 128}
_LAYERS |= {"num_attention_heads": 8, "num_key_value_heads": 2, "max_position_embeddings": 8192}
_MARIAN = {"layers": 1, "attention_heads": 4, "ffn_dim": 512}
SIZES = {
    "llama": _LAYERS,
    "qwen3": _LAYERS,
    "t5": {"d_model": 256, "d_ff": 512, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 4},
    "marian": {"d_model": 256}
    | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _MARIAN.items()},
}


class Case(NamedTuple):
    model_type: str
    vocab_size: int
    dtype: str
    settings: dict
    inputs: int = 2
    prompt_length: int = 9


_CUTS = {"top_k": 50, "top_p": 0.9, "min_p": 0.02}
_RARE_CUTS = {"typical_p": 0.9, "epsilon_cutoff": 3e-6}
_BANS = {"bad_words_ids": [[0]], "suppress_tokens": [7], "sequence_bias": [[[5], 2.0]]}
_REPAIRS = {"renormalize_logits": True, "remove_invalid_values": True}
_REFERENCES = {"references": ["a b a", "b"]}
# Each model and each group of settings meets both dtypes.
CASES = {
    "llama": Case("llama", 32000, "bfloat16", {"temperature": 0.6, "top_p": 0.9}),
    "llama-long": Case("llama", 128256, "bfloat16", {"k": 16, "eos_token_id": [EOS, 8, 9]}, 1, 2100),
    "llama-float32": Case("llama", 32000, "float32", {"repeats": 2, "eos_token_id": None}, 2, 2100),
    "qwen3": Case("qwen3", 151936, "bfloat16", _CUTS | {"temperature": 0.7, "repeats": 2}),
    "qwen3-float32": Case("qwen3", 151936, "float32", _RARE_CUTS | _REPAIRS | {"k": 1}, 1),
    "t5": Case("t5", 32128, "bfloat16", _RARE_CUTS | _REFERENCES | {"k": 10}),
    "t5-wide": Case("t5", 32128, "bfloat16", {"k": 250, "temperature": 0.2}, 1),
    "t5-float32": Case("t5", 32128, "float32", _CUTS | _BANS),
    "marian": Case("marian", 58101, "bfloat16", _BANS | _REPAIRS | {"temperature": 0.5}),
    "marian-float32": Case("marian", 59514, "float32", _REFERENCES | {"k": 5}),
}


class Backend:
    """Builds each graph at its first call, and notes what is wrong with it."""

    def __init__(self, interprets):
        self.interprets, self.builds, self.faults = interprets, [], set()

    def __call__(self, graph, examples):
        nodes, built, addresses = graph.graph.find_nodes(op="placeholder"), [], {}
        # A global follows the model to its device only if it is looked up by device.
        names = [node._dynamo_source.name for node in nodes]
        on_host = {i for i, name in enumerate(names) if name.startswith("G[") and "device(" not in name}
        self.faults |= {f"{names[i]} is an input on the CPU" for i in on_host}
        static = [
            i for i, node in enumerate(nodes) if node.meta["tensor_dict"].get("_dynamo_static_input_type")
        ]

        def run(*inputs):
            if not built:
                built.append(absent_gpu.build(graph, inputs, on_host, INDUCTOR_OPTIONS))
                self.builds += built
                self.faults |= {*faults_of(*built, [inputs[i] for i in static])}
            for i in static:  # it holds the first, so that no other can take its place
                if addresses.setdefault(i, inputs[i]).data_ptr() != inputs[i].data_ptr():
                    self.faults.add(f"the static input {names[i]} moves between calls")
            return built[0].call(*inputs) if self.interprets else graph(*inputs)

        return run


def faults_of(build, static_inputs):
    if len(build.recordings) != 1:
        yield f"the step is {len(build.recordings)} CUDA graphs"
    if any({*each["mutated_input_idxs"]} - {*each["static_input_idxs"]} for each in build.recordings):
        yield "the step writes to an input that is not static"
    if re.search(r"async_compile\.cpp|= empty_strided_cpu", build.source):
        yield "a part of the step runs on the CPU"
    caches = [each for each in static_inputs if each.ndim == 4 and each.shape[1] > 1]
    if not caches:
        yield "the cache is no static input"
    for shape, dtype in re.findall(r"empty_strided_cuda\((\(.*?\)), \(.*?\), (.*?)\)", build.source):
        sizes = torch.Size(map(int, re.findall(r"\d+", shape)))
        if any((sizes.numel(), dtype) == (each.numel(), str(each.dtype)) for each in caches):
            yield f"a buffer {shape} is a copy of the cache"


def random_model(case):
    tokens = {"pad_token_id": 0, "eos_token_id": EOS, "decoder_start_token_id": 0}
    sizes = SIZES[case.model_type] | {"vocab_size": case.vocab_size, "tie_word_embeddings": True}
    config = transformers.AutoConfig.for_model(case.model_type, **sizes, **tokens)
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=case.dtype).eval()
    model.generation_config = transformers.GenerationConfig(**tokens)
    return model


def search(model, case, seed):
    shape = case.inputs, case.prompt_length + seed
    ids = torch.randint(3, case.vocab_size, shape, generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(ids)
    mask[1:, -1 if model.config.is_encoder_decoder else 0] = 0
    settings = {"k": 4, "seed": seed, "max_new_tokens": 3} | case.settings
    if "references" in settings:
        words = Tokenizer(models.WordLevel({"<pad>": 0, "</s>": EOS, "a": 2, "b": 3}, "<pad>"))
        words.pre_tokenizer = pre_tokenizers.Whitespace()
        settings["tokenizer"] = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>")
    return sbs_decode.sample(model, input_ids=ids, attention_mask=mask, **settings)


def check(case, interprets):
    """The number of kernels, and the faults."""
    backend, model = Backend(interprets), random_model(case)
    fixed_rows.COMPILE_OPTIONS = {"backend": backend}
    fixed_rows._compiled_step.cache_clear()
    torch.compiler.reset()
    seeds = [0] if interprets else [0, 1]
    expected = [search(model, case, seed) for seed in seeds]
    sbs_decode.optimize(model)
    for seed, eager in zip(seeds, expected, strict=True):
        compiled = search(model, case, seed)
        if case.dtype != "float32":  # a wide beam has near ties, which rounding in bfloat16 may flip
            continue
        # The trail has each node's parent, token, length, status and noise, and then the bits of its scores.
        if not torch.equal(compiled.trail[..., :5], eager.trail[..., :5]):
            backend.faults.add("the tokens or their noise differ from the eager step's")
        ours, theirs = (
            [each.trail[..., 5:].view(torch.float64), each.get("reference_probs")]
            for each in (compiled, eager)
        )
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    if len(backend.builds) != 1:
        backend.faults.add(f"two calls in one bucket made {len(backend.builds)} graphs")
    return sum(build.source.count("async_compile.triton(") for build in backend.builds), backend.faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--interpret", action="store_true", help="only the cases in float32")
    args = parser.parse_args()
    if args.interpret:
        from interpreted_kernels import interpreted
    absent_gpu.install(interpreted if args.interpret else None)
    mock.patch.multiple(plan, _is_accelerator=lambda _: True, _has_graphs=lambda _: True).start()
    mock.patch.object(clone, "use_fast_layers").start()  # they are for a CPU
    multiprocessors = absent_gpu.H100.multi_processor_count
    mock.patch.object(compat, "efficient_multiprocessors", return_value=multiprocessors).start()
    warnings.filterwarnings("error", ".*could not be compiled")

    print(f"torch {torch.__version__}, Triton {triton.__version__}, transformers {transformers.__version__}")
    has_failed = False
    for name in (name for name in args.cases if not args.interpret or CASES[name].dtype == "float32"):
        try:
            kernels, faults = check(CASES[name], args.interpret)
        except Exception as error:
            traceback.print_exc()
            kernels, faults = 0, [type(error).__name__]
        success = f"{kernels} kernels {'interpreted' if args.interpret else 'built'}"
        print(f"{name}: {'; '.join(sorted(faults)) or success}", flush=True)
        has_failed |= bool(faults)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
