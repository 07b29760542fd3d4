"""What the benchmarks share: the models, and the time and peak memory of a call."""

import argparse
import ctypes
import gc
import math
import re
import sys
import time
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

T5, SMOLLM = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def _t5(width, layers):
    sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": layers, "num_heads": max(1, width // 64)}
    return transformers.T5Config(**sizes, decoder_start_token_id=0)


def _llama(vocab_size, width, inner_width, layers, heads, key_heads):
    return transformers.LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=inner_width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        pad_token_id=2,
    )


# What stands in for each checkpoint on machines that cannot download it: its own shape, that of t5-base or
# of a Llama with a billion weights, or one for trying the scripts out.
SHAPES = {
    "small": {T5: _t5(512, 6), SMOLLM: _llama(49152, 576, 1536, 30, 9, 3)},
    "large": {T5: _t5(768, 12), SMOLLM: _llama(128256, 2048, 8192, 16, 32, 8)},
    "tiny": {T5: _t5(8, 1), SMOLLM: _llama(32000, 8, 8, 1, 2, 1)},
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    """The peak, above what was in use before the call. NaN on a CPU outside Linux."""


def parser(description, dtypes=None):
    """Given default `dtypes`, --dtype takes several."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    several = {"nargs": "+", "default": dtypes} if dtypes else {"default": "float32"}
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], **several)
    parser.add_argument(
        "--random-weights", nargs="?", const="small", choices=SHAPES, help="in place of the checkpoints"
    )
    return parser


def load(name, device, dtype, random_weights=None):
    transformers.logging.disable_progress_bar()
    auto = transformers.AutoModelForSeq2SeqLM if name == T5 else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    if not random_weights:
        return auto.from_pretrained(name, dtype=dtype).to(device)
    with device:
        return auto.from_config(SHAPES[random_weights][name]).to(getattr(torch, dtype)).eval()


def read_lines(path):
    """Not the library's own, whose module differs between the releases that are compared."""
    return [line.rstrip() for line in path.read_text(encoding="utf-8").rstrip().split("\n")]


def describe(args):
    where = (
        torch.cuda.get_device_name(args.device)
        if args.device.type == "cuda"
        else f"{torch.get_num_threads()} threads with {torch.backends.cpu.get_cpu_capability()}"
    )
    weights = f"{args.random_weights} shapes with random" if args.random_weights else "pretrained"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    dtypes = args.dtype if isinstance(args.dtype, str) else " and ".join(args.dtype)
    return f"{where}, {dtypes}, {weights} weights, {versions}"


def seconds(call, device):
    start = time.perf_counter()
    call()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def measure(call, device):
    gc.collect()
    before = _reset_peak(device)
    return Cost(seconds(call, device), (_peak(device) - before) / 1e6)


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print(flush=True)


def _reset_peak(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform != "linux":
        return math.nan
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
